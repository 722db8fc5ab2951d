"""Lists tasks, ended or not, in pages, for `dacct`; and shows one with its attempts."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from msgspec import msgpack
from sqlalchemy import ColumnElement, Connection, Select, Table, select

from dsec.api import AttemptInfo, TaskDetail, TaskInfo, TaskPage, TaskQuery, TaskRef
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.database import STREAMED, AnyRow
from dsec.dsecctld.db.tables import attempts, jobs, manifest_rows, tasks
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.jobs import Header
from dsec.dsecctld.listing import moment
from dsec.dsecctld.selection import Selection, find_task, parse_cursor
from dsec.dsecctld.task_info import (
    PAGE_BYTES,
    PAGE_TASKS,
    TASK_ROWS,
    full_quota,
    pick_columns,
    stored_info,
    variable_bytes,
    with_live_states,
)
from dsec.indices import MAX_INDEX, IndexSet
from dsec.scheduler.reasons import QUOTA
from dsec.spec import NO_DENIALS, Denials
from dsec.states import UNFINISHED, State

# Tasks that one statement reads: some of one job's, or all of several jobs'.
Stretch = list[tuple[Header, list[int]]]


async def list_tasks(ctl: Controller, caller: Caller, query: TaskQuery) -> TaskPage:
    """Filters apply within a page, so one that is not the last may be short or empty."""
    selection = await Selection.of(ctl, caller.principal, query)
    start = parse_cursor(query.cursor)
    await ctl.journal.settle()
    infos, following = await ctl.database.read(
        lambda connection: _read_page(connection, selection, query, start)
    )
    found = [info for info in with_live_states(ctl, infos) if selection.allows(info.state)]
    return TaskPage(tasks=found, cursor=following)


async def show_task(ctl: Controller, caller: Caller, task: TaskRef) -> TaskDetail:
    job = await find_task(ctl, caller.principal, task)

    def read(connection: Connection) -> tuple[TaskInfo, list[AttemptInfo]]:
        stretch = [(job, [task.index])]
        row = connection.execute(TASK_ROWS.where(_within(tasks, stretch))).first()
        ended = connection.execute(
            select(*(attempts.c[name] for name in AttemptInfo.__struct_fields__))
            .where(_within(attempts, stretch), attempts.c.ended_at.is_not(None))
            .order_by(attempts.c.number)
        )
        return stored_info(job, task.index, row, {}), [_attempt_info(row) for row in ended]

    await ctl.journal.settle()
    stored, tried = await ctl.database.read(read)
    [info] = with_live_states(ctl, [stored])
    if info.node and not info.state.is_final:
        tried.append(
            AttemptInfo(
                number=info.attempts,
                node=info.node,
                state=info.state,
                reason="",
                exit_code=None,
                started_at=info.started_at,
                ended_at=None,
            )
        )
    quota = full_quota(ctl, job.id) if info.reason in QUOTA.values() else ""
    return TaskDetail(task=info, attempts=tried, full_quota=quota)


def _attempt_info(row: AnyRow) -> AttemptInfo:
    return AttemptInfo(
        number=row.number,
        node=row.node,
        state=State(row.state),
        reason=row.reason,
        exit_code=row.exit_code,
        started_at=moment(row.started_at),
        ended_at=moment(row.ended_at),
        denials=msgpack.decode(row.denials, type=Denials) if row.denials else NO_DENIALS,
    )


def _read_page(
    connection: Connection, selection: Selection, query: TaskQuery, start: tuple[int, int]
) -> tuple[list[TaskInfo], str]:
    since = _aware(query.since) if query.since else None
    conditions = [jobs.c.id >= start[0]]
    if since:
        conditions.append(jobs.c.ended_at.is_(None) | (jobs.c.ended_at >= since.timestamp()))
    if query.until:
        conditions.append(jobs.c.submitted_at <= _aware(query.until).timestamp())
    if selection.states and selection.states <= UNFINISHED:
        conditions.append(jobs.c.ended_at.is_(None))
    with closing(selection.stored_jobs(connection, *conditions)) as found:
        stretches = _plan(found, start)

    infos: list[TaskInfo] = []
    seen = size_bytes = 0
    for stretch in stretches:
        with ExitStack() as stack:
            rows = _Ordered(stack, connection, TASK_ROWS, tasks, stretch)
            data = None
            if query.columns:
                data = _Ordered(stack, connection, manifest_rows.select(), manifest_rows, stretch)
            for job, index in ((job, index) for job, indices in stretch for index in indices):
                if seen == PAGE_TASKS or size_bytes >= PAGE_BYTES:
                    return infos, f"{job.id}_{index}"
                seen += 1
                manifest_row = data.take(job.id, index) if data else None
                columns = pick_columns(manifest_row.data if manifest_row else None, query.columns)
                info = stored_info(job, index, rows.take(job.id, index), columns)
                too_early = since and info.ended_at and info.ended_at < since
                if not too_early and (selection.allows(info.state) or not info.state.is_final):
                    infos.append(info)
                    size_bytes += variable_bytes(info)
    return infos, ""


def _plan(found: Iterable[tuple[Header, IndexSet]], start: tuple[int, int]) -> list[Stretch]:
    """The tasks of a page, and one more if there is one, to show where the next page starts."""
    stretches: list[Stretch] = []
    left, last_was_whole = PAGE_TASKS + 1, False
    for job, indices in found:
        if job.id == start[0]:
            indices = indices & IndexSet(range(start[1], MAX_INDEX + 1))
        chosen = list(islice(indices, left))
        whole = len(chosen) == len(job.indices)
        if whole and last_was_whole:
            stretches[-1].append((job, chosen))
        elif chosen:
            stretches.append([(job, chosen)])
        left, last_was_whole = left - len(chosen), whole
        if not left:
            break
    return stretches


def _within(table: Table, stretch: Stretch) -> ColumnElement[bool]:
    if len(stretch) > 1:
        return table.c.job_id.in_([job.id for job, _ in stretch])
    [(job, indices)] = stretch
    if indices[-1] - indices[0] < len(indices):
        return (table.c.job_id == job.id) & table.c.task_index.between(indices[0], indices[-1])
    return (table.c.job_id == job.id) & table.c.task_index.in_(indices)


class _Ordered:
    """A stretch's rows, fetched one by one since they may be large. Some tasks have none."""

    def __init__(
        self,
        stack: ExitStack,
        connection: Connection,
        query: Select[*tuple[Any, ...]],
        table: Table,
        stretch: Stretch,
    ) -> None:
        query = query.where(_within(table, stretch)).order_by(table.c.job_id, table.c.task_index)
        rows = connection.execute(query, execution_options=STREAMED)
        self._rows: Iterator[AnyRow] = iter(stack.enter_context(rows))
        self._next = next(self._rows, None)

    def take(self, job_id: int, index: int) -> AnyRow | None:
        row = self._next
        if row is None or row[:2] != (job_id, index):
            return None
        self._next = next(self._rows, None)
        return row


def _aware(time: datetime) -> datetime:
    return time if time.tzinfo else time.replace(tzinfo=UTC)
