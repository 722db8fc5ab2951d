"""From a stack to the read-only devices of a microVM."""

import asyncio
import os
import sys
import time
from functools import partial
from pathlib import Path

from dsec.backends.vm.shape import Drive
from dsec.errors import StorageFailed, Unsupported
from dsec.fsmount import host_layer
from dsec.fsmount.cache import in_thread
from dsec.fsmount.composition import Composition, naming
from dsec.fsmount.once import Once
from dsec.fsmount.server.messages import Device
from dsec.fsmount.stacker import Stacker
from dsec.fsmount.trees.depth import merge_stored

# Firecracker has interrupts for no more, beside a guest's other devices and the image `host`.
_MAX_LAYERS = 12
# Of earlier versions of the image `host`, for snapshots that were taken on them.
_KEPT_HOSTS = 4


class Drives:
    def __init__(self, stacker: Stacker, folder: Path, dax_layer_bytes: int) -> None:
        self._stacker = stacker
        self._folder = folder
        self._dax_layer_bytes = dax_layer_bytes
        self._host, self._host_checked_at = "", -1.0
        self._checking: Once[None] = Once()

    async def of(self, composition: Composition, host_since: float | None) -> tuple[Drive, ...]:
        """With `host_since`, the image `host` lies below, no older than that."""
        layers = list(composition.mounted)
        if (excess := len(layers) - _MAX_LAYERS) > 0:
            merging = partial(merge_stored, self._stacker.store, layers[excess::-1])
            layers[: excess + 1] = [await in_thread(merging)]
        if host_since is not None:
            while self._host_checked_at < host_since:
                await self._checking.run(None, self._check_host)
            layers.append(self._host)
        sizes = [device.size_bytes for device in await self.devices(layers)]
        return tuple(
            Drive(layer=layer, size_bytes=size, is_mapped=size <= self._dax_layer_bytes)
            for layer, size in zip(layers, sizes, strict=True)
        )

    async def devices(self, layers: list[str]) -> list[Device]:
        """Their paths are valid for a minute."""
        return await asyncio.gather(*map(self._device, layers))

    async def _device(self, layer: str) -> Device:
        on_demand = self._stacker.on_demand
        if layer.startswith(host_layer.PREFIX):
            if not (self._folder / layer).exists():
                await self._checking.run(None, self._check_host)
            if not (self._folder / layer).exists():
                raise Unsupported(
                    "the snapshot's memory is of another host's system folders, or of older ones; "
                    "fork microVMs that have an image of their own"
                )
            return await on_demand.show_host(str(self._folder / layer))
        with naming(layer):
            device = (await on_demand.show(layer, for_loop_device=False)).device
        if device is None:
            raise StorageFailed("the layer server is of another release; run `dsec down`")
        return device

    async def _check_host(self) -> None:
        began = time.monotonic()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        newest = next(iter(self._indexes()), self._folder / "none")
        if await asyncio.to_thread(host_layer.is_current, str(newest)):
            self._host = newest.name
        else:
            self._host = await self._scan_host()
            for old in self._indexes()[_KEPT_HOSTS:]:
                old.unlink()
                old.with_suffix(host_layer.MARKS_SUFFIX).unlink(missing_ok=True)
        self._host_checked_at = began

    def _indexes(self) -> list[Path]:
        found = (path for path in self._folder.iterdir() if not path.suffix)
        return sorted(found, key=os.path.getmtime, reverse=True)

    async def _scan_host(self) -> str:
        """In a process of its own, since that is seconds of Python."""
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", host_layer.__name__, self._folder),
            cwd="/",
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        name, complaint = await process.communicate()
        if process.returncode:
            cause = complaint.decode(errors="replace").strip().rpartition("\n")[2]
            raise StorageFailed(f"can't lay out the image host: {cause or 'that was killed'}")
        return name.decode().strip()
