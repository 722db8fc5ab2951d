"""A batch task's script: what is put in its sandbox, how it is started, and what comes out."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

import msgspec

from dsec.backends.agent.protocol import Command, Exit
from dsec.backends.interface import PLATFORM_FOLDER, Sandbox
from dsec.dsecslurmd import harvest
from dsec.dsecslurmd.job import Job
from dsec.dsecslurmd.variables import INPUT_PATH, TOOLS_FOLDER, task_variables
from dsec.dsecslurmd.verdict import Verdict, judge_exit
from dsec.errors import InvalidRequest
from dsec.link import Outcome, Start
from dsec.states import State
from dsec.store.folder import FolderStore

SCRIPT_KEY = "script"
SCRIPT_PATH = f"{PLATFORM_FOLDER}/script"
# Between the SIGTERM at a time limit and the SIGKILL, so that limits hold to the second.
TIMEOUT_GRACE_S = 0.5

_SRUN = Path(__file__).with_name("srun.sh").read_bytes()


async def stage(sandbox: Sandbox, job: Job, row: bytes | None) -> None:
    for path, data, mode in _files(job, row):
        try:
            await sandbox.agent.write_file(path, data, mode, sandbox.owner)
        except OSError as error:
            raise OSError(error.errno, error.strerror, f"write {path}") from None


def _files(job: Job, row: bytes | None) -> Iterator[tuple[str, bytes, int]]:
    yield SCRIPT_PATH, job.spec.script, 0o755
    if not job.spec.sealed:
        yield f"{TOOLS_FOLDER}/srun", _SRUN, 0o755
    if row is None:
        return
    yield INPUT_PATH, row, 0o644
    fields = msgspec.json.decode(row, type=dict[str, msgspec.Raw]) if job.spec.inputs else {}
    for wanted in job.spec.inputs:
        data = bytes(fields[wanted.column])
        if data.startswith(b'"'):
            try:
                data = msgspec.json.decode(data, type=str).encode()
            except (msgspec.DecodeError, UnicodeError) as error:
                raise InvalidRequest(f"the field {wanted.column!r} is not text: {error}") from None
        yield posixpath.join(job.workdir, wanted.path), data, 0o644


def script_argv(job: Job) -> list[str]:
    shell = [] if job.spec.script.startswith(b"#!") else ["/bin/sh"]
    return [*shell, SCRIPT_PATH, *job.spec.args]


def script_command(sandbox: Sandbox, job: Job, start: Start, argv: list[str]) -> Command:
    limits, warning = job.limits, job.spec.warning if start.time_limit_s else None
    return Command(
        argv=argv,
        env=job.variables | task_variables(job.definition, start),
        confinement=sandbox.confinement(job.workdir),
        timeout_ms=1000 * start.time_limit_s,
        grace_ms=int(1000 * TIMEOUT_GRACE_S),
        # Not at once, when the script has yet to set its trap.
        warn_after_ms=max(1000 * (start.time_limit_s - warning.before_s), 500) if warning else 0,
        warning_signal=warning.number if warning else 0,
        warn_all=not (warning and warning.script_only),
        head_bytes=limits.output_bytes // 2,
        tail_bytes=limits.output_bytes // 2,
        sink_slots=sandbox.sink_slots,
        sink_bytes=limits.output_bytes if job.spec.sealed else limits.output_file_bytes,
    )


async def outcome_of(
    sandbox: Sandbox, job: Job, start: Start, ended: Exit, folder: str, store: FolderStore
) -> Outcome:
    """It can be called again, by this daemon or the next, with the same answer."""
    agent, usage = sandbox.agent, sandbox.usage()
    verdict = judge_exit(ended, usage, job.cpu_millis, start.memory_bytes)
    result, collected, complaint = None, 0, ""
    try:
        result = await harvest.read_result(agent, job.limits.result_bytes)
    except InvalidRequest as error:
        complaint = str(error)
    if job.spec.collect:
        collected, excess = await harvest.keep_collected(agent, job, folder, store, start.attempt)
        complaint = complaint or excess
    if complaint and verdict.state is State.COMPLETED:
        verdict = Verdict(State.FAILED, complaint)
    keeping = (job.limits.output_bytes, store, start.attempt)
    return Outcome(
        state=verdict.state,
        reason=verdict.reason,
        exit_code=None if ended.setup_error else ended.code,
        result=result,
        started_at=ended.started_at,
        ended_at=ended.started_at + ended.duration_s,
        cpu_seconds=ended.cpu_seconds if usage.cpu_seconds is None else usage.cpu_seconds,
        max_memory_bytes=usage.max_memory_bytes or ended.max_rss_bytes,
        stdout=await harvest.keep_output(agent, SCRIPT_KEY, "stdout", ended.stdout, *keeping),
        stderr=await harvest.keep_output(agent, SCRIPT_KEY, "stderr", ended.stderr, *keeping),
        collected_files=collected,
    )
