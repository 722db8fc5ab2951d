"""An attempt that waits for calls, and ends when it is stopped, idle or paused for too long."""

import asyncio
import logging
import time

from msgspec.structs import replace

from dsec.backends.interface import Sandbox
from dsec.dsecslurmd.attempt import Attempt, Facilities
from dsec.dsecslurmd.desk.setting import Defaults
from dsec.dsecslurmd.job import Job
from dsec.dsecslurmd.logins import Login, find_login
from dsec.dsecslurmd.record import Record, save_record
from dsec.dsecslurmd.variables import completed, interactive_variables
from dsec.dsecslurmd.verdict import Verdict, judge_failure
from dsec.link import Outcome, Start
from dsec.spec import InteractiveSpec
from dsec.states import State
from dsec.units import format_duration

log = logging.getLogger(__name__)


class InteractiveAttempt(Attempt):
    _idle_state = State.TIMEOUT

    def __init__(self, node: Facilities, job: Job, start: Start, spec: InteractiveSpec) -> None:
        super().__init__(node, job, start)
        self._spec = spec
        self._workdir = spec.workdir or job.workdir
        self._verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        self._timer: asyncio.TimerHandle | None = None

    def _stop(self, grace_s: float, verdict: Verdict | None) -> None:
        """At once: there is no script to give a grace to."""
        if not self._verdict.done():
            self._verdict.set_result(verdict or Verdict(State.CANCELLED))

    def _set_timers(self) -> None:
        spec, cause = self._spec, self.pause_cause
        for_s = self._rest.present_pause_s if self._rest else 0
        self.idleness.restart((spec.idle_pause_s or 0) + for_s if cause == "idle" else 0)
        if self._timer:
            self._timer.cancel()
        if self._verdict.done() or self.outcome or not self.started_at:
            return
        if (idle_s := spec.idle_stop_s) and cause in (None, "idle"):
            self.idleness.arm(idle_s, lambda: self._expire(self._idle_state, "idle for", idle_s))
        later = asyncio.get_running_loop().call_later
        if cause is None:
            if spec.idle_pause_s:
                self.idleness.arm(spec.idle_pause_s, lambda: self.rest().pause("idle"))
            if limit_s := self.start.time_limit_s:
                left_s = self.started_at + limit_s + self.paused_s - time.time()
                self._timer = later(left_s, self._expire, State.TIMEOUT, "stopped after", limit_s)
        elif (most_s := spec.paused_stop_s) and not self.rest().is_waking:
            state = State.PREEMPTED if cause == "preempted" else State.TIMEOUT
            self._timer = later(most_s - for_s, self._expire, state, "paused for", most_s)

    def _expire(self, state: State, words: str, seconds: float) -> None:
        self.stop(0, Verdict(state, f"{words} {format_duration(seconds)}"))

    def _defaults(self, sandbox: Sandbox) -> Defaults:
        login = self._login or Login(sandbox.user)
        variables = interactive_variables(self.job.definition, self.start) | self.job.mirrors
        if self._spec.user:
            # The image's HOME is for the image's user.
            variables |= login.variables
        variables = completed(variables, login.variables, self.start, self._spec.env)
        return Defaults(login, self._workdir, self._with_gpus(variables))

    async def _launch(self, sandbox: Sandbox) -> Outcome:
        stack = self.start.stack
        self._login = await find_login(sandbox, self._spec.user or (stack and stack.user) or "root")
        if self._workdir != "/":
            try:
                await sandbox.agent.make_entry(self._workdir, "folder", "", self._login.user.owner)
            except OSError as error:
                purpose = f"make the folder {self._workdir}"
                raise OSError(error.errno, error.strerror, purpose) from None
        await self.guard.impose(sandbox)
        if self._verdict.done():
            return self._outcome(self._verdict.result())
        record = replace(self._new_record(sandbox), started_at=time.time())
        save_record(self._folder, record)
        return await self._resume(sandbox, record)

    async def _resume(self, sandbox: Sandbox, record: Record) -> Outcome:
        self._started(record.started_at or time.time())
        self._expect_within(None)
        channel = sandbox.agent.channel
        channel.on_closed = lambda loss: self.stop(0, judge_failure(loss, started=True))
        if channel.closed.is_set():
            channel.on_closed(channel.loss())
        self._set_timers()
        await asyncio.shield(self._verdict)
        self._set_timers()

        usage = sandbox.usage()
        self.outcome = replace(
            await self.guard.conclude(self._outcome(self._verdict.result())),
            cpu_seconds=usage.cpu_seconds,
            max_memory_bytes=usage.max_memory_bytes,
        )
        try:
            save_record(self._folder, replace(record, outcome=self.outcome))
        except OSError as error:
            # The next daemon would report the sandbox as lost, which blames nobody.
            log.warning("%s: can't save its end: %s", self.id, error.strerror)
        await self._end_sandbox()
        return self.outcome
