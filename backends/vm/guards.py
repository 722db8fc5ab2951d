"""The guard rails of one machine. Its network and its writes are watched from outside."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

from msgspec.structs import replace

from dsec.backends.agent.visit import VisitFailed, namespace_of
from dsec.backends.container import file_rules
from dsec.backends.interface import Moment
from dsec.backends.vm import network
from dsec.backends.vm.agents import GuestAgent
from dsec.backends.vm.cell import Cell
from dsec.backends.vm.monitor import DISK
from dsec.backends.vm.state import Notes
from dsec.denials import added
from dsec.errors import Unsupported
from dsec.plan import Plan
from dsec.spec import Denials

_NO_FILE_RULES = """this sandbox's root rules its kernel, and could undo any file rule; only a
    microVM that starts with one has a root that can't"""


class Guards:
    def __init__(
        self,
        cell: Cell,
        notes: Notes,
        agent: GuestAgent,
        still: Callable[[], AbstractAsyncContextManager[None]],
    ) -> None:
        self._cell = cell
        self._outer = cell.container.guards
        self._notes = notes
        self._agent = agent
        self._still = still
        self._is_routed = notes.state.shape.monitor != "libvirt"
        # A fork has processes from its start.
        self.has_run = False
        # What a snapshot may have on the disk meanwhile, which is not the task's.
        self.scratch_bytes = 0

    @property
    def address(self) -> str:
        return self._outer.address

    def fault(self) -> str:
        is_torn = self._notes.state.is_torn
        return "a change of its file rules was cut short" if is_torn else self._outer.fault()

    async def set_network(self, rules: Mapping[str, bool]) -> None:
        container = self._cell.container
        if self._is_routed and not self.address and any(rules.values()):
            async with namespace_of(container.agent, container.pid, "net") as namespace:
                await asyncio.to_thread(network.translate, namespace)
        await self._outer.set_network(rules)

    async def set_files(self, protect: Sequence[str], hide: Sequence[str], moment: Moment) -> None:
        state = self._notes.state
        if (protect or hide) and not state.shape.is_restricted:
            raise Unsupported(" ".join(_NO_FILE_RULES.split()))
        old, has_run = state.inside.covers, self.has_run or moment == "later"
        new = await file_rules.find_covers(self._agent, protect, hide, old)
        if new == old:
            return
        file_rules.change(plan := Plan(), old, new, "later" if has_run else moment, readable=False)
        async with self._still() if has_run else nullcontext():
            # Only for the next daemon, should this one die now.
            self._notes.save(is_torn=True)
            self._notes.state = replace(self._notes.state, is_torn=False)
            try:
                await self._agent.run_plan(plan, in_fork=True)
            except VisitFailed as error:
                self._notes.save(is_torn=error.said.startswith(file_rules.CHECKED))
                raise file_rules.explained(error, has_run) from None
            self._notes.save(inside=replace(state.inside, covers=new))

    async def denials(self, has_own_network: bool) -> Denials:
        found = await self._outer.denials(has_own_network)
        unrouted = network.unrouted_count(self._cell.container.pid)
        return added(found, Denials(connections=unrouted)) if unrouted else found

    def bound_writes(self, limit_bytes: int) -> bool:
        """A quota on its folder would count the memory that a pause saves there."""
        return False

    async def written_bytes(self) -> int:
        return max(self.disk_bytes() - self._notes.state.first_disk_bytes - self.scratch_bytes, 0)

    def disk_bytes(self) -> int:
        return 512 * os.stat(self._cell.path(DISK)).st_blocks
