"""What can happen to a job: it arrives, and its tasks are imported, held, ended or run again.

Where an event names indices, those that it does not apply to are passed over.
"""

from collections.abc import Iterable, Mapping

from dsec.indices import IndexSet
from dsec.scheduler import ahead
from dsec.scheduler.attempts import stop
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.decisions import CancelWaiting, Decision, FailWaiting, Revive, SetHolds
from dsec.scheduler.model import Attempt, Job, Purpose, Tries
from dsec.states import State


def on_submitted(cluster: Cluster, job: Job, attempts: Iterable[Attempt] = ()) -> None:
    """A job that is read back after a restart comes with the attempts that were under way."""
    cluster.jobs[job.id] = job
    for attempt in attempts:
        cluster.attach(attempt)
    cluster.unfinished += job.unfinished
    cluster.lanes.update(job)


def on_cancel(cluster: Cluster, job: Job, indices: IndexSet) -> list[Decision]:
    decisions = [d for attempt in placed_among(job, indices) for d in stop(attempt, Purpose.CANCEL)]
    if waiting := job.waiting & indices:
        decisions += [CancelWaiting(job.id, waiting), *_end_waiting(cluster, job, waiting)]
    return decisions


def _end_waiting(cluster: Cluster, job: Job, indices: IndexSet) -> list[Decision]:
    job.ready -= indices
    job.held -= indices
    job.importing -= indices
    job.unbuilt -= indices
    job.tries = {index: tries for index, tries in job.tries.items() if index not in indices}
    return cluster.tasks_ended(job, len(indices))


def on_importing(cluster: Cluster, job: Job, indices: IndexSet) -> None:
    """These waiting tasks' stacks are not built. They stand aside, where no pass looks."""
    job.unbuilt |= job.waiting & indices
    job.importing |= job.ready & indices
    job.ready -= indices
    cluster.lanes.update(job)


def on_built(cluster: Cluster, job: Job, indices: IndexSet) -> None:
    job.ready |= job.importing & indices
    job.importing -= indices
    job.unbuilt -= indices
    cluster.lanes.update(job)


def on_unbuildable(cluster: Cluster, job: Job, indices: IndexSet, reason: str) -> list[Decision]:
    """Held tasks end too, since they could never run."""
    if failed := job.unbuilt & indices:
        return [FailWaiting(job.id, failed, reason), *_end_waiting(cluster, job, failed)]
    return []


def on_finish(cluster: Cluster, job: Job, indices: IndexSet) -> list[Decision]:
    """Interactive tasks that run will complete. The rest are cancelled."""
    running = [
        attempt
        for attempt in placed_among(job, indices)
        if attempt.started_at is not None and attempt.stopping is not Purpose.CANCEL
    ]
    rest = indices - IndexSet(attempt.id.task_index for attempt in running)
    stops = [d for attempt in running for d in stop(attempt, Purpose.FINISH)]
    return stops + on_cancel(cluster, job, rest)


def on_hold(cluster: Cluster, job: Job, indices: IndexSet) -> list[Decision]:
    """As in Slurm, a running task goes on, and is held if it is requeued."""
    job.held |= job.waiting & indices
    job.ready -= indices
    job.importing -= indices
    cluster.lanes.update(job)
    attempts = placed_among(job, indices)
    for attempt in attempts:
        attempt.held = True
    nodes = dict.fromkeys(attempt.node for attempt in attempts if attempt.state is State.PENDING)
    return [SetHolds(job.id, holds(job)), *(d for node in nodes for d in ahead.recall(node))]


def on_release(cluster: Cluster, job: Job, indices: IndexSet) -> list[Decision]:
    released = job.held & indices
    job.ready |= released - job.unbuilt
    job.importing |= released & job.unbuilt
    job.held -= indices
    cluster.lanes.update(job)
    for attempt in placed_among(job, indices):
        attempt.held = False
    return [SetHolds(job.id, holds(job))]


def on_requeue(job: Job, indices: IndexSet) -> list[Decision]:
    if job.runs_once:
        return []
    return [d for attempt in placed_among(job, indices) for d in stop(attempt, Purpose.REQUEUE)]


def on_revive(cluster: Cluster, job: Job, attempts: Mapping[int, int]) -> list[Decision]:
    """Run ended tasks again. `attempts` says how many each has had; the job may have ended too."""
    indices = IndexSet(attempts)
    cluster.jobs[job.id] = job
    cluster.unfinished += len(indices)
    job.ready |= indices
    fresh = {count: Tries(count) for count in set(attempts.values())}
    job.tries.update((index, fresh[count]) for index, count in attempts.items() if count)
    cluster.lanes.update(job)
    return [Revive(job.id, indices), SetHolds(job.id, holds(job))]


def placed_among(job: Job, indices: IndexSet) -> list[Attempt]:
    if len(indices) < len(job.placed):
        return [job.placed[index] for index in indices if index in job.placed]
    return [attempt for index, attempt in job.placed.items() if index in indices]


def holds(job: Job) -> IndexSet:
    return job.held | IndexSet(index for index, attempt in job.placed.items() if attempt.held)
