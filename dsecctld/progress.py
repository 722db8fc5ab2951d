"""How far a job has come: its description, its counts, and its results as they arrive."""

import time
from collections import Counter
from datetime import UTC, datetime

from msgspec import msgpack
from msgspec.structs import replace
from sqlalchemy import Connection, bindparam, func, select

from dsec.api import JobInfo, JobRef, Progress, ProgressQuery, ResultsPage, ResultsQuery, TaskInfo
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.database import STREAMED
from dsec.dsecctld.db.tables import definitions, jobs, manifest_rows, tasks
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.jobs import Header, LiveJob, Tally
from dsec.dsecctld.listing import moment
from dsec.dsecctld.projects.view import View
from dsec.dsecctld.selection import find_job
from dsec.dsecctld.task_info import (
    PAGE_BYTES,
    PAGE_TASKS,
    TASK_ROWS,
    full_quota,
    pick_columns,
    stored_info,
    variable_bytes,
)
from dsec.errors import StorageFailed
from dsec.scheduler.priority import Priorities
from dsec.spec import JobSpec
from dsec.states import State

_ENDED = (tasks.c.job_id == bindparam("job")) & (tasks.c.state != State.PENDING.value)
_TALLY = (
    select(tasks.c.state, tasks.c.exit_code, func.count())
    .where(_ENDED)
    .group_by(tasks.c.state, tasks.c.exit_code)
)
_RESULTS = (
    TASK_ROWS.where(_ENDED, tasks.c.sequence > bindparam("after"))
    .order_by(tasks.c.sequence)
    .execution_options(**STREAMED)
)
_RESULTS_WITH_ROWS = _RESULTS.add_columns(manifest_rows.c.data).outerjoin(
    manifest_rows,
    (manifest_rows.c.job_id == tasks.c.job_id) & (manifest_rows.c.task_index == tasks.c.task_index),
)
_ENDED_AT = select(jobs.c.ended_at).where(jobs.c.id == bindparam("job"))


async def show_job(ctl: Controller, caller: Caller, request: JobRef) -> JobInfo:
    job = await find_job(ctl, caller.principal, request.job_id)
    await ctl.journal.settle()
    query = (
        select(jobs.c.ended_at, definitions.c.manifest_columns, definitions.c.spec)
        .join(definitions)
        .where(jobs.c.id == job.id)
    )
    row = await ctl.database.read(lambda connection: connection.execute(query).first())
    if row is None:
        raise StorageFailed(f"job {job.id} is not yet on disk: {ctl.journal.failure}")
    spec = replace(msgpack.decode(row.spec, type=JobSpec), env={})
    if not View.of(ctl.projects, caller.principal).enters(job):
        spec = replace(spec, script=b"", args=())
    live = ctl.cluster.jobs.get(job.id)
    priority = Priorities(ctl.cluster, time.time()).parts(live) if live else None
    return JobInfo(
        job_id=job.id,
        user=job.user,
        project=job.project,
        spec=spec,
        manifest_columns=msgpack.decode(row.manifest_columns, type=list[str]),
        task_count=len(job.indices),
        states=(await progress_of(ctl, job)).states,
        submitted_at=datetime.fromtimestamp(job.submitted_at, UTC),
        ended_at=moment(row.ended_at),
        priority=priority,
        full_quota=full_quota(ctl, job.id),
    )


async def show_progress(ctl: Controller, caller: Caller, query: ProgressQuery) -> Progress:
    job = await find_job(ctl, caller.principal, query.job_id)
    await ctl.watchers.wait(job.id, lambda: job.id not in ctl.jobs, query.wait_s)
    await ctl.journal.settle()
    return await progress_of(ctl, job)


async def list_results(ctl: Controller, caller: Caller, query: ResultsQuery) -> ResultsPage:
    job = await find_job(ctl, caller.principal, query.job_id)

    def has_news() -> bool:
        return job.id not in ctl.jobs or ctl.jobs[job.id].committed_sequence > query.after

    def read(connection: Connection) -> ResultsPage:
        infos: list[TaskInfo] = []
        after, size_bytes = query.after, 0
        statement = _RESULTS_WITH_ROWS if query.columns else _RESULTS
        with connection.execute(statement, {"job": job.id, "after": after}) as rows:
            for row in rows:
                if len(infos) == PAGE_TASKS or size_bytes >= PAGE_BYTES:
                    return ResultsPage(tasks=infos, after=after, done=False)
                _, index, after = row[:3]
                columns = pick_columns(row.data, query.columns) if query.columns else {}
                infos.append(stored_info(job, index, row, columns))
                size_bytes += variable_bytes(infos[-1])
        done = connection.scalar(_ENDED_AT, {"job": job.id}) is not None
        return ResultsPage(tasks=infos, after=after, done=done)

    await ctl.watchers.wait(job.id, has_news, query.wait_s)
    # The results up to here were committed before the read, so any that it lacks were revived.
    floor = ctl.jobs[job.id].committed_sequence if job.id in ctl.jobs else 0
    page = await ctl.database.read(read)
    return page if page.tasks else replace(page, after=max(page.after, floor))


async def progress_of(ctl: Controller, job: Header) -> Progress:
    """A task counts as ended only once that is committed."""

    def read(connection: Connection) -> Tally:
        rows = connection.execute(_TALLY, {"job": job.id})
        return Counter({(State(state), exit_code): count for state, exit_code, count in rows})

    live = ctl.jobs.get(job.id)
    ended = live.ended if live else await ctl.database.read(read)
    return Progress(
        task_count=len(job.indices),
        states=count_states(job, live, ended),
        done=ended.total() == len(job.indices),
        exit_code=max((exit_code or 0 for _, exit_code in ended), default=0),
    )


def count_states(job: Header, live: LiveJob | None, ended: Tally) -> dict[State, int]:
    states = Counter(attempt.state for attempt in live.tasks.placed.values()) if live else Counter()
    for (state, _), count in ended.items():
        states[state] += count
    if live:
        states[State.RUNNING] += live.sequence - live.committed_sequence
    states[State.PENDING] += len(job.indices) - states.total()
    return {state: states[state] for state in State if states[state]}
