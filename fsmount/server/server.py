"""The layers that are shown, and what each question of the node and of the kernel does to them."""

import asyncio
import logging
import mmap
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from dsec import heap
from dsec.config import StoreConfig
from dsec.errors import DSecError
from dsec.fsmount.erofs.structures import BLOCK_BYTES
from dsec.fsmount.erofs.writer import lay_out
from dsec.fsmount.once import Once
from dsec.fsmount.server import messages
from dsec.fsmount.server.chunk_cache import ChunkCache
from dsec.fsmount.server.fetcher import Fetcher, patiently
from dsec.fsmount.server.fuse import CACHED, Read, Session
from dsec.fsmount.server.hosts import Hosts
from dsec.fsmount.server.layer import Layer, within
from dsec.fsmount.server.reads import Reads
from dsec.fsmount.server.waits import waited_s
from dsec.fsmount.trees.model import IMPLIED, File, Folder
from dsec.home import Home
from dsec.store.chunks import Chunk
from dsec.store.credentials import set_aws_variables
from dsec.store.layers import LayerStore
from dsec.store.opening import open_store

# A file's number is where its table starts. The probe's is among zeros, and so has no chunks.
_PROBE = 8
_DEVICE_SUFFIX = ".device"
_ROUND_S = 1
# Unmounted layers keep their tables for this long, and after that only so many do.
_KEPT_S, _MAX_IDLE_LAYERS = 60, 256
_MAX_WARM_LAYERS = 4096
# Of the cache: no prefetch may push out what it has just brought.
_PREFETCH_SHARE = 4

log = logging.getLogger(__name__)


class Server:
    def __init__(
        self,
        home: Home,
        folder: Path,
        pid_file: Path,
        program: str,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._home = home
        # Until the node says which is the cluster's.
        self._store = LayerStore(open_store(home, StoreConfig()))
        self._access: messages.StoreAccess | None = None
        self._tasks = tasks
        self._generation = os.urandom(16).hex()
        self._cache = ChunkCache(folder)
        self._fetcher = Fetcher(self._store, self._cache)
        self._tables, self._tables_end = os.memfd_create("tables"), mmap.PAGESIZE
        self.session = Session(program, self._tables, self._cache.folder)
        self._reads = Reads(self.session, self._fetcher, pid_file)
        self._layers: dict[str, Layer] = {}
        self._files: dict[int, Layer] = {}
        self._names = {self._generation: _PROBE}
        self._hosts = Hosts()
        self._describing: Once[Layer] = Once()
        self._storing: set[Layer] = set()
        # The first chunk of each layer that was shown, which ages with the rest of it.
        self._warm: dict[str, Chunk] = {}
        self._warmth = 0
        short = File(IMPLIED, 2 * BLOCK_BYTES, lambda: iter([b"\xff" * 2 * BLOCK_BYTES]))
        image = lay_out(Folder(IMPLIED, {messages.PROBE_FILE.encode(): short}))
        self._probe = image.metadata + b"".join(image.data)

    async def answer(self, question: messages.Question) -> object:
        """A node's first question is for the status, which brings the settings."""
        match question:
            case messages.GetStatus():
                self._settings, self._reads.leaving = question.settings, question.leaving
                self._follow(question.settings.store)
                # Twice, so that the cache gives way before the node would refuse tasks.
                free_bytes = 2 * self._settings.min_free_disk_bytes
                self._cache.set_bounds(self._settings.cache_bytes, free_bytes)
                return self._status(question.known_warmth)
            case messages.Show():
                showing = partial(self._show, question.layer, question.for_loop_device)
                return await patiently(showing, self._settings.store_timeout_s)
            case messages.ShowHost():
                name, size_bytes = await self._hosts.show(question.index_path)
                return messages.Device(f"{self.session.path}/{name}", size_bytes)
            case messages.GetWait():
                layers = filter(None, map(self._layers.get, question.layers))
                return waited_s((layer.waits for layer in layers), question.start, question.end)

    def _follow(self, access: messages.StoreAccess | None) -> None:
        """A new daemon may have another store. What is cached goes by digest, and stays true."""
        if access and access != self._access:
            set_aws_variables(access.aws_variables)
            self._store = self._fetcher.store = LayerStore(open_store(self._home, access.config))
            self._access = access
            log.info("reading from the store %s", self._store.objects.location)

    def find(self, name: str) -> int:
        if name.endswith(_DEVICE_SUFFIX):
            return self._names[name.removesuffix(_DEVICE_SUFFIX)] | CACHED
        return self._names.get(name) or self._hosts.find(name)

    def size_bytes(self, file: int) -> int:
        if file & CACHED:
            image = self._hosts.get(file) or self._files[file - CACHED]
            return messages.device_bytes(image.size_bytes)
        return len(self._probe) if file == _PROBE else self._files[file].size_bytes

    def opened(self, file: int, change: int) -> None:
        if not self._hosts.opened(file, change) and file != _PROBE:
            layer = self._files[file & ~CACHED]
            layer.open_count += change
            layer.is_prefetched = layer.open_count > 0
            layer.wanted_at = time.monotonic()
            self._cache.touch(layer.chunks[0])

    def used(self, file: int, chunk_index: int) -> None:
        layer = self._files[file]
        self._cache.touch(layer.chunks[chunk_index])
        if ahead := self._lacking(layer.note_read(chunk_index)):
            # After the read that waits, if there is one.
            asyncio.get_running_loop().call_soon(self._fetcher.prefetch, ahead)

    def read(self, read: Read) -> None:
        if read.file == _PROBE:
            end = min(read.offset + read.size_bytes, len(self._probe) - BLOCK_BYTES // 2)
            self.session.answer(read.id, [self._probe[read.offset : end]])
            return
        if host := self._hosts.get(read.file):
            distrust = partial(self._hosts.distrust, read.file)
            self._tasks.create_task(self._reads.answer_from_host(read, host, distrust))
            return
        layer = self._files[read.file & ~CACHED]
        self._tasks.create_task(self._reads.answer(read, layer, self._settings.store_timeout_s))
        for index, _ in layer.pieces(read.offset, read.size_bytes):
            self.used(layer.file, index)

    async def keep_house(self) -> None:
        trimmed_at = 0
        while True:
            job_count = self._fetcher.job_count
            await asyncio.sleep(_ROUND_S)
            # Once, when a burst is over.
            if trimmed_at != job_count == self._fetcher.job_count:
                heap.return_freed_memory()
                trimmed_at = job_count
            self.session.check()
            self._reads.forget_the_dead()
            for layer in self._files.values():
                if layer not in self._storing and (trace := layer.take_new_trace()):
                    self._tasks.create_task(self._store_trace(layer, trace))
            self._drop_idle_layers()
            self._hosts.drop_idle(time.monotonic() - _KEPT_S)
            await asyncio.to_thread(self._cache.trim)
            self._drop_cold_layers()

    async def store_last_traces(self) -> None:
        traces = [(layer, layer.take_new_trace()) for layer in self._files.values()]
        await asyncio.gather(*(self._store_trace(layer, t) for layer, t in traces if t))

    async def _store_trace(self, layer: Layer, trace: bytes) -> None:
        """In the store, so that it serves every node."""
        self._storing.add(layer)
        try:
            await self._fetcher.in_thread(partial(self._store.write_trace, layer.digest, trace))
        except (DSecError, OSError) as error:
            log.info("can't note what was read of layer %s: %s", layer.digest, error)
        finally:
            self._storing.discard(layer)

    async def _show(self, digest: str, for_loop_device: bool) -> messages.Shown:
        layer = self._layers.get(digest)
        layer = layer or await self._describing.run(digest, partial(self._describe, digest))
        layer.wanted_at = time.monotonic()
        layer.is_on_loop_device |= for_loop_device
        if not layer.is_prefetched:
            layer.begin_trace()
            self._tasks.create_task(self._follow_trace(layer))
        # What does not fit comes when it is read, as data does.
        await asyncio.gather(*map(self._bring, self._lacking(layer.metadata)))
        layer.wanted_at = time.monotonic()
        self._warmth += digest not in self._warm
        self._warm.pop(digest, None)
        self._warm[digest] = layer.chunks[0]
        path = f"{self.session.path}/{layer.name}"
        return messages.Shown(
            generation=self._generation,
            path=path,
            device=messages.Device(path + _DEVICE_SUFFIX, messages.device_bytes(layer.size_bytes)),
            metadata=layer.metadata,
            chunks_folder=self._cache.folder,
        )

    async def _bring(self, chunk: Chunk) -> None:
        """Without holding on to its content."""
        content, end = self._fetcher.load(chunk)
        await asyncio.shield(end)
        content.result()

    async def _describe(self, digest: str) -> Layer:
        descriptor = await self._fetcher.in_thread(partial(self._store.describe, digest))
        layer = Layer(digest, descriptor, self._tables_end)
        table = layer.table()
        if os.pwrite(self._tables, table, layer.file) != len(table):
            raise DSecError("the layer server is out of memory")
        layer.table_bytes = len(table)
        self._tables_end += len(table) + -len(table) % mmap.PAGESIZE
        self._layers[digest] = self._files[layer.file] = layer
        self._names[layer.name] = layer.file
        return layer

    async def _follow_trace(self, layer: Layer) -> None:
        with suppress(DSecError, OSError):
            trace = await self._fetcher.in_thread(partial(self._store.read_trace, layer.digest))
            self._fetcher.prefetch(self._lacking(layer.follow_trace(trace)))

    def _lacking(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        fitting = within(chunks, self._settings.cache_bytes // _PREFETCH_SHARE)
        return [chunk for chunk in fitting if not self._cache.is_ready(chunk)]

    def _drop_idle_layers(self) -> None:
        before = time.monotonic() - _KEPT_S
        idle = [e for e in self._files.values() if not e.open_count and e.wanted_at < before]
        for layer in sorted(idle, key=lambda layer: layer.wanted_at)[:-_MAX_IDLE_LAYERS]:
            del self._layers[layer.digest], self._files[layer.file], self._names[layer.name]
            with mmap.mmap(self._tables, layer.table_bytes, offset=layer.file) as table:
                table.madvise(mmap.MADV_REMOVE)

    def _drop_cold_layers(self) -> None:
        excess = len(self._warm) - _MAX_WARM_LAYERS
        for place, (digest, chunk) in enumerate(list(self._warm.items())):
            is_mounted = digest in self._layers and self._layers[digest].open_count
            if place < excess or not (is_mounted or chunk in self._cache):
                del self._warm[digest]
                self._warmth += 1

    def _status(self, known_warmth: int) -> messages.Status:
        return messages.Status(
            generation=self._generation,
            pid=os.getpid(),
            probe_path=f"{self.session.path}/{self._generation}",
            failure_count=self._reads.failure_count,
            failed_agents=self._reads.failed_agents,
            failed_layers={key: e.failure for key, e in self._layers.items() if e.failure},
            counters=messages.Counters(
                fetched_bytes=self._fetcher.fetched_bytes,
                cached_bytes=self._cache.size_bytes,
                cache_bound_bytes=self._settings.cache_bytes,
            ),
            warmth=self._warmth,
            warm_layers=None if known_warmth == self._warmth else frozenset(self._warm),
        )
