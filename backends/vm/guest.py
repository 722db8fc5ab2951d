"""One live machine of either kind: how it is reached, put to sleep, woken and ended.

A paused machine sleeps: it is saved, and its monitor ends. A request to its agent wakes it for
as long as that takes, with its commands still frozen, so the rest of the node need not know.
"""

import asyncio
import logging
import re
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from dsec.backends.agent.channel import AgentLost
from dsec.backends.agent.messages import Confinement
from dsec.backends.interface import Screen, SnapshotSpec, User
from dsec.backends.vm import recipe
from dsec.backends.vm.agents import GuestAgent, NoAgent, PortsChannel
from dsec.backends.vm.cell import Cell
from dsec.backends.vm.channel import GuestChannel
from dsec.backends.vm.guards import Guards
from dsec.backends.vm.monitor import Monitor
from dsec.backends.vm.state import Notes
from dsec.errors import DSecError
from dsec.plan import NO_READINGS, NO_SLOT, MachinePlan, Readings
from dsec.qos.limits import OomKills, Usage
from dsec.stacks import Packed

# How long a paused machine stays awake after a request, for the next.
_QUIET_S = 1
# For a monitor that hangs. Saving or restoring a large machine takes minutes.
_PATIENCE_S = 900
_COUNTERS = re.compile(rb"^(oom_kill|peak) (\d{1,18})$", re.MULTILINE)

log = logging.getLogger(__name__)


class Guest(ABC):
    screen: Screen | None = None
    user = User(0, 0)
    id_count = recipe.ID_COUNT
    sink_slots = (NO_SLOT, NO_SLOT)

    def __init__(self, cell: Cell, monitor: Monitor, notes: Notes) -> None:
        self._cell = cell
        self._monitor = monitor
        self._notes = notes
        self._shape = notes.state.shape
        outer = cell.container.agent.channel
        if self._shape.vm.has_agent:
            self._channel = GuestChannel(self._attend, self._on_cut)
            self.agent = GuestAgent(self._channel, notes)
        else:
            self._channel = PortsChannel(self._on_cut, outer)
            self.agent = NoAgent(self._channel, notes)
        outer.on_closed = self._channel.fail
        self.guards = Guards(cell, notes, self.agent, self._still)
        # Held while it falls asleep, wakes, or must do neither.
        self._turn = asyncio.Lock()
        self._attending: asyncio.Task[None] | None = None
        self._explaining: asyncio.Task[None] | None = None
        self._is_frozen = notes.state.is_asleep
        self._peak_bytes: int | None = None

    @abstractmethod
    async def _hold_commands(self, is_held: bool) -> None: ...

    @abstractmethod
    async def snapshot(self, spec: SnapshotSpec) -> Packed: ...

    @property
    def handle(self) -> bytes:
        return self._cell.container.handle

    def confinement(self, user: User, workdir: str) -> Confinement:
        has_cgroup = self._shape.monitor != "libvirt"
        return recipe.confinement(user, workdir, self._shape.is_restricted, has_cgroup)

    async def count(self, final: Readings = NO_READINGS) -> None:
        with suppress(OSError):  # Its root may have taken the counters away.
            found = dict(_COUNTERS.findall(await self.agent.run_plan(recipe.counting(self._shape))))
            self._peak_bytes = int(found.get(b"peak", 0)) or self._peak_bytes
            if (kills := int(found.get(b"oom_kill", 0))) > self._notes.state.oom_kills:
                self._notes.save(oom_kills=kills)

    def usage(self) -> Usage:
        whole, first_s = self._cell.container.usage(), self._notes.state.first_cpu_seconds
        cpu_seconds = None if whole.cpu_seconds is None else whole.cpu_seconds - first_s
        peak_bytes = self._peak_bytes or whole.max_memory_bytes
        return Usage(cpu_seconds=cpu_seconds, max_memory_bytes=peak_bytes)

    def oom_kills(self) -> OomKills:
        own = self._notes.state.oom_kills - self._notes.state.first_oom_kills
        return OomKills(own, self._cell.container.oom_kills().node)

    async def recover(self) -> None:
        if not self._notes.state.is_asleep:
            await self._cell.unless_it_ends(self._wake())
        elif self._monitor.saved_files:
            await self._cell.end()

    async def freeze(self) -> None:
        async with self._turn:
            if not self._is_frozen:
                # If the guest refuses, its CPUs stop all the same when it falls asleep.
                with suppress(OSError):
                    await self._hold_commands(True)
                self._is_frozen = True

    async def thaw(self) -> None:
        async with self._turn:
            self._is_frozen = False
            await self._wake()
            await self._let_run()

    def offer_memory(self) -> None:
        self._cell.container.offer_memory()

    async def reclaim(self) -> None:
        if self._is_frozen:
            await asyncio.wait([self._attend()])
        await self._cell.container.reclaim()

    def keep_memory(self) -> None:
        self._cell.container.keep_memory()

    async def stop(self) -> None:
        self._channel.close()
        for task in filter(None, (self._attending, self._explaining)):
            task.cancel()
            await asyncio.wait([task])
        await self._cell.container.stop()
        await self._monitor.close()

    def _note_start(self) -> None:
        cpu_seconds = self._cell.container.usage().cpu_seconds or 0
        self._notes.save(
            first_cpu_seconds=cpu_seconds,
            first_disk_bytes=self.guards.disk_bytes(),
            first_oom_kills=self._notes.state.oom_kills,
        )

    @asynccontextmanager
    async def _awake(self) -> AsyncIterator[None]:
        async with self._turn:
            await self._wake()
            try:
                yield
            finally:
                if self._is_frozen:
                    self._attend()

    @asynccontextmanager
    async def _still(self) -> AsyncIterator[None]:
        """Its agent answers, and neither its commands nor their clock move."""
        async with self._awake():
            try:
                with suppress(OSError):  # Its script has ended.
                    await self.agent.hold_clock(1)
                await self._hold_commands(True)
                yield
            finally:
                if not self._is_frozen:
                    await self._let_run()

    async def _let_run(self) -> None:
        await self._hold_commands(False)
        # During a pause, that is for whoever ends it to do.
        if not self._notes.state.rest_note:
            await self.agent.hold_clock(0)

    @asynccontextmanager
    async def _halted(self) -> AsyncIterator[None]:
        """With `_turn`. Its memory and its disk stay as they are."""
        await self._channel.detach()
        try:
            await self._monitor.halt()
            yield
        finally:
            if not self._notes.state.is_asleep:
                await self._wake()

    async def _save(self) -> None:
        for name in self._monitor.saved_files:
            self._cell.new_file(name)
        async with asyncio.timeout(_PATIENCE_S):
            await self._monitor.save()

    async def _attach(self) -> None:
        await self._channel.attach(await self._monitor.dial(), self._shape.vm.has_agent)

    async def _wake(self) -> None:
        """If that fails, the machine is lost."""
        if self._channel.closed.is_set():
            raise self._channel.loss()
        if self._channel.is_attached:
            return
        was_asleep = self._notes.state.is_asleep
        try:
            async with asyncio.timeout(_PATIENCE_S):
                if was_asleep and self._monitor.saved_files:
                    await self._monitor.restore()
                if was_asleep:
                    # First: once it has run, its disk no longer fits what was saved.
                    self._notes.save(is_asleep=False)
                await self._monitor.resume()
                await self._cell.unless_it_ends(self._attach())
        except (OSError, DSecError) as error:
            self._channel.fail(
                AgentLost(f"the virtual machine can't go on: {str(error) or 'it hangs'}")
            )
            raise self._channel.loss() from None
        self._cell.discard(*self._monitor.saved_files)
        if was_asleep:
            (plan := MachinePlan()).set_clock(time.time_ns())
            with suppress(OSError):
                await self.agent.run_plan(plan)

    async def _fall_asleep(self) -> None:
        try:
            async with self._halted():
                if self._monitor.saved_files:
                    await self._save()
                self._notes.save(is_asleep=True)
        except (OSError, DSecError) as error:
            if isinstance(error, AgentLost):
                raise
            self._cell.discard(*self._monitor.saved_files)
            log.warning("%s stays in memory: %s", self._cell.folder.rpartition("/")[2], error)
        if self._notes.state.is_asleep and self._monitor.saved_files:
            await self._monitor.close()
            await self._cell.end()

    def _on_cut(self) -> None:
        """It takes no turn, since whoever has one may be waiting for the guest."""

        async def explain() -> None:
            try:
                self._channel.fail(await self._monitor.loss())
            except (OSError, DSecError) as error:
                self._channel.fail(AgentLost(str(error)))

        self._explaining = self._explaining or asyncio.create_task(explain())

    def _attend(self) -> asyncio.Task[None]:
        if self._attending is None or self._attending.done():
            self._attending = asyncio.create_task(self._see_to_needs())
        return self._attending

    async def _see_to_needs(self) -> None:
        """Until it sleeps or runs, with nothing left to send."""
        channel = self._channel
        try:
            while not channel.closed.is_set():
                if channel.has_unsent:
                    async with self._turn:
                        await self._wake()
                    await asyncio.sleep(_QUIET_S if self._is_frozen else 0)
                async with self._turn:
                    if self._is_frozen and channel.is_attached:
                        await self._fall_asleep()
                if not channel.has_unsent:
                    return
        except (OSError, DSecError) as error:
            channel.fail(AgentLost(str(error)))
        except Exception as error:
            log.exception("unexpected error in %s", self._cell.folder)
            channel.fail(AgentLost(f"internal error: {error!r}"))
