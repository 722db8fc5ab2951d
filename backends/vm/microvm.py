"""A microVM: its start, from a template or by a boot that leaves one, and its snapshots."""

import asyncio
import errno
import os
import struct
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from dsec.backends.agent.channel import GuestDied
from dsec.backends.interface import SandboxSpec, SnapshotSpec
from dsec.backends.packing import Copy, explained, store_copy
from dsec.backends.vm import recipe, sparse
from dsec.backends.vm.cell import Cell
from dsec.backends.vm.guest import Guest
from dsec.backends.vm.monitor import DISK, INITRAMFS, KERNEL, Monitor
from dsec.backends.vm.state import Notes
from dsec.backends.vm.templates import Manifest, store_machine
from dsec.errors import DSecError, LimitExceeded
from dsec.frames import BadFrame
from dsec.fsmount import host_layer
from dsec.fsmount.cache import in_thread
from dsec.fsmount.dropping import rules_for
from dsec.hypervisor import format_disk
from dsec.plan import MachinePlan, Plan
from dsec.stacks import Packed
from dsec.store.layers import LayerStore
from dsec.units import GIB, format_size

# Of the sparse file. A larger one is slower to make and to mount.
DISK_BYTES = 256 * GIB
# An honest index is smaller: the agent bounds it by the number of files.
_INDEX_BYTES_PER_FILE = 1024
_COPY_PATIENCE_S = 3600
# For a template's kernel to finish the work that it has put off.
_SETTLE_S = 0.25


class MicroVM(Guest):
    def __init__(self, cell: Cell, monitor: Monitor, notes: Notes, store: LayerStore) -> None:
        super().__init__(cell, monitor, notes)
        self._store = store
        self._packing = asyncio.Lock()

    async def boot(self, kernel: Path, initramfs: bytes, setup: Plan) -> None:
        cell = self._cell

        def make_files() -> None:
            sparse.link(str(kernel), cell.path(KERNEL))
            Path(cell.new_file(INITRAMFS)).write_bytes(initramfs)
            format_disk(cell.new_file(DISK), DISK_BYTES)

        await asyncio.to_thread(make_files)
        await self._monitor.boot()
        await cell.unless_it_ends(self._attach())
        cell.discard(KERNEL, INITRAMFS)
        await self.agent.run_plan(setup)

    async def leave_template(self, folder: Path) -> None:
        """After `boot`, and before anything of its task is in it."""
        await self.agent.run_plan(recipe.settling())
        async with self._turn:
            await self._channel.detach(settle_s=_SETTLE_S)
            await self._save_copy(folder)

    async def _save_copy(self, folder: Path) -> None:
        async with self._halted():
            await self._save()
            await asyncio.to_thread(self._copy_to, folder)

    def _copy_to(self, folder: Path) -> None:
        sparse.copy(self._cell.path(DISK), f"{folder}/{DISK}")
        for name in self._monitor.saved_files:
            # A copy, since this monitor may keep the file open, and later meet a hostile guest.
            sparse.copy(self._cell.path(name), f"{folder}/{name}")
        self._cell.discard(*self._monitor.saved_files)

    def take_template(self, folder: Path) -> None:
        """It blocks."""
        sparse.copy(f"{folder}/{DISK}", self._cell.new_file(DISK))
        for name in self._monitor.saved_files:
            sparse.link(f"{folder}/{name}", self._cell.path(name))

    async def restore(self) -> None:
        """After `take_template`."""
        await self._monitor.restore()
        await self._monitor.resume()
        await self._cell.unless_it_ends(self._attach())
        self._cell.discard(*self._monitor.saved_files)

    async def begin(self, spec: SandboxSpec, is_fork: bool) -> None:
        plan = recipe.renewal()
        for path, data, mode in spec.files:
            plan.remove_tree(path)
            plan.make_file(path, data, mode)
        await self.agent.run_plan(plan)
        if is_fork:
            self.guards.has_run = True
            await self.agent.hold_clock(0)
            await self.count()
        self._note_start()

    async def _hold_commands(self, is_held: bool) -> None:
        await self.agent.run_plan(recipe.freezing() if is_held else recipe.thawing())

    async def snapshot(self, spec: SnapshotSpec) -> Packed:
        """Its memory would hold what packing drops, so that is kept only if nothing is."""
        packing, cell, state = spec.packing, self._cell, self._notes.state
        is_whole = packing.kind == "image" and packing.keep_all and not packing.exclude
        rules = rules_for(packing, state.inside.etc, spec.workdir, spec.home)
        async with self._packing:
            with ExitStack() as scratch:
                machine = Path(scratch.enter_context(tempfile.TemporaryDirectory(dir=cell.folder)))
                index, contents = (
                    scratch.enter_context(tempfile.TemporaryFile(dir=cell.folder)) for _ in range(2)
                )
                index_bytes = spec.most_files * _INDEX_BYTES_PER_FILE
                try:
                    async with self._room_for_a_copy(spec.most_bytes + index_bytes):
                        async with self._still():
                            inside = self._notes.state.inside
                            if is_whole and spec.is_interactive:
                                await self._save_to(machine, spec)
                            await self._copy_out([rule.glob for rule in rules], spec)
                        async with self._awake():
                            await self._fetch(recipe.INDEX, index, index_bytes)
                            await self._fetch(recipe.CONTENTS, contents, spec.most_bytes)
                except OSError as error:
                    raise explained(error, spec) from None
                copy = Copy(index, contents, rules, recipe.OWNERS)
                manifest = Manifest(shape=self._shape, inside=inside)
                return await in_thread(partial(self._put, spec, copy, manifest, machine))

    async def _save_to(self, folder: Path, spec: SnapshotSpec) -> None:
        if self.guards.disk_bytes() > spec.most_bytes:
            limit = format_size(spec.most_bytes)
            raise LimitExceeded(f"its disk is over the limit of {limit} (limits.snapshot_bytes)")
        await self._save_copy(folder)

    @asynccontextmanager
    async def _room_for_a_copy(self, most_bytes: int) -> AsyncIterator[None]:
        self.guards.scratch_bytes = most_bytes
        try:
            yield
        finally:
            with suppress(DSecError):
                await self.agent.run_plan(recipe.dropping_the_copy())
            self.guards.scratch_bytes = 0

    async def _copy_out(self, globs: list[str], spec: SnapshotSpec) -> None:
        await self.agent.run_plan(recipe.opening_a_copy())
        copying = recipe.copying(globs, spec.most_bytes, spec.most_files)
        await self.agent.run_plan(copying, in_fork=True, patience_s=_COPY_PATIENCE_S)

    async def _fetch(self, slot: int, file: IO[bytes], most_bytes: int) -> None:
        while True:
            (plan := MachinePlan()).say_file(slot, offset=file.tell())
            if not (data := await self.agent.run_plan(plan)):
                file.seek(0)
                return
            if file.tell() + len(data) > most_bytes:
                raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
            await asyncio.to_thread(file.write, data)

    def _put(self, spec: SnapshotSpec, copy: Copy, manifest: Manifest, machine: Path) -> Packed:
        fitted = manifest.inside.fitted
        mounted = [d.layer for d in self._shape.drives if not d.layer.startswith(host_layer.PREFIX)]
        # Those that were derived on this node have no name, so a sweep may have taken them.
        if not self._store.claim({*fitted, *mounted}):
            raise DSecError("the store no longer has the layers that this sandbox started from")
        try:
            packed = store_copy(self._store, spec, fitted, copy)
        except (BadFrame, struct.error, OverflowError):
            raise GuestDied("the guest's list of its changes makes no sense") from None
        if not (paths := sorted(map(str, machine.iterdir()))):
            return packed
        layers = dict.fromkeys((store_machine(self._store, manifest, paths), *mounted, *fitted))
        return replace(packed, stack=replace(packed.stack, machine=tuple(layers)))
