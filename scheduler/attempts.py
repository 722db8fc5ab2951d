"""What can happen to an attempt: it starts, is refused, ends, or is lost."""

from msgspec.structs import replace

from dsec.ids import AttemptId
from dsec.indices import IndexSet
from dsec.link import Outcome
from dsec.scheduler import ahead, forming
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.decisions import (
    CancelWaiting,
    Conclude,
    Decision,
    FailWaiting,
    Forget,
    RecordStart,
    Withdraw,
)
from dsec.scheduler.model import NO_TRIES, Attempt, Purpose, Tries
from dsec.states import OWN_FAILURES, PLATFORM_FAILURES, State

_LOSSES = (State.NODE_FAIL, State.PREEMPTED)


def on_started(cluster: Cluster, node: str, attempt_id: AttemptId, at: float) -> list[Decision]:
    attempt = cluster.current(node, attempt_id)
    if attempt is None:
        return [Forget(node, attempt_id)]
    job = attempt.job
    if not job.runs_once:
        cluster.mark_started(attempt, at)
        return []
    # One that was given up as it started has done nothing, and no client will ever see it.
    if attempt.started_at is not None or (job.interactive and attempt.stopping):
        return []
    if attempt.forming:
        return forming.on_up(cluster, attempt, at)
    cluster.mark_started(attempt, at)
    attempt.start_unrecorded = not job.shows_starts_early
    return [RecordStart(attempt)]


def on_start_recorded(attempt: Attempt) -> None:
    attempt.start_unrecorded = False


def on_refused(cluster: Cluster, node: str, attempt_id: AttemptId) -> list[Decision]:
    attempt = cluster.current(node, attempt_id)
    if attempt is None:
        return []
    if attempt.job.runs_once and attempt.started_at is not None:
        return lose(cluster, attempt, f"node {node} refused it after its start", attempt.started_at)
    if attempt.needs.shared and not attempt.stopping:
        attempt.node.refusing = True
    return withdraw(cluster, attempt)


def withdraw(cluster: Cluster, attempt: Attempt) -> list[Decision]:
    """Take back an attempt that never started."""
    job, index = attempt.job, attempt.id.task_index
    cluster.detach(attempt)
    # It waited, so the tasks before it were not as short as they seemed.
    job.short_streak = 0
    if attempt.stopping not in (Purpose.CANCEL, Purpose.FINISH, Purpose.DISBAND):
        cluster.wait_again(attempt)
        return [Withdraw(attempt.id), *forming.on_left(cluster, attempt, State.PENDING)]
    task = IndexSet([index])
    end: Decision = CancelWaiting(job.id, task)
    if attempt.stopping is Purpose.DISBAND:
        end = FailWaiting(job.id, task, forming.DISBANDED)
    return [Withdraw(attempt.id), end, *cluster.end_unstarted(job, task)]


def on_ended(
    cluster: Cluster, node: str, attempt_id: AttemptId, outcome: Outcome
) -> list[Decision]:
    attempt = cluster.current(node, attempt_id)
    if attempt is None:
        return [Forget(node, attempt_id)]
    ahead.observe(attempt.job, outcome)
    if attempt.ahead and outcome.started_at is not None:
        cluster.accounts.charge_once(attempt, outcome.ended_at - outcome.started_at)
    if attempt.job.runs_once:
        outcome = replace(outcome, started_at=_start_of(attempt, outcome))
    if attempt.forming:
        outcome = forming.outcome_of(attempt, outcome)
    if attempt.stopping is Purpose.PREEMPT and outcome.state in (State.CANCELLED, *OWN_FAILURES):
        outcome = replace(outcome, state=State.PREEMPTED, reason="made room for a higher QoS")
    elif outcome.state is State.CANCELLED:
        if attempt.stopping is Purpose.FINISH:
            if outcome.started_at is not None:
                outcome = replace(outcome, state=State.COMPLETED, reason="stopped", exit_code=0)
        elif attempt.stopping is Purpose.REQUEUE:
            outcome = replace(outcome, reason="stopped to be requeued")
        elif attempt.stopping is not Purpose.CANCEL:
            outcome = replace(outcome, state=State.PREEMPTED, reason="stopped by the cluster")
    return [*_conclude(cluster, attempt, outcome), Forget(node, attempt_id)]


def _start_of(attempt: Attempt, outcome: Outcome) -> float | None:
    """A start that was heard of stands. An interactive task that nobody could reach had none."""
    if attempt.started_at is not None:
        return attempt.started_at
    cut_short = outcome.state is State.CANCELLED or outcome.state in PLATFORM_FAILURES
    unseen = attempt.job.interactive and cut_short and not attempt.maybe_seen
    return None if unseen else outcome.started_at


def lose(cluster: Cluster, attempt: Attempt, reason: str, now: float) -> list[Decision]:
    started_at = now if attempt.maybe_seen and attempt.started_at is None else attempt.started_at
    outcome = Outcome(state=State.NODE_FAIL, reason=reason, started_at=started_at, ended_at=now)
    return _conclude(cluster, attempt, outcome)


def _conclude(cluster: Cluster, attempt: Attempt, outcome: Outcome) -> list[Decision]:
    job, index = attempt.job, attempt.id.task_index
    cluster.detach(attempt)
    state, tries = _verdict(cluster, attempt, outcome)
    decisions: list[Decision] = [Conclude(attempt.id, outcome, state, tries, attempt.node.name)]
    if state.is_final:
        job.tries.pop(index, None)
        job.begun_at = max(job.begun_at, outcome.started_at or outcome.ended_at)
        if state is not State.COMPLETED:
            job.failed.add(index)
        decisions += cluster.tasks_ended(job, 1)
    else:
        job.tries[index] = tries
        cluster.wait_again(attempt)
    return decisions + forming.on_left(cluster, attempt, state)


def _verdict(cluster: Cluster, attempt: Attempt, outcome: Outcome) -> tuple[State, Tries]:
    """The task's state after an attempt with this outcome."""
    job, end = attempt.job, outcome.state
    _, failures, losses = job.tries.get(attempt.id.task_index, NO_TRIES)
    if attempt.stopping is Purpose.REQUEUE:
        again, failures, losses = True, 0, 0
    elif attempt.stopping is Purpose.CANCEL:
        again, end = False, State.CANCELLED if end in _LOSSES else end
    elif attempt.stopping is Purpose.REGROUP:
        again = True
    elif attempt.stopping is Purpose.DISBAND:
        again, end = False, State.BOOT_FAIL
    elif end in _LOSSES:
        was_ordered = attempt.stopping in (Purpose.EVICT, Purpose.PREEMPT)
        losses += not (was_ordered or outcome.store_was_away)
        again = job.requeue and losses <= cluster.max_requeues
    else:
        failures += end in OWN_FAILURES
        again = end in OWN_FAILURES and failures <= job.retries
    if job.runs_once and outcome.started_at is not None:
        again = False
    return State.PENDING if again else end, Tries(attempt.id.number, failures, losses)
