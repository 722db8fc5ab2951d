"""A guest's agent as the node sees it, and what stands in for one that a guest lacks."""

import asyncio
import errno
import os
import time
from collections.abc import Callable

from dsec.backends.agent.channel import Channel, GuestDied
from dsec.backends.agent.messages import Audience, Resting
from dsec.backends.agent.protocol import Agent, Verb
from dsec.backends.agent.visit import VisitFailed
from dsec.backends.vm.channel import PATIENCE_S, GuestChannel
from dsec.backends.vm.state import Notes
from dsec.errors import Unsupported
from dsec.frames import BadFrame, Fields, pack
from dsec.plan import Plan

# All that a connection to a port takes.
_FOR_PORTS = (Verb.CONNECT, Verb.WAIT, Verb.SIGNAL, Verb.READ_OUTPUT, Verb.WRITE_INPUT)


class GuestAgent(Agent):
    """What the node asks of every paused sandbox is answered here, so that the guest can sleep."""

    def __init__(self, channel: GuestChannel, notes: Notes) -> None:
        super().__init__(channel)
        self._in_time = channel.in_time
        self._notes = notes

    async def hello(self) -> int:
        if self.channel.closed.is_set():
            raise self.channel.loss()
        return self._notes.state.reader.agent_pid

    async def rest(self, note: int | None = None) -> Resting:
        state = self._notes.state
        if note is not None and bool(note) != bool(state.rest_note):
            await self.hold_clock(note)
            now = time.monotonic()
            rested_s = state.rested_s + (0 if note else now - state.resting_since)
            self._notes.save(rest_note=note, rested_s=rested_s, resting_since=now)
        elif note:
            self._notes.save(rest_note=note)
        state = self._notes.state
        for_s = time.monotonic() - state.resting_since if state.rest_note else 0
        return Resting(state.rest_note, state.rested_s, for_s)

    async def hold_clock(self, note: int) -> None:
        """Stop the commands' clock in the guest, or with zero start it."""
        await self._in_time(super().rest(note))

    async def run_plan(
        self, plan: Plan, in_fork: bool = False, patience_s: float = PATIENCE_S
    ) -> bytes:
        """As the guest's root. Returns what it says."""
        fields = await self._in_time(
            self.channel.ask(Verb.PLAN, pack(bytes(plan), in_fork)), patience_s
        )
        try:
            number, said, purpose = fields.count() & 0xFFF, fields.data(), fields.data()
        except BadFrame as error:
            raise GuestDied(f"the sandbox's agent broke the protocol: {error}") from None
        if number:
            failure = VisitFailed(number, os.strerror(number), _printable(purpose))
            failure.said = said[:4096].decode(errors="backslashreplace")
            raise failure
        return said


class PortsChannel(GuestChannel):
    """To a guest with no agent. Its forwarded ports are on its cell's loopback."""

    def __init__(self, on_cut: Callable[[], object], cell: Channel) -> None:
        super().__init__(lambda: None, on_cut)
        self._cell = cell

    def ask(self, verb: int, fields: bytes = b"", wait_ms: int = 0) -> asyncio.Future[Fields]:
        if verb in (*_FOR_PORTS, Verb.RELEASE, Verb.RESIZE):
            return self._cell.ask(verb, fields, wait_ms)
        refusal: asyncio.Future[Fields] = self._loop.create_future()
        refusal.set_exception(
            Unsupported("this VM has no agent, so it has only its screen and its ports")
        )
        return refusal


class NoAgent(GuestAgent):
    async def hold_clock(self, note: int) -> None:
        pass

    async def run_plan(
        self, plan: Plan, in_fork: bool = False, patience_s: float = PATIENCE_S
    ) -> bytes:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def signal(self, key: str, number: int, audience: Audience, serial: int = 0) -> None:
        """It has no process to take one, and the monitor must not."""


def _printable(text: bytes) -> str:
    return "".join(filter(str.isprintable, text[:1024].decode(errors="replace")))
