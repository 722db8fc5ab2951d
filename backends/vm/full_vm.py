"""A full VM: its boot from a user's own disk, and the snapshots of that disk."""

import asyncio
import tempfile
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from dsec.backends.interface import SandboxSpec, SnapshotSpec
from dsec.backends.vm import disks, recipe, sparse
from dsec.backends.vm.cell import Cell
from dsec.backends.vm.domain import Domain
from dsec.backends.vm.guest import Guest
from dsec.backends.vm.monitor import DISK
from dsec.backends.vm.screen import Screen
from dsec.backends.vm.state import Notes
from dsec.errors import InvalidRequest, LimitExceeded, StorageFailed
from dsec.fsmount.cache import in_thread
from dsec.plan import MachinePlan
from dsec.stacks import Packed
from dsec.store.layers import LayerStore
from dsec.units import format_size

_NOTHING_IS_DROPPED = (
    "a full VM's snapshot is its whole disk, with any credentials and histories on it; ask for "
    "an image, with keep_all (--keep-all) and nothing excluded"
)


class FullMachine(Guest):
    def __init__(self, cell: Cell, notes: Notes, store: LayerStore) -> None:
        domain = Domain(cell, notes.state.shape)
        super().__init__(cell, domain, notes)
        self.screen = Screen(domain, self._awake)
        self._store = store

    async def boot(self, spec: SandboxSpec, disk_bytes: int) -> None:
        await asyncio.to_thread(disks.make_top, self._cell.new_file(DISK), disk_bytes)
        await self._monitor.boot()
        await self._cell.unless_it_ends(self._attach())
        if self._shape.vm.has_agent:
            plan = recipe.full_vm_setup()
            for path, data, mode in spec.files:
                plan.make_file(path, data, mode)
            await self.agent.run_plan(plan)
        self._note_start()

    async def freeze(self) -> None:
        """Its system is no command, and stops only with the machine."""
        await super().freeze()
        await asyncio.wait([self._attend()])

    async def _hold_commands(self, is_held: bool) -> None:
        pass

    async def snapshot(self, spec: SnapshotSpec) -> Packed:
        packing = spec.packing
        if packing.kind != "image" or packing.exclude or not packing.keep_all:
            raise InvalidRequest(_NOTHING_IS_DROPPED)
        if self.guards.disk_bytes() > spec.most_bytes:
            limit = format_size(spec.most_bytes)
            raise LimitExceeded(
                f"its changes are over the limit of {limit} (limits.snapshot_bytes)"
            )
        try:
            with tempfile.NamedTemporaryFile(dir=self._cell.folder) as top:
                async with self._awake():
                    (plan := MachinePlan()).sync()
                    with suppress(OSError):  # With no agent, it is as after a power cut.
                        await self.agent.run_plan(plan)
                    async with self._halted():
                        await asyncio.to_thread(sparse.copy, self._cell.path(DISK), top.name)
                below = len(self._shape.drives)
                adding = partial(disks.add_top, self._store, spec.stack.layers, below, top.name)
                return Packed(stack=replace(spec.stack, layers=await in_thread(adding)))
        except OSError as error:
            raise StorageFailed(f"can't copy its disk: {error.strerror}") from None
