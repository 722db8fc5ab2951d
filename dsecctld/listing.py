"""Lists the unfinished tasks from memory, for `dq`. Waiting tasks are folded into ranges."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime

from dsec.api import QueueEntry, TaskFilter
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.jobs import LiveJob
from dsec.dsecctld.selection import Selection
from dsec.indices import IndexSet
from dsec.scheduler.model import NO_TRIES, Attempt
from dsec.scheduler.reasons import HELD, IMPORTING, RESOURCES, Reasons
from dsec.states import State

# The reason of a task that has ended, while the database can't take its result.
NOT_COMMITTED = "DatabaseUnwritable"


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
    reasons = Reasons(ctl.cluster)
    entries: list[QueueEntry] = []
    for job, indices in sorted(selection.live_jobs(ctl), key=lambda found: found[0].tasks.rank):
        entries += _of_job(job, indices, reasons)
        if job.header.id in uncommitted and (ended := uncommitted[job.header.id] & indices):
            entries += (
                _entry(job, part, State.RUNNING, NOT_COMMITTED) for part in _alike(job, ended)
            )
    return [entry for entry in entries if selection.allows(entry.state)]


def _of_job(job: LiveJob, indices: IndexSet, reasons: Reasons) -> Iterator[QueueEntry]:
    tasks = job.tasks
    placed = [tasks.placed[index] for index in sorted(tasks.placed) if index in indices]
    waiting = {HELD: tasks.held, IMPORTING: tasks.importing}
    if tasks.ready:
        waiting[reasons.of_ready(tasks)] = tasks.ready
    if ahead := [attempt.id.task_index for attempt in placed if attempt.state is State.PENDING]:
        waiting[RESOURCES] = waiting.get(RESOURCES, IndexSet()) | IndexSet(ahead)
    for reason, found in waiting.items():
        if found and indices is not job.header.indices:
            found = found & indices
        if found:
            yield from (_entry(job, part, State.PENDING, reason) for part in _alike(job, found))
    for attempt in placed:
        if attempt.state is not State.PENDING:
            yield _entry(job, IndexSet([attempt.id.task_index]), attempt.state, "", attempt)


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
    job: LiveJob, indices: IndexSet, state: State, reason: str, attempt: Attempt | None = None
) -> QueueEntry:
    """Where the tasks differ, the entry shows the first."""
    header, terms, first = job.header, job.header.terms, indices.first
    needs = job.tasks.needs_of(first)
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
        time_limit_s=job.time_limit_s(first),
        nice=terms.nice,
        project=header.project,
        qos=terms.qos,
        partition=",".join(terms.partitions),
        latency_class=terms.latency_class,
        constraint=terms.constraint,
        gres=terms.gres,
        begin_at=moment(terms.begin_at),
        paused_s=0,
        priority=0,
        dependency="",
        comment=terms.comment,
        submitted_at=datetime.fromtimestamp(header.submitted_at, UTC),
        started_at=moment(attempt.started_at) if attempt else None,
    )


def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
