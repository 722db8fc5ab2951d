"""From a pinned stack to the root that a sandbox mounts."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager, nullcontext
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from dsec.config import NodeConfig
from dsec.errors import StorageFailed, Unsupported
from dsec.fsmount.cache import Bounds, LayerCache, in_thread
from dsec.fsmount.composition import Composition, compose
from dsec.fsmount.host_image import HostImage, View
from dsec.fsmount.layer_mounts import LayerMounts, Way
from dsec.fsmount.once import Once
from dsec.fsmount.overlay import Subtree
from dsec.fsmount.owners import Owners
from dsec.fsmount.skeleton import network_files
from dsec.fsmount.trees.model import Folder
from dsec.fsmount.unpacking import set_metadata
from dsec.plan import Plan, RunPlan
from dsec.spec import Stack
from dsec.store.layers import LayerStore

_MAX_COMPOSITIONS = 1024

log = logging.getLogger(__name__)


class Root(NamedTuple):
    subtrees: tuple[Subtree, ...]
    on_host: bool
    platform_folder: str
    # What the sandbox holds in the cache, until it is removed.
    held: tuple[str, ...]


class _Key(NamedTuple):
    layers: tuple[str, ...]
    on_host: bool
    etc_files: tuple[tuple[str, bytes], ...]


class Stacker:
    def __init__(
        self, folder: Path, store: LayerStore, config: NodeConfig, owners: Owners, run: RunPlan
    ) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        bounds = Bounds(
            size_bytes=config.layer_cache_bytes, min_free_disk_bytes=config.min_free_disk_bytes
        )
        self.cache = LayerCache(folder, store, bounds, owners, run)
        self.store = store
        self.owners = owners
        self.way: Way = "unpacked"
        self._config = config
        self._compositions: dict[_Key, Composition] = {}
        self._composing: Once[Composition] = Once()
        self._mounts: LayerMounts | None = None

    def use_launcher(self, host: HostImage, folder: Path, from_sandbox: str, run: RunPlan) -> None:
        """Layers are mounted in `folder`, which a sandbox's folder reaches as `from_sandbox`."""
        self._host, self._from_sandbox = host, from_sandbox
        most = self._config.mounted_layers
        self._mounts = LayerMounts(folder, self.cache, self.owners, run, most)
        self.cache.on_evict = self._mounts.withdraw

    async def probe(self, idmapped: bool) -> None:
        """Settle on the best way to show layers, or on the one that the config asks for."""
        assert self._mounts
        await self.cache.load()
        wanted, cause = self._config.layers, "that takes root and idmapped mounts"
        ways: tuple[Way, ...] = ("file", "loop")
        for way in (way for way in ways if idmapped and wanted in ("auto", way)):
            try:
                await self._mounts.try_way(way)
            except OSError as error:
                cause = f"can't {error.filename}: {error.strerror}"
                log.info("%s", cause)
            else:
                self.way = way
                return
        if wanted in ways:
            raise Unsupported(f'node.layers is "{wanted}", but {cause}')
        self.cache.unpacks = True

    def close(self) -> None:
        self._composing.cancel()
        self.cache.close()
        if self._mounts:
            self._mounts.close()

    async def composition(
        self, stack: Stack, own_network: bool, fresh: bool = False
    ) -> Composition:
        files = {} if stack.on_host else network_files(own_network)
        key = _Key(stack.layers, stack.on_host, tuple(files.items()))
        found = self._compositions.pop(key, None)
        if fresh or not found:
            work = partial(compose, self.store, stack.layers, stack.on_host, files)
            found = await self._composing.run(key, partial(in_thread, work))
        self._compositions[key] = found
        if len(self._compositions) > _MAX_COMPOSITIONS:
            del self._compositions[next(iter(self._compositions))]
        return found

    async def fetch(self, holder: str, stack: Stack, own_network: bool) -> None:
        """Bring its layers into the cache. If this is cancelled, they still come for others."""
        assert self._mounts
        composition = await self.composition(stack, own_network)
        self.cache.hold(holder, composition.mounted)
        if self._mounts.names(composition):
            return
        try:
            await _all(map(self.cache.path, composition.mounted))
        except StorageFailed:
            # A layer that was derived here has no name, so a sweep may have taken it.
            if set(composition.mounted) <= set(stack.layers):
                raise
            await self.composition(stack, own_network, fresh=True)
            await _all(map(self.cache.path, composition.mounted))

    @asynccontextmanager
    async def root(
        self, holder: str, stack: Stack, own_network: bool, no_older_than: float
    ) -> AsyncIterator[Root]:
        """It can be mounted inside the block. `holder` keeps its layers in the cache."""
        assert self._mounts
        mounts, composition = self._mounts, await self.composition(stack, own_network)
        held = (composition.platform_key, *composition.mounted)
        self.cache.hold(holder, held)
        with mounts.starting(composition.mounted):
            if (names := mounts.names(composition)) is None:
                await self._place(mounts, composition)
                names = mounts.names(composition)
            assert names
            self.cache.touch(composition.mounted)
            async with self._host.view(no_older_than) if stack.on_host else nullcontext() as view:
                paths = tuple(f"{self._from_sandbox}/{name}" for name in names.values())
                subtrees = _subtrees(composition, paths, view, self.owners)
                yield Root(subtrees, stack.on_host, composition.platform_folder, held)

    async def _place(self, mounts: LayerMounts, composition: Composition) -> None:
        placing = [mounts.place_layer(layer, self.way) for layer in composition.mounted]
        await _all([*placing, mounts.place_platform(composition)])
        await mounts.trim()


async def _all(steps: Iterable[Awaitable[object]]) -> None:
    """Side by side. The first error is raised once all have ended."""
    for result in await asyncio.gather(*steps, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


@lru_cache(maxsize=64)
def _subtrees(
    composition: Composition, paths: tuple[str, ...], view: View | None, owners: Owners
) -> tuple[Subtree, ...]:
    """`paths` are those of the platform's layer and then of the others, top first."""

    def dressed(subtree: Subtree, top: object) -> Subtree:
        assert isinstance(top, Folder)
        plan = Plan()
        set_metadata(plan, subtree.upper, owners.outside(top.metadata))
        return subtree._replace(upper_steps=bytes(plan))

    root, *apart = view.subtrees if view else (Subtree("", ()),)
    subtrees = [dressed(Subtree("", paths + root.layers), composition.platform)]
    path_of = dict(zip(composition.mounted, paths[1:], strict=True))
    for host in (host for host in apart if host.folder in composition.system_folders):
        layers, shows_host = composition.system_folders[host.folder]
        if not host.writable and (layers or not shows_host):
            raise Unsupported(
                f"no layer can lie over /{host.folder} of the host image: it has mounts below it, "
                "and this node runs without root. Use another image"
            )
        own = tuple(f"{path}/{host.folder}" for path in (paths[0], *map(path_of.get, layers)))
        subtree = Subtree(host.folder, own + host.layers if shows_host else own)
        top = composition.platform.children[host.folder.encode()]
        subtrees.append(dressed(subtree, top) if host.writable else host)
    return tuple(subtrees)
