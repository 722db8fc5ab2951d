"""dsub: submit a batch job."""

import re
import signal
import sys
from collections.abc import Callable, Mapping

import click

from dsec import api
from dsec.commands.entry import SIGNALLED, command, complain, program_name, warn
from dsec.commands.submit_flags import submit_flags
from dsec.spec import HOST_IMAGE, JobSpec
from libdsec.submission.build import Prepared, prepare
from libdsec.submission.options import FLAGS, long_flag
from libdsec.submission.scheduling import on_schedule
from libdsec.submission.script import Script, read_script
from libdsec.transport.blocking import Connection


@submit_flags(FLAGS)
@command("dsub")
@click.argument("script", required=False)
@click.argument("args", nargs=-1)
def main(script: str | None, args: tuple[str, ...], **options: object) -> int:
    """Submit SCRIPT, a --wrap command, or a script on standard input.

    The script is copied now. Its #DSUB and #SBATCH lines set flags, and those given here win.

    A host job, the default, runs as you, reads your files and writes in the current folder. With
    --image, --workspace, --toolkit or --manifest the job is sealed: it sees its stack and its
    binds, and no more. The first three and --snapshot take {column} from the manifest.

    \b
    Examples:
      dsub -c 4 --time 30 train.sh
      dsub --manifest tasks.jsonl --image python:3.12 --workspace . grade.sh
    """
    return submit(script, args, options, lambda _, prepared: prepared.submission)


def submit(
    script: str | None,
    args: tuple[str, ...],
    options: Mapping[str, object],
    adapt: Callable[[Connection, Prepared], api.Submission],
) -> int:
    """`adapt` has the last word on what is sent."""
    from_stdin = script == "-" or (script is None and options["wrap"] is None)
    source = _read_standard_input() if from_stdin else script
    prepared = prepare(source, args, options, warn)
    submission, wait, parsable, cron, _ = prepared
    if flag := _misplaced_flag(args, submission.spec.script):
        warn(f"{flag} follows the script's name, so the script gets it; dsub's flags go before")
    with Connection() as connection:
        submission = adapt(connection, prepared)
        if _needs_more(submission):
            submission = _send_stacks(connection, submission)
        if cron:
            return _schedule(connection, on_schedule(submission, cron), parsable)
        submitted = connection.call(api.SUBMIT, submission)
        job_id, task_count = submitted.job_id, submitted.task_count
        if job_id is None:
            kind = _describe(submission.spec, task_count)
            click.echo(f"Nothing was queued. This would be {kind}", err=True)
            return 0
        try:
            click.echo(job_id if parsable else f"Submitted batch job {job_id}")
            if sys.stdout.isatty() and not parsable:
                click.echo(f"It is {_describe(submission.spec, task_count)}", err=True)
            return _wait(connection, job_id, task_count) if wait else 0
        except KeyboardInterrupt:
            complain(program_name(), f"job {job_id} goes on; to cancel it, run: dcancel {job_id}")
            return SIGNALLED + signal.SIGINT


def _needs_more(submission: api.Submission) -> bool:
    """Whether it may name a local folder or a registry."""
    spec = submission.spec
    if spec.image not in (None, HOST_IMAGE) or spec.workspace or spec.toolkits:
        return True
    return any(row.workspace or row.toolkits for row in submission.rows)


def _send_stacks(connection: Connection, submission: api.Submission) -> api.Submission:
    # A plain job starts faster without these.
    from dsec.commands.progress import ByteBar
    from libdsec.stacks.sending import send_stacks

    with ByteBar() as bar:
        return send_stacks(connection, submission, bar.report, warn)


def _schedule(connection: Connection, scheduling: api.Scheduling, parsable: bool) -> int:
    from dsec.commands.schedules import print_added

    print_added(connection.call(api.ADD_SCHEDULE, scheduling), parsable=parsable)
    return 0


def _wait(connection: Connection, job_id: int, task_count: int) -> int:
    from dsec.commands.waiting import wait_for_job  # Most submissions don't wait.

    return wait_for_job(connection, job_id, task_count)


def _misplaced_flag(args: tuple[str, ...], script: bytes) -> str | None:
    """A flag of dsub's among the script's arguments, unless the script seems to know it."""
    # Too many programs have these for them to mean anything.
    own = {long_flag(key) for key in FLAGS} - {"--input", "--output"}
    own |= {f"-{FLAGS[key].letter}" for key in ("array", "job_name", "wait")}
    code = re.sub(rb"(?m)^#.*", b"", script)
    names = (word.partition("=")[0] for word in args)
    return next((name for name in names if name in own and name.encode() not in code), None)


def _read_standard_input() -> Script:
    if sys.stdin is None:
        raise click.UsageError("give a script, or a command with --wrap")
    if sys.stdin.isatty():
        complain(program_name(), "reading the script from the terminal; end it with Ctrl-D")
    return read_script(sys.stdin.buffer, "standard input", program_name())


def _describe(spec: JobSpec, task_count: int) -> str:
    tasks = "1 task" if task_count == 1 else f"{task_count:,} tasks"
    if spec.sealed:
        return f"a sealed job of {tasks}: it sees only its image and what you add to that."
    return f"a host job of {tasks}: it runs as you, and can read your files."
