"""The life of one sandbox, from its start or its recovery until nothing is left of it.

Every step can be repeated, and the agent keeps the outcome until the controller has committed it.
So a daemon that finds a record simply lives the same life again from there.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from dsec.backends.interface import Backend, Sandbox, SandboxSpec
from dsec.dsecslurmd import batch
from dsec.dsecslurmd.filenames import output_files
from dsec.dsecslurmd.job import Job
from dsec.dsecslurmd.record import Record, save_record
from dsec.dsecslurmd.verdict import Verdict, judge_failure
from dsec.errors import DSecError
from dsec.ids import AttemptId
from dsec.link import INLINE_OUTPUT_BYTES, Ended, Outcome, Report, Start, Started
from dsec.qos.limits import Allowance
from dsec.states import OWN_FAILURES, State
from dsec.store.folder import FolderStore

# How long a sandbox may take over a step that should be quick, before it counts as hung.
_PATIENCE_S = 300
_REMOVAL_RETRY_S = 30

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Facilities:
    """What an attempt needs from its node."""

    backend: Backend
    store: FolderStore
    sandboxes_folder: str
    report: Callable[[Report], None]
    # Called once the attempt no longer uses its CPUs and memory.
    release: Callable[[AttemptId], None]
    # Says what is wrong with the node's disk, if anything.
    disk_problem: Callable[[], str]


class Attempt:
    def __init__(self, node: Facilities, job: Job, start: Start) -> None:
        self.id = start.attempt
        self.job = job
        self.start = start
        self.sandbox: Sandbox | None = None
        self.started_at: float | None = None
        self.outcome: Outcome | None = None
        self.forgotten = asyncio.Event()
        self._node = node
        self._folder = f"{node.sandboxes_folder}/{self.id}"
        self._stop_grace_s: float | None = None
        self._deadline: asyncio.Timeout | None = None

    def stop(self, grace_s: float) -> None:
        self._stop_grace_s = grace_s
        if self.sandbox and self.started_at and self._deadline:
            self.sandbox.agent.stop(batch.SCRIPT_KEY, grace_s)
            self._expect_within(grace_s)

    def signal(self, number: int) -> None:
        if self.sandbox and self.started_at:
            self.sandbox.agent.signal(batch.SCRIPT_KEY, number, to_all=True)

    def forget(self) -> None:
        self.forgotten.set()
        if self.outcome is None:
            self.stop(0)

    def report(self) -> None:
        """Tell the controller how far this has got."""
        if self.forgotten.is_set():
            return
        if self.outcome:
            self._node.report(Ended(attempt=self.id, outcome=self.outcome))
        elif self.started_at:
            self._node.report(Started(attempt=self.id, at=self.started_at))

    async def live(self, record: Record | None) -> None:
        try:
            async with asyncio.timeout(_PATIENCE_S) as self._deadline:
                outcome = await (self._recover(record) if record else self._launch())
        except (OSError, DSecError) as error:
            outcome = self._without_script(judge_failure(error, bool(record or self.started_at)))
            log.warning("%s: %s", self.id, outcome.reason)
        except Exception as error:
            # A fault in one attempt must end that attempt, not the daemon and its other ones.
            log.exception("%s: unexpected error", self.id)
            outcome = self._without_script(Verdict(State.NODE_FAIL, f"internal error: {error!r}"))
        self._deadline = None
        if outcome.state in OWN_FAILURES and (problem := self._node.disk_problem()):
            outcome = msgspec.structs.replace(outcome, state=State.NODE_FAIL, reason=problem)
        self.outcome = outcome
        self._node.release(self.id)
        self.report()
        await self.forgotten.wait()
        if self.sandbox:
            await self.sandbox.stop()
        await remove_sandbox(self._node.backend, str(self.id))

    async def _launch(self) -> Outcome:
        job, start = self.job, self.start
        self.sandbox = sandbox = await self._node.backend.start(
            SandboxSpec(
                name=str(self.id),
                surroundings=job.surroundings,
                allowance=Allowance(
                    cpu_millis=job.cpu_millis,
                    memory_bytes=start.memory_bytes,
                    processes=job.limits.processes,
                ),
                output_files=output_files(job, self.id.task_index),
            )
        )
        await batch.stage(sandbox, job, start.row)
        if self._stop_grace_s is not None:
            return self._without_script(Verdict(State.CANCELLED))
        if start.row:
            self.start = msgspec.structs.replace(start, row=b"")
        argv = batch.script_argv(job)
        record = Record(job=job.without_script, start=self.start, argv=argv, handle=sandbox.handle)
        save_record(self._folder, record)
        return await self._run_script(sandbox, argv)

    async def _recover(self, record: Record) -> Outcome:
        self.sandbox = await self._node.backend.recover(str(self.id), record.handle)
        await self.sandbox.agent.hello()
        return await self._run_script(self.sandbox, record.argv)

    async def _run_script(self, sandbox: Sandbox, argv: list[str]) -> Outcome:
        command = batch.script_command(sandbox, self.job, self.start, argv)
        self.started_at = await sandbox.agent.spawn(batch.SCRIPT_KEY, command)
        self.report()
        self._expect_within(self.start.time_limit_s or None)
        if self._stop_grace_s is not None:
            self.stop(self._stop_grace_s)
        ended = await sandbox.agent.wait(batch.SCRIPT_KEY, INLINE_OUTPUT_BYTES)
        self._node.release(self.id)
        if self.forgotten.is_set():
            return self._without_script(Verdict(State.CANCELLED))
        self._expect_within(0)
        return await batch.outcome_of(
            sandbox, self.job, self.start, ended, self._folder, self._node.store
        )

    def _expect_within(self, seconds: float | None) -> None:
        if self._deadline and not self._deadline.expired():
            now = asyncio.get_running_loop().time()
            self._deadline.reschedule(None if seconds is None else now + seconds + _PATIENCE_S)

    def _without_script(self, verdict: Verdict) -> Outcome:
        state, reason = verdict
        return Outcome(state=state, reason=reason, started_at=self.started_at, ended_at=time.time())


async def remove_sandbox(backend: Backend, name: str) -> None:
    """Keep trying: a process that is stuck in the kernel holds its cgroup until it comes out."""
    while True:
        try:
            return await backend.remove(name)
        except (OSError, DSecError) as error:
            log.warning("%s: can't be removed yet: %s", name, error)
            await asyncio.sleep(_REMOVAL_RETRY_S)
