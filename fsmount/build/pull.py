"""Imports an image from a registry. Later layers are downloaded while the first is converted."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from io import BytesIO
from typing import IO

from dsec.config import RegistryConfig
from dsec.errors import InvalidRequest
from dsec.fsmount.build.image import SourceLayer, convert_image, parse_config, was_delivered
from dsec.fsmount.build.workshop import Workshop
from dsec.fsmount.trees.model import read_range
from dsec.registry.client import Repository, open_repository
from dsec.registry.manifests import MAX_DOCUMENT_BYTES, Blob
from dsec.spec import Stack
from dsec.stacks import Credentials, FromRegistry

# As many as Docker makes, which registries are used to.
_CONCURRENT_DOWNLOADS = 3


def pull(
    shop: Workshop, source: FromRegistry, credentials: Credentials | None, config: RegistryConfig
) -> Stack:
    return asyncio.run(_pull(shop, source, credentials, config))


async def _pull(
    shop: Workshop, source: FromRegistry, credentials: Credentials | None, config: RegistryConfig
) -> Stack:
    async with open_repository(source.registry, source.repository, credentials, config) as remote:
        _, manifest = await remote.manifest(source.manifest)
        if manifest.config is None or manifest.config.size > MAX_DOCUMENT_BYTES:
            raise InvalidRequest("the manifest is not that of a container image")
        blobs = manifest.layers or ()
        document = BytesIO()
        await remote.download(manifest.config, document, lambda _: None)
        image = parse_config(document.getvalue(), len(blobs))
        shop.check_size(total_bytes := sum(blob.size for blob in blobs))
        shop.expect(total_bytes)

        downloads, layers = _Downloads(shop, remote), []
        try:
            for blob, diff_id in zip(blobs, image.rootfs.diff_ids or (), strict=True):
                offer = f"{source.registry} {blob.digest}"
                layer = SourceLayer(blob.size, partial(downloads.read, blob), offer)
                # It may have come from a repository that is closed to this caller.
                may_skip = was_delivered(shop, layer, diff_id) and await remote.has(blob)
                layers.append(layer._replace(may_skip=may_skip))
                if not may_skip:
                    downloads.start(blob)
            return await asyncio.to_thread(convert_image, shop, image, layers)
        finally:
            await downloads.close()


class _Downloads:
    def __init__(self, shop: Workshop, remote: Repository) -> None:
        self._shop = shop
        self._remote = remote
        self._loop = asyncio.get_running_loop()
        self._slots = asyncio.Semaphore(_CONCURRENT_DOWNLOADS)
        self._tasks: dict[str, asyncio.Task[IO[bytes]]] = {}
        self._files = ExitStack()

    def start(self, blob: Blob) -> None:
        if blob.digest not in self._tasks:
            self._tasks[blob.digest] = asyncio.create_task(self._download(blob))

    def read(self, blob: Blob) -> Iterator[bytes]:
        """For the thread that converts."""
        with asyncio.run_coroutine_threadsafe(self._take(blob), self._loop).result() as file:
            yield from read_range(file.fileno(), 0, blob.size)

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        self._files.close()

    async def _take(self, blob: Blob) -> IO[bytes]:
        self.start(blob)
        return await self._tasks.pop(blob.digest)

    async def _download(self, blob: Blob) -> IO[bytes]:
        async with self._slots:
            file = self._files.enter_context(self._shop.scratch_file())
            await self._remote.download(blob, file, self._on_bytes)
            return file

    def _on_bytes(self, count: int) -> None:
        self._shop.check_room()
        self._shop.advance(count / 2)
