"""`drun`: runs one task in the foreground, like `srun`."""

import asyncio
import signal
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from functools import partial

import click
from msgspec.structs import replace

from dsec import api, calls
from dsec.commands.entry import SIGNALLED, command, complain, program_name, warn
from dsec.commands.foreground import (
    Interrupt,
    PlatformFailure,
    is_interrupted,
    platform_failures,
    run_in_foreground,
    running,
)
from dsec.commands.progress import ByteBar
from dsec.commands.relay import Remote, relay
from dsec.commands.submit_flags import submit_flags
from dsec.commands.terminal import terminal_size, terminal_variables
from dsec.errors import DSecError, SandboxEnded, Unavailable
from dsec.spec import Foreground, JobSpec
from dsec.states import PLATFORM_FAILURES, State
from libdsec.connections import Connections
from libdsec.sandbox.channel import Channel
from libdsec.stacks.sending import send_stacks
from libdsec.submission.build import prepare_foreground
from libdsec.submission.options import FOREGROUND_FLAGS
from libdsec.transport.asynchronous import AsyncConnection
from libdsec.transport.blocking import Connection
from libdsec.transport.endpoint import find_endpoint
from libdsec.transport.retry import WAIT_RETRY_S

# A wait that is shorter is not worth a word. A longer one is looked at less and less often.
_FIRST_LOOK_S, _LONGEST_LOOK_S = 0.25, 10.0
# How long a cancelled task's output is waited for: twice the default `kill_wait_s`.
_LAST_WORDS_S = 10
# The node knows of an end a moment before the controller has the output.
_HANDOVER_POLL_S = 0.05
# As `timeout` exits, and as a shell reports the signals that these ends stand for.
_STATUSES = {
    State.TIMEOUT: 124,
    State.OUT_OF_MEMORY: SIGNALLED + signal.SIGKILL,
    State.CANCELLED: SIGNALLED + signal.SIGTERM,
}


@submit_flags(FOREGROUND_FLAGS)
@command("drun")
@click.option("--pty", is_flag=True, help="Give the task a terminal.")
@click.argument("argv", nargs=-1, required=True, metavar="CMD [ARGS]...")
def main(argv: tuple[str, ...], pty: bool, **options: object) -> int:
    """Run CMD as one task, with your input, its output and its exit code. Ctrl-C cancels it.

    It is a host job unless --image, --workspace or --toolkit seals it. No shell parses the
    arguments.

    \b
    Examples:
      drun -c 4 --mem 8G make -j4
      drun --image host --time 10s python3 - <solution.py
      drun --image python:3.12 --workspace . pytest
      drun --pty bash
    """
    return run(argv, pty, options, lambda _, spec: spec)


def run(
    argv: tuple[str, ...],
    pty: bool,
    options: Mapping[str, object],
    adapt: Callable[[Connection, JobSpec], JobSpec],
) -> int:
    """`adapt` has the last word on what is sent."""
    if pty and (options["output"] is not None or options["error"] is not None):
        raise click.UsageError("--pty can't be used with --output or --error")
    foreground = Foreground(terminal=terminal_size() if pty else None)
    with platform_failures():
        spec = prepare_foreground(argv, options, foreground, warn)
        if pty:
            spec = replace(spec, env=terminal_variables() | spec.env)
        with Connection() as connection, ByteBar() as bar:
            spec = adapt(connection, spec)
            submission = send_stacks(connection, api.Submission(spec=spec), bar.report, warn)
        return run_in_foreground(partial(_run, submission))


async def _run(submission: api.Submission, interrupt: Interrupt) -> int:
    async with aclosing(Connections(find_endpoint(None, None))) as connections:
        controller = connections.controller
        # The first signal waits for this, since only its answer says what to cancel.
        job_id = (await controller.call(api.SUBMIT, submission)).job_id
        assert job_id is not None
        async with running(_follow(connections, job_id, submission.spec)) as following:
            try:
                if not await is_interrupted(following, interrupt):
                    return _status_of(following.result())
            except (DSecError, OSError):
                await _cancel(controller, job_id)
                raise
            await _cancel(controller, job_id)
            await asyncio.wait([following], timeout=_LAST_WORDS_S)
            return SIGNALLED + interrupt.result()


async def _cancel(controller: AsyncConnection, job_id: int) -> None:
    try:
        await controller.call(api.STEER, api.Steering(action="cancel", ids=(str(job_id),)))
    except (DSecError, asyncio.CancelledError) as error:
        complain(program_name(), f"task {job_id} may go on; to cancel it, run: dcancel {job_id}")
        if not isinstance(error, DSecError):
            raise


async def _follow(connections: Connections, job_id: int, spec: JobSpec) -> api.TaskInfo:
    """The task, once it has ended and all its output has been printed."""
    info = await _await_start(connections, job_id)
    script = _Script(Channel(lambda: connections, info), connections.controller)
    # As with srun, what goes to a file goes only there.
    files: dict[api.Stream, str | None] = {
        "stdout": spec.output,
        "stderr": spec.error or spec.output,
    }
    await relay(
        script,
        calls.SCRIPT_KEY,
        on_terminal=bool(spec.foreground and spec.foreground.terminal),
        muted=[stream for stream, file in files.items() if file],
    )
    query = api.ResultsQuery(job_id=job_id, wait_s=api.MAX_WAIT_S)
    while True:
        page = await connections.controller.call(api.RESULTS, query, retry_s=WAIT_RETRY_S)
        if page.tasks:
            return page.tasks[0]


async def _await_start(connections: Connections, job_id: int) -> api.SandboxInfo:
    told, look_s = "", _FIRST_LOOK_S
    async with running(connections.readiness.wait((job_id, 0))) as ready:
        while not (await asyncio.wait([ready], timeout=look_s))[0]:
            look_s = min(2 * look_s, _LONGEST_LOOK_S)
            with suppress(Unavailable):  # The wait itself outlasts the controller.
                info = await connections.tasks.look_up((job_id, 0))
                if info.state is State.PENDING and info.reason != told:
                    told = info.reason
                    complain(program_name(), f"task {job_id} is queued ({told})")
        info = ready.result()
    if told and info.started:
        complain(program_name(), f"task {job_id} has started")
    return info


class _Script(Remote):
    """Its output comes from the node, and from the controller once the sandbox is gone."""

    def __init__(self, channel: Channel, controller: AsyncConnection) -> None:
        super().__init__(channel)
        self._controller = controller
        self._job_id = channel.task[0]

    async def read(self, call: calls.ReadOutput) -> calls.Chunk:
        with suppress(SandboxEnded):
            return await super().read(call)
        query = api.OutputQuery(
            job_id=self._job_id, index=0, stream=call.stream, offset=call.offset
        )
        while True:
            kept = await self._controller.call(api.OUTPUT, query, retry_s=WAIT_RETRY_S)
            if kept.data or kept.end:
                return calls.Chunk(offset=kept.offset, data=kept.data, end=kept.end)
            await asyncio.sleep(_HANDOVER_POLL_S)


def _status_of(task: api.TaskInfo) -> int:
    if task.state is State.COMPLETED:
        return 0
    end = f"task {task.id} ended as {task.state}" + (f": {task.reason}" if task.reason else "")
    if task.state in PLATFORM_FAILURES:
        raise PlatformFailure(f"{end} (the platform's failure, not the command's)")
    if task.reason != "NonZeroExitCode":
        complain(program_name(), end)
    return _STATUSES.get(task.state) or task.exit_code or 1
