"""Tells clients which sandboxes there are and which are ready, with a ticket for each that runs.

Both answers cost what they hold. Only tasks that have ended are read from the database.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, islice

from sqlalchemy import Connection, bindparam

from dsec.api import Readiness, SandboxInfo, SandboxPage, SandboxQuery, TaskFilter, Ticket
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.tables import attempts, tasks
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.jobs import Header
from dsec.dsecctld.listing import reason_of
from dsec.dsecctld.selection import Selection, parse_cursor
from dsec.dsecctld.task_info import REASON, TASK_ROWS
from dsec.dsecctld.tickets import ticket_for
from dsec.dsecctld.worker_tasks import among_own_pools
from dsec.errors import InvalidRequest, NotFound, StorageFailed
from dsec.ids import task_id
from dsec.indices import MAX_INDEX, IndexSet
from dsec.scheduler.model import Job
from dsec.scheduler.reasons import Reasons
from dsec.states import STARTED, State

PAGE_SANDBOXES = 1000

_ENDS = TASK_ROWS.with_only_columns(
    tasks.c.task_index, tasks.c.state, REASON, attempts.c.started_at
).where(
    tasks.c.job_id == bindparam("job"),
    tasks.c.task_index.in_(bindparam("indices", expanding=True)),
    tasks.c.state != State.PENDING.value,
)

Task = tuple[Header, int]


async def list_sandboxes(ctl: Controller, caller: Caller, query: SandboxQuery) -> SandboxPage:
    """With ids, states are filtered within a page, so one that is not the last may be short."""
    if worker := caller.principal.worker_task:
        query = among_own_pools(worker, query)
    selection = await Selection.of(ctl, caller.principal, query, own=True)
    start = parse_cursor(query.cursor)
    found: Iterable[tuple[Header, IndexSet]]
    found = await _named(ctl, selection) if query.ids else _unfinished(ctl, selection, start[0])
    page = list(islice(_from(found, start), PAGE_SANDBOXES + 1))
    infos = await _describe(ctl, caller, page[:PAGE_SANDBOXES])
    return SandboxPage(
        sandboxes=[info for info in infos if selection.allows(info.state)],
        cursor=f"{page[-1][0].id}_{page[-1][1]}" if len(page) > PAGE_SANDBOXES else "",
    )


async def wait_for_ready(ctl: Controller, caller: Caller, request: Readiness) -> list[SandboxInfo]:
    if not request.ids:
        raise InvalidRequest("say which tasks to wait for")
    selection = await Selection.of(ctl, caller.principal, TaskFilter(ids=request.ids))
    asked = {job.id: (job, indices) for job, indices in await _named(ctl, selection)}
    for job_id, indices in (selection.ids or {}).items():
        if indices and (unknown := indices - asked[job_id][1] if job_id in asked else indices):
            raise NotFound(f"there is no task {task_id(job_id, unknown.first)}")

    def ready(job_id: int) -> Iterator[Task]:
        job, indices = asked[job_id]
        return ((job, index) for index in _running_or_over(ctl.cluster.jobs.get(job_id), indices))

    clock = asyncio.get_running_loop().time
    deadline = clock() + request.wait_s
    while True:
        await ctl.watchers.wait_for_any(
            asked, lambda job_id: any(ready(job_id)), deadline - clock()
        )
        page = list(islice((task for job_id in asked for task in ready(job_id)), PAGE_SANDBOXES))
        infos = await _describe(ctl, caller, page)
        if found := [info for info in infos if info.state in STARTED or info.state.is_final]:
            return found
        if clock() >= deadline:
            return []


def _running_or_over(job: Job | None, indices: IndexSet) -> Iterator[int]:
    if job is None:
        return iter(indices)
    return (
        index
        for index in indices - job.waiting
        if index not in job.placed or job.placed[index].state in STARTED
    )


async def _named(ctl: Controller, selection: Selection) -> list[tuple[Header, IndexSet]]:
    """The jobs that the selection names by id, in order."""
    found = [(job.header, indices) for job, indices in selection.live_jobs(ctl)]
    if ended := {i: chosen for i, chosen in (selection.ids or {}).items() if i not in ctl.jobs}:
        stored = replace(selection, ids=ended).stored_jobs
        found += await ctl.database.read(lambda connection: list(stored(connection)))
    return sorted(found, key=lambda entry: entry[0].id)


def _unfinished(
    ctl: Controller, selection: Selection, first_job: int
) -> Iterator[tuple[Header, IndexSet]]:
    for job_id in sorted(i for i, job in ctl.cluster.jobs.items() if job.interactive):
        live = ctl.jobs[job_id]
        if job_id >= first_job and (indices := selection.indices_of(live.header)):
            job = live.tasks
            found = IndexSet(
                i for i, placed in job.placed.items() if selection.allows(placed.state)
            )
            if selection.allows(State.PENDING):
                found |= job.waiting
            yield live.header, found & indices


def _from(found: Iterable[tuple[Header, IndexSet]], start: tuple[int, int]) -> Iterator[Task]:
    for job, indices in found:
        if job.id == start[0]:
            indices = indices & IndexSet(range(start[1], MAX_INDEX + 1))
        if job.id >= start[0]:
            yield from ((job, index) for index in indices)


async def _describe(ctl: Controller, caller: Caller, page: list[Task]) -> list[SandboxInfo]:
    reasons = cache(partial(Reasons, ctl.cluster, time.time()))
    live = [_live_info(ctl, caller, reasons, job, index) for job, index in page]
    over = [task for task, info in zip(page, live, strict=True) if info is None]

    def read(connection: Connection) -> dict[tuple[int, int], SandboxInfo]:
        ended = {}
        for _, group in groupby(over, lambda task: task[0].id):
            jobs, indices = zip(*group, strict=True)
            rows = connection.execute(_ENDS, {"job": jobs[0].id, "indices": indices})
            for index, state, reason, started_at in rows:
                ended[jobs[0].id, index] = _info(
                    jobs[0], index, State(state), reason or "", started=started_at is not None
                )
        return ended

    # What does not run may have been created or have ended in memory alone.
    settled = all(info and info.started for info in live) or await ctl.journal.settle()
    failure = ctl.journal.failure
    ended = await ctl.database.read(read) if over else {}
    if not settled and len(ended) < len(over):
        raise StorageFailed(f"{failure}; how a task ended is told once that is mended")
    # A task that is in neither has been revived since.
    return [
        info or ended.get((job.id, index)) or _info(job, index, State.PENDING)
        for (job, index), info in zip(page, live, strict=True)
    ]


def _live_info(
    ctl: Controller, caller: Caller, reasons: Callable[[], Reasons], header: Header, index: int
) -> SandboxInfo | None:
    job = ctl.cluster.jobs.get(header.id)
    if job is None:
        return None
    if attempt := job.placed.get(index):
        started = attempt.state in STARTED
        ticket = ticket_for(ctl, caller, attempt) if started else None
        reason = reason_of(attempt)
        return _info(header, index, attempt.state, reason, started=started, ticket=ticket)
    if job.waits(index):
        return _info(header, index, State.PENDING, reasons().of_waiting(job, index))
    return None


def _info(
    job: Header,
    index: int,
    state: State,
    reason: str = "",
    *,
    started: bool = False,
    ticket: Ticket | None = None,
) -> SandboxInfo:
    return SandboxInfo(
        id=job.id_of(index),
        job_id=job.id,
        index=index,
        name=job.name_of(index),
        labels=dict(label.split("=", 1) for label in job.labels_of(index)),
        state=state,
        reason=reason,
        started=started,
        ticket=ticket,
    )
