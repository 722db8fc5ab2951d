"""An attempt that runs a script, and ends with it. The agent keeps its outcome."""

import posixpath
from collections.abc import Iterator
from itertools import chain, filterfalse
from pathlib import Path

import msgspec
from msgspec.structs import replace

from dsec.api import Stream
from dsec.backends.agent.messages import Bounds, Chunk, Exit, Kind, ScriptSettings, Spawn
from dsec.backends.interface import CALL_FOLDER, PLATFORM_FOLDER, Sandbox
from dsec.calls import SCRIPT_KEY
from dsec.dsecslurmd import harvest
from dsec.dsecslurmd.attempt import Attempt
from dsec.dsecslurmd.desk.setting import Defaults
from dsec.dsecslurmd.faults import WAITED_FOR_STORE
from dsec.dsecslurmd.job import Job
from dsec.dsecslurmd.logins import Login, find_login
from dsec.dsecslurmd.record import Record, save_record
from dsec.dsecslurmd.variables import (
    INPUT_PATH,
    RESULT_PATH,
    TOOLS_FOLDER,
    completed,
    task_variables,
)
from dsec.dsecslurmd.verdict import Verdict, judge_exit
from dsec.errors import DSecError, InvalidRequest, LimitExceeded
from dsec.link import INLINE_OUTPUT_BYTES, KeptOutput, Outcome
from dsec.qos.limits import Usage
from dsec.stacks import Packing
from dsec.states import OWN_FAILURES, State
from dsec.units import MIB

SCRIPT_PATH = f"{PLATFORM_FOLDER}/script"
# Between the SIGTERM at a time limit and the SIGKILL, so that limits hold to the second.
_TIMEOUT_GRACE_MS = 500
# Waking the daemon costs more than a short script does, so its start waits this long for its end.
_QUIET_MS = 30
# Up to this size, a file is made with the sandbox and needs no request of its own.
_SMALL_FILE_BYTES = MIB
# A warning that is due at once waits this long, for the script to set its trap.
_EARLIEST_WARNING_MS = 500
# How long the client of a task in the foreground may be away.
_FOREGROUND_PATIENCE_S = 600
# While that client is there, the script waits for it to read, as for a pager.
_FOR_EVER_S = 10**9

_SRUN = Path(__file__).with_name("srun.sh").read_bytes()
_NO_OUTPUT = KeptOutput()


class BatchAttempt(Attempt):
    _stop_grace_s: float | None = None
    _has_exited = False

    def _stop(self, grace_s: float, verdict: Verdict | None) -> None:
        """The script's end decides the verdict."""
        self._stop_grace_s = grace_s
        if self.sandbox and self.started_at and self._deadline:
            self.sandbox.agent.stop(SCRIPT_KEY, grace_s)
            self._expect_within(grace_s)
            if self._rest:
                self._rest.let_end()

    def _set_timers(self) -> None:
        """The agent keeps the time limit. This is for an agent that hangs."""
        if self._stop_grace_s is None and not self._has_exited:
            self._expect_within(None if self.pause_cause else self.start.time_limit_s or None)

    def _defaults(self, sandbox: Sandbox) -> Defaults:
        variables = self.job.variables | task_variables(self.job.definition, self.start)
        login = self._login or Login(sandbox.user)
        if self._login or self.start.allow_snapshot:
            given = {name: variables[name] for name in self.job.spec.env}
            variables = completed(variables, login.variables, self.start, given)
        return Defaults(login, self.job.workdir, self._with_gpus(variables))

    def _first_files(self) -> tuple[tuple[str, bytes, int], ...]:
        return tuple(filter(_is_small, _own_files(self.job, self.start.row)))

    async def _launch(self, sandbox: Sandbox) -> Outcome:
        await self._prepare(sandbox)
        await self.guard.impose(sandbox)
        if not await self._turn() or self._stop_grace_s is not None:
            return self._outcome(Verdict(State.CANCELLED))
        if self.start.row:
            self.start = replace(self.start, row=b"")
        spec = self.job.spec
        argv = (*(() if spec.script.startswith(b"#!") else ("/bin/sh",)), SCRIPT_PATH, *spec.args)
        save_record(self._folder, record := replace(self._new_record(sandbox), argv=argv))
        return await self._resume(sandbox, record)

    async def _prepare(self, sandbox: Sandbox) -> None:
        stack = self.start.stack
        if stack and stack.user not in ("", "root"):
            self._login = await find_login(sandbox, stack.user)
            # The script writes its result there.
            owner = self._login.user.owner
            await sandbox.agent.set_attributes(PLATFORM_FOLDER, True, None, None, owner, b"")
        await self._stage(sandbox)

    async def _stage(self, sandbox: Sandbox) -> None:
        job, owner = self.job, (self._login or sandbox).user.owner
        purpose = f"make the folder {job.workdir}"
        try:
            if job.spec.sealed and job.workdir != (CALL_FOLDER if job.for_calls else "/"):
                await sandbox.agent.make_entry(job.workdir, "folder", "", owner)
            large = filterfalse(_is_small, _own_files(job, self.start.row))
            for path, data, mode in chain(large, _other_files(job, self.start.row)):
                purpose = f"write {path}"
                await sandbox.agent.write_file(path, data, mode, owner)
        except OSError as error:
            raise OSError(error.errno, error.strerror, purpose) from None

    async def _resume(self, sandbox: Sandbox, record: Record) -> Outcome:
        spawn = self._spawn(sandbox, record.argv)
        ended = await sandbox.agent.run(
            SCRIPT_KEY, spawn, INLINE_OUTPUT_BYTES, self._on_start, RESULT_PATH
        )
        self._has_exited = True
        self._node.release(self.id)
        if self.forgotten.is_set():
            return self._outcome(Verdict(State.CANCELLED))
        self._expect_within(0)
        return await self.guard.conclude(await self._harvest(sandbox, ended))

    def _on_start(self, at: float) -> None:
        self._started(at)
        self._set_timers()
        if self.job.spec.foreground:
            self.idleness.restart()
            self.idleness.arm(_FOREGROUND_PATIENCE_S, lambda: self.stop(0))
        if self._stop_grace_s is not None:
            self.stop(self._stop_grace_s)

    def _spawn(self, sandbox: Sandbox, argv: tuple[str, ...]) -> Spawn:
        spec, limits, limit_s = self.job.spec, self.job.limits, self.start.time_limit_s
        warning, foreground = spec.warning if limit_s else None, spec.foreground
        warn_after_ms = (
            max(1000 * (limit_s - warning.before_s), _EARLIEST_WARNING_MS) if warning else 0
        )
        return Spawn(
            kind=Kind.SCRIPT,
            programs=argv[:1],
            arguments=argv[1:],
            env=self._defaults(sandbox).variables,
            confinement=sandbox.confinement((self._login or sandbox).user, self.job.workdir),
            bounds=Bounds(
                timeout_s=limit_s,
                head_bytes=limits.output_bytes // 2,
                tail_bytes=limits.output_bytes // 2,
                patience_s=_FOR_EVER_S if foreground else 0,
            ),
            keeps_stdin_open=foreground is not None,
            terminal=foreground.terminal if foreground else None,
            script=ScriptSettings(
                quiet_ms=0 if foreground or self.start.allow_snapshot else _QUIET_MS,
                grace_ms=_TIMEOUT_GRACE_MS,
                warn_after_ms=warn_after_ms,
                warning_signal=warning.number if warning else 0,
                warning_audience=self._audience(
                    "script" if warning and warning.script_only else "others"
                ),
                sink_slots=sandbox.sink_slots,
                sink_bytes=limits.output_bytes if spec.sealed else limits.output_file_bytes,
            ),
        )

    def _usage(self, sandbox: Sandbox) -> Usage:
        return sandbox.usage()

    async def _harvest(self, sandbox: Sandbox, ended: Exit) -> Outcome:
        """It can be done again, by the next daemon, with the same answer."""
        await sandbox.count(ended.readings)
        job, agent, usage = self.job, sandbox.agent, self._usage(sandbox)
        cpu_seconds = ended.cpu_seconds if usage.cpu_seconds is None else usage.cpu_seconds
        verdict = judge_exit(ended, cpu_seconds, sandbox.oom_kills(), self.allowance)
        timed_out = verdict.state is State.TIMEOUT
        if timed_out and await self.faults.took_the_time(ended, self.paused_s):
            verdict = WAITED_FOR_STORE
        result, collected, complaint = None, 0, ""
        try:
            if not ended.file_is_missing:
                result = await harvest.read_result(agent, job.limits.result_bytes)
        except InvalidRequest as error:
            complaint = str(error)
        if job.spec.collect:
            self._expect_within(self._node.keeper.timeout_s)
            keeping = harvest.keep_collected(agent, job, self._folder, self._node.keeper, self.id)
            collected, excess = await keeping
            complaint = complaint or excess
        if complaint and verdict.state is State.COMPLETED:
            verdict = Verdict(State.FAILED, complaint)
        snapshot = None
        if self.start.snapshot and verdict.state is State.COMPLETED:
            self._expect_within(None)
            try:
                snapshot = await self.snapshot(Packing())
            except DSecError as error:
                state = State.FAILED if isinstance(error, LimitExceeded) else State.NODE_FAIL
                verdict = Verdict(state, f"can't take its snapshot: {error}")
            self._expect_within(0)
        if verdict.state in OWN_FAILURES and (problem := self._node.disk_problem(ended.started_at)):
            verdict = Verdict(State.NODE_FAIL, problem)
        return Outcome(
            state=verdict.state,
            reason=verdict.reason,
            exit_code=None if ended.setup_error else ended.code,
            result=result,
            started_at=ended.started_at,
            ended_at=ended.started_at + ended.duration_s + self.paused_s,
            cpu_seconds=cpu_seconds,
            max_memory_bytes=usage.max_memory_bytes or ended.max_rss_bytes,
            stdout=await self._keep(sandbox, "stdout", ended.stdout),
            stderr=await self._keep(sandbox, "stderr", ended.stderr),
            collected_files=collected,
            snapshot=snapshot,
        )

    async def _keep(self, sandbox: Sandbox, stream: Stream, first: Chunk) -> KeptOutput:
        if first.end and not first.data:
            return _NO_OUTPUT
        limit_bytes = self.job.limits.output_bytes
        output = await sandbox.agent.whole_output(SCRIPT_KEY, stream, first, limit_bytes)
        self._expect_within(self._node.keeper.timeout_s)
        return await harvest.keep_output(output, stream, self._node.keeper, self.id)


def _is_small(file: tuple[str, bytes, int]) -> bool:
    return len(file[1]) <= _SMALL_FILE_BYTES


def _own_files(job: Job, row: bytes | None) -> Iterator[tuple[str, bytes, int]]:
    yield SCRIPT_PATH, job.spec.script, 0o755
    if row is not None:
        yield INPUT_PATH, row, 0o644


def _other_files(job: Job, row: bytes | None) -> Iterator[tuple[str, bytes, int]]:
    if not job.spec.sealed:
        yield f"{TOOLS_FOLDER}/srun", _SRUN, 0o755
    if row is None:
        return
    fields = msgspec.json.decode(row, type=dict[str, msgspec.Raw]) if job.spec.inputs else {}
    for wanted in job.spec.inputs:
        data = bytes(fields[wanted.column])
        if data.startswith(b'"'):
            try:
                data = msgspec.json.decode(data, type=str).encode()
            except (msgspec.DecodeError, UnicodeError) as error:
                raise InvalidRequest(f"the field {wanted.column!r} is not text: {error}") from None
        yield posixpath.join(job.workdir, wanted.path), data, 0o644
