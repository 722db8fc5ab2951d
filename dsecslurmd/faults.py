"""What it means for an attempt if a read fails or waits for the store, or if its guards fail.

A task may ignore the error and exit with 0, so nothing that it gave after one is believed.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Protocol

from msgspec.structs import replace

from dsec.backends.agent.messages import Exit
from dsec.backends.interface import Backend
from dsec.dsecslurmd.verdict import Verdict
from dsec.errors import DSecError, SandboxEnded
from dsec.fsmount.on_demand import OnDemand
from dsec.ids import AttemptId
from dsec.link import Outcome
from dsec.states import State

WAITED_FOR_STORE = Verdict(State.PREEMPTED, "spent most of its time limit waiting for the store")
# Well under a half, since it is sampled. It only tells bystanders from those who waited.
_LEAST_BLOCKED_SHARE = 0.2


class Faults:
    def __init__(
        self,
        on_demand: OnDemand,
        name: str,
        stop: Callable[[float, Verdict], None],
        guard_fault: Callable[[], str],
    ) -> None:
        self._guard_fault = guard_fault
        self._on_demand = on_demand
        # The sandbox's.
        self.name = name
        self._stop = stop
        self._reason = ""

    def end_attempt(self, reason: str) -> None:
        if not self._reason:
            self._reason = reason
            self._stop(0, Verdict(State.NODE_FAIL, reason))

    def check_guards(self) -> None:
        if reason := self._guard_fault():
            self.end_attempt(reason)

    def give_up_reads(self, after_s: float) -> None:
        self._on_demand.give_up_reads(self.name, after_s)

    @asynccontextmanager
    async def checked(self) -> AsyncIterator[None]:
        """What the block returns or raises stands only if nothing has failed by then."""
        try:
            yield
        except (DSecError, OSError):
            await self._check()
            raise
        await self._check()

    async def judge(self, outcome: Outcome) -> Outcome:
        if reason := await self._failure():
            return replace(
                outcome, state=State.NODE_FAIL, reason=reason, result=None, snapshot=None
            )
        return outcome

    async def took_the_time(self, ended: Exit, paused_s: float) -> bool:
        """Sandboxes wait for each other's reads unseen, so the time is that of their layers."""
        if ended.blocked_share < _LEAST_BLOCKED_SHARE:
            return False
        start, end = ended.started_at, ended.started_at + ended.duration_s + paused_s
        return await self._on_demand.waited_s(self.name, start, end) > ended.duration_s / 2

    async def _failure(self) -> str:
        """The server forgets one when the sandbox's agent has gone."""
        return self._reason or self._guard_fault() or await self._on_demand.failure(self.name)

    async def _check(self) -> None:
        if reason := await self._failure():
            self.end_attempt(reason)
            raise SandboxEnded(f"the sandbox has ended: {State.NODE_FAIL} {reason}")


class _Attempt(Protocol):
    faults: Faults


async def watch_faults(backend: Backend, attempts: Mapping[AttemptId, _Attempt]) -> None:
    """Ends the attempts that have met one, without waiting for them to ask."""

    def end(reasons: dict[str, str]) -> None:
        for attempt in attempts.values():
            if reason := reasons.get(attempt.faults.name):
                attempt.faults.end_attempt(reason)

    def check_guards() -> None:
        for attempt in attempts.values():
            attempt.faults.check_guards()

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(backend.gateway.watch(check_guards))
        await backend.stacker.on_demand.watch(end)
