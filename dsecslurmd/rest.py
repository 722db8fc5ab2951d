"""Pausing and waking one attempt. Changes are made one at a time, in the order asked for.

The agent keeps the state, so a later daemon only has to ask. It is told before the freeze and
after the thaw: wherever a daemon dies, no clock runs while the sandbox can't.
"""

import asyncio
import errno
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import get_args

from dsec import link
from dsec.backends.agent.channel import AgentLost
from dsec.backends.agent.messages import Resting
from dsec.backends.interface import Sandbox
from dsec.errors import Conflict, DSecError
from dsec.ids import AttemptId

ENDING = "it is ending"
# The agent's note is the place in this list, which may only grow: each cause, and if it is waking.
_NOTES: list[tuple[link.PauseCause | None, bool]] = [
    (None, False),
    *((cause, waking) for cause in get_args(link.PauseCause) for waking in (False, True)),
]
# How long the end of a sandbox waits for a change that is under way.
_CLOSING_PATIENCE_S = 2

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Room:
    """What a pause needs from its node."""

    tasks: asyncio.TaskGroup
    report: Callable[[link.Report], None]
    # The second argument says whether it is preempted.
    give_up_cpus: Callable[[AttemptId, bool], None]
    # If the answer is no, `Rest.cpus_are_free` follows when they are.
    claim_cpus: Callable[[AttemptId], bool]
    reclaim_turns: asyncio.Semaphore


class Rest:
    def __init__(
        self, room: Room, attempt: AttemptId, sandbox: Sandbox, on_change: Callable[[], None]
    ) -> None:
        self._room = room
        self._id = attempt
        self._sandbox = sandbox
        self._on_change = on_change
        # None while it runs.
        self.cause: link.PauseCause | None = None
        self.is_waking = False
        self._has_offered_memory = False
        self._before_s = self._since = 0.0
        self._is_ending = False
        self._change: asyncio.Task[None] | None = None
        self._reclaiming: asyncio.Task[None] | None = None
        self._callers = asyncio.Lock()
        self._news: asyncio.Future[None] | None = None

    @property
    def present_pause_s(self) -> float:
        return time.monotonic() - self._since if self.cause else 0

    @property
    def paused_s(self) -> float:
        return self._before_s + self.present_pause_s

    def report(self, error: str = "") -> None:
        state = link.Rest(
            attempt=self._id,
            state="waking" if self.is_waking else "paused" if self.cause else "running",
            cause=self.cause,
            paused_s=self._before_s,
            since=time.time() - self.present_pause_s if self.cause else 0,
            error=error,
        )
        self._room.report(state)

    def pause(self, cause: link.PauseCause) -> None:
        self._in_turn(partial(self._pause, cause))

    def resume(self) -> None:
        self._in_turn(self._wake)

    def rouse(self) -> None:
        """Wake it, unless that is for the scheduler to do."""
        self._in_turn(lambda: self._wake_if(self.cause not in (None, "preempted")))

    def cpus_are_free(self) -> None:
        self._in_turn(lambda: self._wake_if(self.is_waking))

    def let_end(self) -> None:
        """Let it run to its end, with no CPUs of its own. The controller hears only of that end."""
        self._is_ending = True
        self._in_turn(self._run)

    async def close(self) -> None:
        """Call it before the sandbox is stopped, so that no freeze comes after that."""
        self._is_ending = True
        while self._change:
            done, _ = await asyncio.wait([self._change], timeout=_CLOSING_PATIENCE_S)
            if not done:
                # The agent may hang. This fails what was asked of it, and it is then killed.
                self._sandbox.agent.channel.close()
        self._leave_off_reclaiming()
        self._spread_news()

    async def awake(self, is_needed: Callable[[], bool]) -> None:
        """Wake it for a call, or wait until another does. Callers leave in the order they came.

        `is_needed` is asked after each change, since it depends on the cause.
        """
        async with self._callers:
            while self._change or (self.cause and not self._is_ending and is_needed()):
                if not (self._change or self.is_waking or self.cause == "preempted"):
                    self.rouse()
                self._news = asyncio.get_running_loop().create_future()
                await self._news
        if self._has_offered_memory and not self.cause:
            self._leave_off_reclaiming()
            self._keep_memory()

    async def recover(self, found: Resting) -> None:
        self._believe(found)
        if self.cause:
            try:
                await self._sandbox.freeze()
            except (OSError, Conflict) as error:
                log.warning("%s: can't be frozen again: %s", self._id, error)
            self._room.give_up_cpus(self._id, self.cause == "preempted")
            self.reclaim()
            if self.is_waking:
                self.resume()

    def offer_memory(self) -> None:
        self._has_offered_memory = True
        self._sandbox.offer_memory()

    def reclaim(self) -> asyncio.Task[None]:
        """In the background, until it is done or the sandbox is wanted."""
        self._leave_off_reclaiming()
        self.offer_memory()
        self._reclaiming = self._room.tasks.create_task(self._reclaim())
        return self._reclaiming

    async def _reclaim(self) -> None:
        try:
            async with self._room.reclaim_turns:
                await self._sandbox.reclaim()
        except (OSError, DSecError) as error:
            log.warning("%s: can't reclaim its memory: %s", self._id, error)

    def _leave_off_reclaiming(self) -> None:
        if self._reclaiming:
            self._reclaiming.cancel()
            self._reclaiming = None

    def _keep_memory(self) -> None:
        self._sandbox.keep_memory()
        self._has_offered_memory = False

    def _in_turn(self, change: Callable[[], Awaitable[None]]) -> None:
        self._change = self._room.tasks.create_task(self._make(change, self._change))

    async def _make(
        self, change: Callable[[], Awaitable[None]], earlier: asyncio.Task[None] | None
    ) -> None:
        if earlier:
            await asyncio.wait([earlier])
        try:
            await change()
        except Exception as error:
            if not isinstance(error, AgentLost):
                log.exception("%s: can't pause or wake", self._id)
            # It may be half frozen, so it ends as the platform's failure.
            self._sandbox.agent.channel.close()
            self._is_ending = True
            self.report(ENDING)
        if self._change is asyncio.current_task():
            self._change = None
        self._spread_news()

    def _spread_news(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)

    async def _pause(self, cause: link.PauseCause) -> None:
        was_running, is_held = not self.cause, self.cause == "preempted" and not self.is_waking
        if self._is_ending or is_held or (self.cause and cause == "idle"):
            self.report(ENDING if self._is_ending else "")
            return
        try:
            found = await self._sandbox.agent.rest(_NOTES.index((cause, False)))
            if was_running:
                await self._sandbox.freeze()
        except (OSError, Conflict) as error:
            await self._start_clocks()
            self.report(_explained(error))
            return
        self._believe(found)
        self._on_change()
        self.report()
        self._room.give_up_cpus(self._id, cause == "preempted")
        if was_running:
            self.reclaim()

    async def _wake_if(self, wanted: bool) -> None:
        if wanted:
            await self._wake()

    async def _wake(self) -> None:
        if self.cause and not self._is_ending:
            if self._room.claim_cpus(self._id):
                await self._run()
            else:
                self._believe(await self._sandbox.agent.rest(_NOTES.index((self.cause, True))))
                self._on_change()
        self.report()

    async def _run(self) -> None:
        if self.cause:
            if reclaiming := self._reclaiming:
                self._leave_off_reclaiming()
                await asyncio.wait([reclaiming])
            self._keep_memory()
            await self._start_clocks()

    async def _start_clocks(self) -> None:
        await self._sandbox.thaw()
        self._believe(await self._sandbox.agent.rest(0))
        self._on_change()

    def _believe(self, found: Resting) -> None:
        if found.note >= len(_NOTES):
            raise AgentLost("the sandbox's agent is paused for no known cause")
        self.cause, self.is_waking = _NOTES[found.note]
        self._before_s, self._since = found.before_s, time.monotonic() - found.for_s


def _explained(error: OSError | Conflict) -> str:
    if isinstance(error, Conflict):
        return str(error)
    known = {errno.ESHUTDOWN: ENDING, errno.ETIME: "its processes did not come to rest; try again"}
    return known.get(error.errno or 0, f"it can't be frozen: {error.strerror}")
