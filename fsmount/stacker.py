"""From a pinned stack to the root that a sandbox mounts."""

import asyncio
import errno
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager, nullcontext
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from dsec.config import NodeConfig
from dsec.errors import StorageFailed, Unsupported
from dsec.fsmount.cache import Bounds, LayerCache, in_thread
from dsec.fsmount.composition import Composition, compose, naming
from dsec.fsmount.host_image import HostImage, View
from dsec.fsmount.layer_mounts import LayerMounts, Way
from dsec.fsmount.on_demand import SERVER_DIED, OnDemand, Reader
from dsec.fsmount.once import Once
from dsec.fsmount.overlay import Subtree
from dsec.fsmount.owners import Owners
from dsec.fsmount.server.messages import Counters, Shown
from dsec.fsmount.shown import fails_short_reads, shown_tree
from dsec.fsmount.skeleton import network_files
from dsec.fsmount.trees.model import Folder
from dsec.fsmount.trees.stored import read_tree
from dsec.fsmount.unpacking import set_metadata
from dsec.plan import Plan, RunPlan
from dsec.spec import Stack
from dsec.store.layers import LayerStore

_COMPOSITIONS_PER_LAYER = 16
# What a read gives when the layer server fails it, or has died.
_FAILED_READS = (errno.EIO, errno.ENOTCONN, errno.ECONNABORTED)

T = TypeVar("T")
log = logging.getLogger(__name__)


class Root(NamedTuple):
    subtrees: tuple[Subtree, ...]
    on_host: bool
    platform_folder: str
    # What the sandbox holds in the cache, until it is removed.
    held: tuple[str, ...]
    # None if its layers are unpacked.
    reader: Reader | None


class _Key(NamedTuple):
    layers: tuple[str, ...]
    on_host: bool
    etc_files: tuple[tuple[str, bytes], ...]


class Stacker:
    def __init__(
        self,
        folder: Path,
        store: LayerStore,
        config: NodeConfig,
        owners: Owners,
        *,
        run: RunPlan,
        on_demand: OnDemand,
    ) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        bounds = Bounds(
            size_bytes=config.layer_cache_bytes, min_free_disk_bytes=config.min_free_disk_bytes
        )
        self.cache = LayerCache(folder, store, bounds, owners, run)
        self.on_demand = on_demand
        self.store = store
        self.owners = owners
        self.way: Way = "unpacked"
        self._config = config
        self._compositions: dict[_Key, Composition] = {}
        self._failure_count = 0
        self._composing: Once[Composition] = Once()
        self._mounts: LayerMounts | None = None

    @property
    def counters(self) -> Counters:
        if self.way != "unpacked":
            return self.on_demand.counters
        return Counters(
            fetched_bytes=self.cache.fetched_bytes,
            cached_bytes=self.cache.size_bytes,
            cache_bound_bytes=self._config.layer_cache_bytes,
        )

    @property
    def warm_layers(self) -> frozenset[str]:
        return self.cache.layers if self.way == "unpacked" else self.on_demand.warm_layers

    def use_launcher(self, host: HostImage, folder: Path, from_sandbox: str, run: RunPlan) -> None:
        """Layers are mounted in `folder`, which a sandbox's folder reaches as `from_sandbox`."""
        self._host, self._from_sandbox = host, from_sandbox
        most = self._config.mounted_layers
        self._mounts = LayerMounts(
            folder, self.cache, self.on_demand, self.owners, run=run, most=most
        )
        self.cache.on_evict = self._mounts.withdraw

    async def probe(self, idmapped: bool) -> None:
        """Settle on the best way to show layers, or on the one that the config asks for."""
        assert self._mounts
        await self.cache.load()
        wanted, cause = self._config.layers, "that takes root and idmapped mounts"
        ways: tuple[Way, ...] = ("file", "loop")
        for way in (way for way in ways if idmapped and wanted in ("auto", way)):
            if not (cause := await self._obstacle(self._mounts, way)):
                self.way = way
                return
            log.info("%s", cause)
        if wanted in ways:
            raise Unsupported(f'node.layers is "{wanted}", but {cause}')

    async def _obstacle(self, mounts: LayerMounts, way: Way) -> str:
        try:
            image = (await self.on_demand.live_status()).probe_path
            await mounts.try_way(way, image)
            if way == "file" and not await in_thread(partial(fails_short_reads, image)):
                return "this kernel's EROFS can read zeros from a file that fails"
        except OSError as error:
            return f"can't {error.filename}: {error.strerror}"
        except StorageFailed as error:
            return str(error)
        return ""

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
            found = await self._composing.run(key, partial(self._compose, stack, files))
        self._compositions[key] = found
        if len(self._compositions) > _COMPOSITIONS_PER_LAYER * self._config.mounted_layers:
            del self._compositions[next(iter(self._compositions))]
        return found

    async def _compose(self, stack: Stack, files: dict[str, bytes]) -> Composition:
        store, layers = self.store, () if self.way == "unpacked" else set(stack.layers)
        shown = dict(zip(layers, await _all(map(self._show, layers)), strict=True))

        def tree_of(layer: str) -> Folder:
            return shown_tree(store, layer, shown[layer]) if shown else read_tree(store, layer)

        return await in_thread(partial(compose, store, stack.layers, stack.on_host, files, tree_of))

    async def _show(self, layer: str) -> Shown:
        with naming(layer):
            return await self.on_demand.show(layer, self.way == "loop")

    async def _generation(self, mounts: LayerMounts) -> str:
        if self.way == "unpacked":
            return ""
        status = await self.on_demand.live_status()
        if status.failure_count != self._failure_count:
            # The read may have been of a layer that was derived here, and that a sweep has taken.
            self._failure_count, self._compositions = status.failure_count, {}
        await mounts.follow_server(status.generation)
        return status.generation

    async def fetch(self, holder: str, stack: Stack, own_network: bool) -> None:
        """Bring what a start needs of its layers. If this is cancelled, that still comes."""
        assert self._mounts
        await self._generation(self._mounts)
        composition = await self.composition(stack, own_network)
        self.cache.hold(holder, composition.mounted)
        if self._mounts.names(composition):
            return
        bring = self.cache.path if self.way == "unpacked" else self._show
        try:
            await _all(map(bring, composition.mounted))
        except StorageFailed:
            # A layer that was derived here has no name, so a sweep may have taken it.
            if set(composition.mounted) <= set(stack.layers):
                raise
            await self.composition(stack, own_network, fresh=True)
            await _all(map(bring, composition.mounted))

    @asynccontextmanager
    async def root(
        self, holder: str, stack: Stack, own_network: bool, no_older_than: float
    ) -> AsyncIterator[Root]:
        """It can be mounted inside the block. `holder` keeps its layers in the cache."""
        assert self._mounts
        mounts, composition = self._mounts, await self.composition(stack, own_network)
        held = (composition.platform_key, *composition.mounted)
        self.cache.hold(holder, held)
        generation = await self._generation(mounts)
        reader = Reader(generation, composition.mounted, time.monotonic()) if generation else None
        with mounts.starting(composition.mounted):
            if (names := mounts.names(composition)) is None:
                await self._place(mounts, composition)
                names = mounts.names(composition)
            if names is None:
                raise StorageFailed(SERVER_DIED)
            self.cache.touch(composition.mounted)
            async with self._host.view(no_older_than) if stack.on_host else nullcontext() as view:
                paths = tuple(f"{self._from_sandbox}/{name}" for name in names.values())
                subtrees = _subtrees(composition, paths, view, self.owners)
                try:
                    yield Root(subtrees, stack.on_host, composition.platform_folder, held, reader)
                except OSError as error:
                    if reader and error.errno in _FAILED_READS:
                        raise StorageFailed(f"can't {error.filename}: {error.strerror}") from None
                    raise

    async def _place(self, mounts: LayerMounts, composition: Composition) -> None:
        placing = [mounts.place_layer(layer, self.way) for layer in composition.mounted]
        await _all([*placing, mounts.place_platform(composition)])
        await mounts.trim()


async def _all(steps: Iterable[Awaitable[T]]) -> list[T]:
    """Side by side. The first error is raised once all have ended."""
    results = await asyncio.gather(*steps, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return cast(list[T], results)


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
