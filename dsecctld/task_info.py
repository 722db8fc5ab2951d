"""Describes tasks: how they ended from the database, and what they do now from memory."""

import time
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any

from msgspec import Raw
from msgspec.structs import replace
from sqlalchemy import func, select

from dsec.api import TaskInfo
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.database import AnyRow
from dsec.dsecctld.db.tables import IS_FINAL_ATTEMPT, attempts, tasks
from dsec.dsecctld.jobs import Header
from dsec.dsecctld.listing import moment, reason_of
from dsec.dsecctld.projects.tree import format_amount
from dsec.dsecctld.vetting import decode_row
from dsec.ids import task_id
from dsec.scheduler.model import NO_TRIES
from dsec.scheduler.reasons import Reasons
from dsec.states import State
from dsec.units import MIB

# A page ends at whichever it reaches first.
PAGE_TASKS = 2000
PAGE_BYTES = 4 * MIB

REASON = func.coalesce(attempts.c.reason, tasks.c.reason).label("reason")
# `stored_info` unpacks these, since that is several times as fast as reading them by name.
TASK_ROWS = select(
    tasks.c.job_id,
    tasks.c.task_index,
    tasks.c.sequence,
    tasks.c.state,
    tasks.c.attempts,
    tasks.c.exit_code,
    tasks.c.ended_at,
    REASON,
    attempts.c.node,
    attempts.c.started_at,
    attempts.c.cpu_seconds,
    attempts.c.max_memory_bytes,
    attempts.c.collected_files,
    attempts.c.result,
    attempts.c.partition_name,
).outerjoin(attempts, IS_FINAL_ATTEMPT)
_NO_ROW = (None, None, None, State.PENDING, 0, *[None] * 10)


def stored_info(job: Header, index: int, row: AnyRow | None, columns: dict[str, Any]) -> TaskInfo:
    """`row` is from `TASK_ROWS`. Every unfinished task comes out as PENDING."""
    values: Sequence[Any] = row or _NO_ROW
    state, tries, exit_code, ended_at, reason, node, started_at, cpu_s, memory, files, result = (
        values[3:14]
    )
    shown_index = index if job.terms.is_array else None
    return TaskInfo(
        id=task_id(job.id, shown_index),
        job_id=job.id,
        index=shown_index,
        name=job.name_of(index),
        user=job.user,
        state=State(state),
        reason=reason or "",
        node=node,
        exit_code=exit_code,
        attempts=tries,
        result=None if result is None else Raw(result),
        submitted_at=datetime.fromtimestamp(job.submitted_at, UTC),
        started_at=moment(started_at),
        ended_at=moment(ended_at),
        cpu_seconds=cpu_s,
        max_memory_bytes=memory,
        collected_files=files or 0,
        project=job.project,
        qos=job.terms.qos,
        partition=values[14] or ",".join(job.terms.partitions),
        columns=columns,
    )


def pick_columns(row: bytes | None, names: Sequence[str]) -> dict[str, Any]:
    """Values stay the JSON that was submitted. A column that the row lacks is null."""
    fields = decode_row(row) if row else {}
    return {name: fields[name].copy() if name in fields else None for name in names}


def variable_bytes(info: TaskInfo) -> int:
    size_bytes = len(info.name) + len(info.reason) + len(info.result or b"")
    return size_bytes + sum(len(name) + len(value or b"") for name, value in info.columns.items())


def full_quota(ctl: Controller, job_id: int) -> str:
    """The one that the job's next task waits for, if that is its reason."""
    job = ctl.cluster.jobs.get(job_id)
    if job is None or not job.account.limited:
        return ""
    if (excess := Reasons(ctl.cluster, time.time()).quota_of(job)) is None:
        return ""
    return f"{format_amount(excess.resource, excess.limit)}, of the project {excess.project!r}"


def with_live_states(ctl: Controller, infos: Iterable[TaskInfo]) -> list[TaskInfo]:
    # It goes through every queue, which only a task that waits has any use for.
    reasons = cache(lambda: Reasons(ctl.cluster, time.time()))
    return [info if info.state.is_final else _live(ctl, reasons, info) for info in infos]


def _live(ctl: Controller, reasons: Callable[[], Reasons], info: TaskInfo) -> TaskInfo:
    job, index = ctl.cluster.jobs.get(info.job_id), info.index or 0
    if job is not None:
        attempt = job.placed.get(index)
        if attempt and attempt.state is not State.PENDING:
            return replace(
                info,
                state=attempt.state,
                reason=reason_of(attempt),
                partition=ctl.jobs[job.id].partition_of(attempt, ctl.config),
                node=attempt.node.name,
                attempts=attempt.id.number,
                started_at=moment(attempt.started_at),
            )
        if attempt or job.waits(index):
            reason = reason_of(attempt) if attempt else reasons().of_waiting(job, index)
            return replace(info, reason=reason, attempts=job.tries.get(index, NO_TRIES).attempts)
    # It has ended, but that was not committed when its row was read.
    return replace(info, state=State.RUNNING)
