"""Lists the unfinished tasks from memory, for `dq`. Waiting tasks are folded into ranges."""

import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime

from dsec.api import QueueEntry, TaskFilter
from dsec.dependencies import format_dependencies
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.jobs import LiveJob
from dsec.dsecctld.selection import Selection
from dsec.indices import IndexSet
from dsec.scheduler.dependencies import remaining
from dsec.scheduler.model import NO_TRIES, Attempt
from dsec.scheduler.priority import Priorities
from dsec.scheduler.reasons import RESOURCES, Reasons
from dsec.states import State

# The reason of a task that has ended, while the database can't take its result.
NOT_COMMITTED = "DatabaseUnwritable"
_PAUSES = {"idle": "Idle", "user": "PausedByUser", "preempted": "Preempted"}


async def list_queue(ctl: Controller, caller: Caller, wanted: TaskFilter) -> list[QueueEntry]:
    selection = await Selection.of(ctl, caller.principal, wanted)
    entries = _entries(ctl, selection, {})
    # What is missing from the answer must be final in the history.
    if not await ctl.journal.settle():
        entries = _entries(ctl, selection, ctl.journal.uncommitted_ends())
    return entries


def _entries(
    ctl: Controller, selection: Selection, uncommitted: dict[int, IndexSet]
) -> list[QueueEntry]:
    now = time.time()
    reasons, priorities = Reasons(ctl.cluster, now), Priorities(ctl.cluster, now)
    entries: list[QueueEntry] = []
    found = sorted(selection.live_jobs(ctl), key=lambda each: priorities.order(each[0].tasks))
    for job, indices in found:
        parts = list(_parts(job, indices, reasons))
        if job.header.id in uncommitted and (ended := uncommitted[job.header.id] & indices):
            parts += ((part, State.RUNNING, NOT_COMMITTED, None) for part in _alike(job, ended))
        if parts := [part for part in parts if selection.allows(part[1])]:
            priority = priorities.parts(job.tasks).total
            entries += [_entry(ctl, job, priority, now, *part) for part in parts]
    return entries


def _parts(
    job: LiveJob, indices: IndexSet, reasons: Reasons
) -> Iterator[tuple[IndexSet, State, str, Attempt | None]]:
    tasks = job.tasks
    placed = [tasks.placed[index] for index in sorted(tasks.placed) if index in indices]
    waiting = reasons.of_job(tasks)
    if ahead := [attempt.id.task_index for attempt in placed if attempt.state is State.PENDING]:
        waiting[RESOURCES] = waiting.get(RESOURCES, IndexSet()) | IndexSet(ahead)
    for reason, found in waiting.items():
        if found and indices is not job.header.indices:
            found = found & indices
        if found:
            yield from ((part, State.PENDING, reason, None) for part in _alike(job, found))
    for attempt in placed:
        if attempt.state is not State.PENDING:
            yield IndexSet([attempt.id.task_index]), attempt.state, reason_of(attempt), attempt


def _alike(job: LiveJob, indices: IndexSet) -> list[IndexSet]:
    """Interactive tasks are folded only with those of the same name and limits."""
    terms = job.header.terms
    if not terms.task_variants:
        return [indices]
    groups = defaultdict(list)
    for index in indices:
        shown = terms.variants[terms.variant_of(index)]
        groups[shown.name, shown.cpu_millis, shown.memory_bytes, shown.time_limit_s].append(index)
    return [IndexSet(group) for group in groups.values()]


def _entry(
    ctl: Controller,
    job: LiveJob,
    priority: int,
    now: float,
    indices: IndexSet,
    state: State,
    reason: str,
    attempt: Attempt | None,
) -> QueueEntry:
    """Where the tasks differ, the entry shows the first."""
    header, terms, first = job.header, job.header.terms, indices.first
    needs, awaits = job.tasks.needs_of(first), state is State.PENDING and terms.dependencies.on
    return QueueEntry(
        job_id=header.id,
        indices=str(indices) if terms.is_array else None,
        task_count=len(indices),
        throttle=terms.throttle,
        name=header.name_of(first),
        user=header.user,
        state=state,
        reason=reason,
        node=attempt.node.name if attempt else None,
        attempts=attempt.id.number if attempt else job.tasks.tries.get(first, NO_TRIES).attempts,
        cpu_millis=needs.cpu_millis,
        memory_bytes=needs.memory_bytes,
        time_limit_s=attempt.time_limit_s if attempt else job.tasks.time_limit_of(first),
        nice=terms.nice,
        project=header.project,
        qos=terms.qos,
        partition=job.partition_of(attempt, ctl.config) if attempt else ",".join(terms.partitions),
        latency_class=terms.latency_class,
        constraint=terms.constraint,
        gres=terms.gres,
        begin_at=moment(terms.begin_at),
        paused_s=_paused_s(attempt, now) if attempt else 0,
        priority=priority,
        dependency=format_dependencies(remaining(ctl.cluster, job.tasks)) if awaits else "",
        comment=terms.comment,
        submitted_at=datetime.fromtimestamp(header.submitted_at, UTC),
        started_at=moment(attempt.started_at) if attempt else None,
    )


def reason_of(attempt: Attempt) -> str:
    """Why a placed task does not run."""
    if attempt.state is State.PAUSED:
        return "Waking" if attempt.rest == "waking" else _PAUSES[attempt.pause_cause or "user"]
    return RESOURCES if attempt.state is State.PENDING else ""


def _paused_s(attempt: Attempt, now: float) -> float:
    in_pause = attempt.state is State.PAUSED and 0 < attempt.paused_since < now
    return attempt.paused_s + (now - attempt.paused_since if in_pause else 0)


def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
