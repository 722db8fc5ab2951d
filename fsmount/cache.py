"""Unpacked layers on the disk of a node that can't load on demand. The least recently used go.

An entry is named DIGEST.SIZE.FORM, and appears whole. Nothing is synced, so its form names the
boot that wrote it.
"""

import asyncio
import logging
import os
import shutil
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from dsec.errors import DSecError, LimitExceeded, StorageFailed, Unavailable
from dsec.fsmount.composition import naming
from dsec.fsmount.once import Once
from dsec.fsmount.owners import Owners
from dsec.fsmount.trees.stored import read_tree
from dsec.fsmount.unpacking import unpacking_plans
from dsec.plan import Plan, RunPlan
from dsec.store.layers import LayerStore
from dsec.store.threads import Pool
from dsec.units import format_size

_FETCHES_AT_ONCE = 4
# Apart from the loop's own, which a few large layers would take from every task's output.
_THREADS = Pool(12)

T = TypeVar("T")
log = logging.getLogger(__name__)


async def in_thread(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_THREADS.start(work))


@dataclass(frozen=True, kw_only=True)
class Bounds:
    size_bytes: int
    min_free_disk_bytes: int


@dataclass(eq=False)
class _Entry:
    layer: str
    size_bytes: int


class LayerCache:
    def __init__(
        self, folder: Path, store: LayerStore, bounds: Bounds, owners: Owners, run: RunPlan
    ) -> None:
        self.folder = folder
        self.fetched_bytes = 0
        # Told of a layer whose entry is about to go.
        self.on_evict: Callable[[str], Awaitable[None]] | None = None
        self._store = store
        self._bounds = bounds
        self._owners = owners
        self._run = run
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        self._form = f"{boot}-{owners.first}-{owners.count}"
        # By name, the least recently used first.
        self._entries: dict[str, _Entry] = {}
        self._ready: dict[str, str] = {}
        self._coming_bytes = 0
        self._held: dict[str, tuple[str, ...]] = {}
        self._holders: Counter[str] = Counter()
        self._fetching: Once[None] = Once()
        self._turns = asyncio.Semaphore(_FETCHES_AT_ONCE)

    @property
    def size_bytes(self) -> int:
        return sum(entry.size_bytes for entry in self._entries.values())

    @property
    def layers(self) -> frozenset[str]:
        return frozenset(e.layer for name, e in self._entries.items() if name.endswith(self._form))

    async def load(self) -> None:
        """Take over what earlier daemons left, and remove what they had not finished."""
        for found in sorted(os.scandir(self.folder), key=lambda found: found.stat().st_ctime):
            match found.name.split("."):
                case [digest, size, _] if size.isdecimal():
                    self._entries[found.name] = _Entry(f"sha256:{digest}", int(size))
                case _:
                    await self._remove(found.path)

    async def remove_unpacked(self) -> None:
        """For a node that is down. Their owners and modes would defeat its user's `rm -rf`."""
        if folders := [found.path for found in os.scandir(self.folder) if found.is_dir()]:
            await self._remove(*folders)

    def close(self) -> None:
        self._fetching.cancel()

    def hold(self, holder: str, layers: tuple[str, ...]) -> None:
        """These stay until `release`. They need not be here yet."""
        self.release(holder)
        self._held[holder] = layers
        self._holders.update(layers)

    def release(self, holder: str) -> None:
        if layers := self._held.pop(holder, None):
            self._holders -= Counter(layers)

    def is_held(self, layer: str) -> bool:
        return layer in self._holders

    def touch(self, layers: Iterable[str]) -> None:
        for layer in layers:
            if name := self._ready.get(layer):
                self._entries[name] = self._entries.pop(name)

    async def path(self, layer: str) -> str:
        """Of its folder, fetched if need be. The caller holds the layer."""
        if layer not in self._ready:
            await self._fetching.run(layer, partial(self._bring, layer))
        return f"{self.folder}/{self._ready[layer]}"

    async def _bring(self, layer: str) -> None:
        async with self._turns:
            with naming(layer):
                descriptor = await in_thread(partial(self._store.describe, layer))
                size_bytes = descriptor.size_bytes
                name = f"{layer.partition(':')[2]}.{size_bytes}.{self._form}"
                if name not in self._entries:
                    await self._fetch(layer, name, size_bytes)
                self._ready[layer] = name

    async def _fetch(self, layer: str, name: str, size_bytes: int) -> None:
        partial_path = f"{self.folder}/partial-{os.urandom(8).hex()}"
        await self._make_room(layer, size_bytes)
        self._coming_bytes += size_bytes
        try:
            await self._unpack(layer, partial_path)
            os.rename(partial_path, f"{self.folder}/{name}")
            self._entries[name] = _Entry(layer, size_bytes)
            self.fetched_bytes += size_bytes
        except (OSError, DSecError) as error:
            await self._remove(partial_path, f"{partial_path}.links")
            if isinstance(error, DSecError):
                raise
            cause = f"{error.strerror} ({error.filename!r})"
            raise StorageFailed(f"can't keep it on the node: {cause}") from None
        finally:
            self._coming_bytes -= size_bytes

    async def _unpack(self, layer: str, path: str) -> None:
        tree = await in_thread(partial(read_tree, self._store, layer))
        plans = unpacking_plans(tree, path, self._owners)
        while plan := await in_thread(lambda: next(plans, None)):
            await self._run(plan)

    async def _make_room(self, layer: str, size_bytes: int) -> None:
        most_bytes = self._bounds.size_bytes
        limit = f"the node's cache of {format_size(most_bytes)} (node.layer_cache_bytes)"
        if size_bytes > most_bytes:
            raise LimitExceeded(f"layer {layer} has {format_size(size_bytes)}, more than {limit}")
        while True:
            wanted_bytes = self._coming_bytes + size_bytes
            fits = self.size_bytes + wanted_bytes <= most_bytes
            free_bytes = shutil.disk_usage(self.folder).free - self._bounds.min_free_disk_bytes
            if fits and wanted_bytes <= free_bytes:
                return
            unused = (name for name, entry in self._entries.items() if self._is_unused(entry.layer))
            if (name := next(unused, None)) is None:
                full = "the node's disk" if fits else limit
                raise Unavailable(f"no room for layer {layer} beside the layers in use in {full}")
            await self._evict(name)

    def _is_unused(self, layer: str) -> bool:
        return not self.is_held(layer) and layer not in self._fetching

    async def _evict(self, name: str) -> None:
        """It is out of the way before anyone can ask for it again."""
        layer, trash = self._entries.pop(name).layer, f"{self.folder}/trash-{os.urandom(8).hex()}"
        with suppress(FileNotFoundError):
            os.rename(f"{self.folder}/{name}", trash)
        if self._ready.get(layer) == name:
            del self._ready[layer]
            if self.on_evict:
                await self.on_evict(layer)
        await self._remove(trash)

    async def _remove(self, *paths: str) -> None:
        plan = Plan()
        for path in paths:
            plan.remove_tree(path)
        try:
            await self._run(plan)
        except OSError as error:
            log.warning("can't %s: %s", error.filename, error.strerror)
