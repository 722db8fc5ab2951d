"""Reads jobs back from the database: at start, for a retry, or since another depends on them."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter

from msgspec import msgpack
from sqlalchemy import ColumnElement, Connection, func, select

from dsec.config import Config
from dsec.dsecctld.db.database import chunks
from dsec.dsecctld.db.tables import IS_FINAL_ATTEMPT, IS_KEPT, attempts, definitions, jobs, tasks
from dsec.dsecctld.jobs import Header, LiveJob, RowLimits
from dsec.indices import IndexSet
from dsec.spec import Dependencies
from dsec.states import State

_BEGUN_AT = func.coalesce(attempts.c.started_at, tasks.c.ended_at, 0)


def load_jobs(
    connection: Connection, which: ColumnElement[bool], config: Config
) -> dict[int, LiveJob]:
    """Jobs with the tally of their ended tasks, and as yet no unfinished one."""
    loaded = {}
    query = select(jobs, definitions.c.row_limits).join(definitions).where(which)
    for row in connection.execute(query.order_by(jobs.c.id)):
        limits = msgpack.decode(row.row_limits, type=RowLimits) if row.row_limits else None
        loaded[row.id] = LiveJob.without_tasks(Header.from_row(row), limits, config)
    theirs = tasks.c.job_id.in_(select(jobs.c.id).where(which))
    group = tasks.c.job_id, tasks.c.state, tasks.c.exit_code
    for job_id, state, exit_code, task_count, sequence, begun_at in connection.execute(
        select(*group, func.count(), func.max(tasks.c.sequence), func.max(_BEGUN_AT))
        .outerjoin_from(tasks, attempts, IS_FINAL_ATTEMPT)
        .where(theirs)
        .group_by(*group)
    ):
        job = loaded[job_id]
        job.sequence = job.committed_sequence = max(job.sequence, sequence)
        job.tasks.begun_at = max(job.tasks.begun_at, begun_at)
        if state != State.PENDING:
            job.ended[State(state), exit_code] = task_count
    failed = tasks.c.state.not_in([State.PENDING, State.COMPLETED])
    for job_id, indices in indices_where(connection, theirs & failed).items():
        loaded[job_id].tasks.failed = indices
    return loaded


def load_jobs_by_id(
    connection: Connection, ids: Iterable[int], config: Config
) -> dict[int, LiveJob]:
    """Without those that have expired."""
    loaded: dict[int, LiveJob] = {}
    for chunk in chunks(ids):
        loaded |= load_jobs(connection, jobs.c.id.in_(chunk) & IS_KEPT, config)
    return loaded


def indices_where(connection: Connection, which: ColumnElement[bool]) -> dict[int, IndexSet]:
    """Of rows in `tasks`, by job."""
    query = select(tasks.c.job_id, tasks.c.task_index).where(which).order_by(tasks.c.job_id)
    return {
        job_id: IndexSet(map(itemgetter(1), rows))
        for job_id, rows in groupby(connection.execute(query), itemgetter(0))
    }


def target_ids(dependencies: Iterable[Dependencies]) -> set[int]:
    return {each.job_id for some in dependencies for each in some.on if each.kind != "singleton"}
