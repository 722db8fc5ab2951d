"""What can happen to a job: it arrives or changes, and its tasks are held, ended or run again.

Where an event names indices, those that it does not apply to are passed over. Where it takes
`ended`, those are the jobs that the job depends on and that are no longer in the cluster.
"""

from collections.abc import Iterable, Mapping

from dsec.indices import IndexSet
from dsec.scheduler import ahead
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.decisions import CancelWaiting, Decision, FailWaiting, Revive, SetHolds
from dsec.scheduler.groups import with_their_groups
from dsec.scheduler.model import Attempt, Job, Purpose, Tries
from dsec.scheduler.stopping import stop
from dsec.states import State

_TERMS = (
    *("name", "qos", "nice", "needs", "throttle", "obstacle"),
    *("time_limit_s", "task_time_limit_s", "begin_at", "dependencies"),
)


def on_submitted(
    cluster: Cluster, job: Job, attempts: Iterable[Attempt] = (), ended: Iterable[Job] = ()
) -> None:
    """A job that is read back after a restart comes with the attempts that were under way."""
    cluster.enter(job, list(attempts), ended)
    cluster.unfinished += job.unfinished


def on_updated(
    cluster: Cluster, job: Job, wanted: Job, ended: Iterable[Job] = ()
) -> list[Decision]:
    """Give the job the terms of `wanted`. Attempts keep their needs and their time limits."""
    attempts = list(job.placed.values())
    targets = [*ended, *cluster.watches.targets_of(job)]
    for attempt in attempts:
        cluster.detach(attempt)
    cluster.leave(job)
    for term in _TERMS:
        setattr(job, term, getattr(wanted, term))
    cluster.enter(job, attempts, targets)
    return _recall(attempts)


def on_cancel(cluster: Cluster, job: Job, indices: IndexSet) -> list[Decision]:
    """A group that has yet to start goes with any of its members."""
    if job.group_size > 1:
        placed = IndexSet(a.id.task_index for a in placed_among(job, indices) if a.forming)
        indices |= with_their_groups(job, (job.waiting & indices) | placed)
    decisions = [d for attempt in placed_among(job, indices) for d in stop(attempt, Purpose.CANCEL)]
    if waiting := job.take(indices):
        decisions += [CancelWaiting(job.id, waiting), *cluster.end_unstarted(job, waiting)]
    return decisions


def on_importing(cluster: Cluster, job: Job, indices: IndexSet) -> None:
    """These waiting tasks' stacks are not built. They stand aside, where no pass looks."""
    job.unbuilt |= job.waiting & indices
    job.put(job.take(indices - job.held))
    cluster.lanes.update(job)


def on_built(cluster: Cluster, job: Job, indices: IndexSet) -> None:
    job.unbuilt -= indices
    job.put(job.take(job.importing & indices))
    cluster.lanes.update(job)


def on_unbuildable(cluster: Cluster, job: Job, indices: IndexSet, reason: str) -> list[Decision]:
    """Held tasks end too, since they could never run. So does the rest of a group."""
    if failed := job.unbuilt & indices:
        failed = job.take(with_their_groups(job, failed))
        return [FailWaiting(job.id, failed, reason), *cluster.end_unstarted(job, failed)]
    return []


def on_finish(cluster: Cluster, job: Job, indices: IndexSet) -> list[Decision]:
    """Interactive tasks that run will complete. The rest are cancelled."""
    running = [
        attempt
        for attempt in placed_among(job, indices)
        if (attempt.started_at is not None or attempt.maybe_seen)
        and attempt.stopping is not Purpose.CANCEL
    ]
    rest = indices - IndexSet(attempt.id.task_index for attempt in running)
    stops = [d for attempt in running for d in stop(attempt, Purpose.FINISH)]
    return stops + on_cancel(cluster, job, rest)


def on_hold(
    cluster: Cluster, job: Job, indices: IndexSet, *, by_admin: bool = False
) -> list[Decision]:
    """As in Slurm, a running task goes on, and is held if it is requeued."""
    taken = job.take(indices)
    job.held |= taken
    if by_admin:
        job.admin_held |= indices
    cluster.lanes.update(job)
    attempts = placed_among(job, indices)
    for attempt in attempts:
        attempt.held = True
    return [_set_holds(job), *_recall(attempts)]


def _recall(attempts: list[Attempt]) -> list[Decision]:
    nodes = dict.fromkeys(attempt.node for attempt in attempts if attempt.state is State.PENDING)
    return [decision for node in nodes for decision in ahead.recall(node)]


def on_release(cluster: Cluster, job: Job, indices: IndexSet) -> list[Decision]:
    job.put(job.take(job.held & indices))
    job.admin_held -= indices
    cluster.lanes.update(job)
    for attempt in placed_among(job, indices):
        attempt.held = False
    return [_set_holds(job)]


def on_requeue(job: Job, indices: IndexSet) -> list[Decision]:
    if job.runs_once:
        return []
    return [d for attempt in placed_among(job, indices) for d in stop(attempt, Purpose.REQUEUE)]


def on_revive(
    cluster: Cluster, job: Job, attempts: Mapping[int, int], ended: Iterable[Job] = ()
) -> list[Decision]:
    """Run ended tasks again. `attempts` says how many each has had; the job may have ended too."""
    indices = IndexSet(attempts)
    if job.id not in cluster.jobs:
        cluster.enter(job, [], ended)
    cluster.unfinished += len(indices)
    job.failed -= indices
    job.admin_held -= indices
    job.put(indices)
    cluster.watches.touch_many(job, indices)
    fresh = {count: Tries(count) for count in set(attempts.values())}
    job.tries.update((index, fresh[count]) for index, count in attempts.items() if count)
    cluster.lanes.update(job)
    return [Revive(job.id, indices), _set_holds(job)]


def placed_among(job: Job, indices: IndexSet) -> list[Attempt]:
    if len(indices) < len(job.placed):
        return [job.placed[index] for index in indices if index in job.placed]
    return [attempt for index, attempt in job.placed.items() if index in indices]


def _set_holds(job: Job) -> SetHolds:
    held = holds(job)
    return SetHolds(job.id, held, held & job.admin_held)


def holds(job: Job) -> IndexSet:
    return job.held | IndexSet(index for index, attempt in job.placed.items() if attempt.held)
