"""`dsub --wait`: a progress bar, a closing summary, and sbatch's exit status."""

import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import click

from dsec import api
from dsec.commands.asking import find_tasks
from dsec.commands.entry import SIGNALLED, complain
from dsec.commands.progress import bar_size
from dsec.errors import Unavailable
from dsec.states import State
from dsec.units import format_duration
from libdsec.transport.blocking import Connection

# The controller answers at once when the job ends, so this only paces the bar.
_REDRAW_S = 0.25
_RECONNECT_S = 0.5
# The bar itself shows these.
_EXPECTED = (State.PENDING, State.COMPLETED)
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"


def wait_for_job(connection: Connection, job_id: int, task_count: int) -> int:
    started = time.monotonic()
    if sys.stderr.isatty():
        progress = _follow_with_bar(connection, job_id, task_count)
    else:
        progress = _follow(connection, job_id)
    elapsed = format_duration(time.monotonic() - started)
    click.echo(f"Job {job_id} ended after {elapsed}: {_tally(progress.states)}", err=True)
    if progress.states.get(State.COMPLETED) == progress.task_count:
        return 0
    click.echo(f"For each task's end, run: dacct -j {job_id}", err=True)
    return _failure_status(connection, job_id, progress)


def _follow(connection: Connection, job_id: int) -> api.Progress:
    query = api.ProgressQuery(job_id=job_id, wait_s=api.MAX_WAIT_S)
    while not (progress := _ask(connection, query, nullcontext)).done:
        pass
    return progress


def _follow_with_bar(connection: Connection, job_id: int, task_count: int) -> api.Progress:
    from tqdm import tqdm  # It loads slowly.

    query = api.ProgressQuery(job_id=job_id, wait_s=_REDRAW_S)
    without_bar = partial(tqdm.external_write_mode, file=sys.stderr)
    with tqdm(
        desc=f"Job {job_id}",
        total=task_count,
        bar_format=_BAR,
        leave=False,
        miniters=0,
    ) as bar:
        while not (progress := _ask(connection, query, without_bar)).done:
            bar.ncols, bar.nrows = bar_size()
            others = {s: n for s, n in progress.states.items() if s not in _EXPECTED}
            bar.set_postfix_str(_tally(others), refresh=False)
            bar.update(sum(n for state, n in progress.states.items() if state.is_final) - bar.n)
    return progress


def _ask(
    connection: Connection,
    query: api.ProgressQuery,
    without_bar: Callable[[], AbstractContextManager[None]],
) -> api.Progress:
    """The job outlasts any absence of the controller, so the wait does too."""
    told = False
    while True:
        try:
            return connection.call(api.PROGRESS, query)
        except Unavailable as error:
            if not told:
                with without_bar():
                    complain("dsub", f"still waiting for job {query.job_id}, although {error}")
                told = True
            time.sleep(_RECONNECT_S)


def _tally(states: Mapping[State, int]) -> str:
    return ", ".join(f"{states[state]:,} {state}" for state in State if states.get(state))


def _failure_status(connection: Connection, job_id: int, progress: api.Progress) -> int:
    """The highest exit code, where a task that a signal ended, or that has none, counts as 1."""
    if progress.exit_code <= SIGNALLED:
        return max(progress.exit_code, 1)
    # Only its reason tells a task that SIGKILL ended from one that ran `exit 137`.
    failed = find_tasks(connection, api.TaskQuery(ids=(str(job_id),), states=(State.FAILED,)))
    exited = (task for task in failed if "killed by" not in task.reason)
    return max((task.exit_code or 1 for task in exited), default=1)
