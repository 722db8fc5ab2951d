"""A group from its placement until every member is up. Only then does a client see any of them.

If one drops out before that, the others give their room back. Two groups that each held a part of
the room could otherwise wait for each other for ever.
"""

from msgspec.structs import replace

from dsec.indices import IndexSet
from dsec.link import Outcome
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.decisions import Decision, FailWaiting, RecordStart
from dsec.scheduler.groups import group_of
from dsec.scheduler.model import Attempt, Purpose
from dsec.scheduler.stopping import stop
from dsec.states import PLATFORM_FAILURES, State

DISBANDED = "another sandbox of its group could not start"


def on_up(cluster: Cluster, attempt: Attempt, at: float) -> list[Decision]:
    job = attempt.job
    with cluster.changing(attempt):
        attempt.up_at = at
    assert job.members_up is not None
    if job.members_up[attempt.id.task_index // job.group_size] < job.group_size:
        return []
    members = _placed_members(attempt)
    if any(member.stopping for member in members):
        return []
    for member in members:
        cluster.mark_started(member, member.up_at or at)
        member.start_unrecorded = True
    return [RecordStart(member) for member in members]


def outcome_of(attempt: Attempt, outcome: Outcome) -> Outcome:
    """Nobody could reach it, so it had no start, and no end of its own."""
    outcome = replace(outcome, started_at=None)
    if attempt.stopping is Purpose.DISBAND:
        return replace(outcome, state=State.BOOT_FAIL, reason=DISBANDED)
    if attempt.stopping is Purpose.REGROUP:
        return replace(outcome, state=State.PREEMPTED, reason="its group starts afresh")
    if outcome.state in PLATFORM_FAILURES or (
        attempt.stopping and outcome.state is State.CANCELLED
    ):
        return outcome
    reason = f"it ended as {outcome.state} before the rest of its group had started"
    return replace(outcome, state=State.BOOT_FAIL, reason=reason)


def on_left(cluster: Cluster, attempt: Attempt, state: State) -> list[Decision]:
    """The attempt has been detached, and its task is in `state`."""
    job = attempt.job
    if not attempt.forming or attempt.stopping in (Purpose.CANCEL, Purpose.DISBAND):
        return []
    if attempt.stopping and not state.is_final:  # The others are being stopped as well.
        return []
    purpose = Purpose.DISBAND if state.is_final else Purpose.REGROUP
    decisions = [d for other in _placed_members(attempt) for d in stop(other, purpose)]
    if state.is_final and (waiting := job.take(IndexSet(group_of(job, attempt.id.task_index)))):
        decisions += [FailWaiting(job.id, waiting, DISBANDED), *cluster.end_unstarted(job, waiting)]
    return decisions


def _placed_members(attempt: Attempt) -> list[Attempt]:
    job = attempt.job
    return [job.placed[i] for i in group_of(job, attempt.id.task_index) if i in job.placed]
