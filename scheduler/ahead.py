"""Placing short tasks beyond a node's free room, so that it never waits for the controller.

A round trip with a commit takes as long as a short task. So a node gets a backlog of them, starts
each as room frees, and hands back any that waited too long.
"""

from dsec.link import Outcome
from dsec.scheduler.decisions import Decision, Recall
from dsec.scheduler.model import Job, Needs, Node

# A task is short if it takes less than this.
SHORT_S = 0.2
# A backlog is about this much work. Half of it must outlast the way of a report and its answer.
_BACKLOG_S = 0.4
# So many short tasks in a row, and the job's next ones are taken to be short as well.
PROOF_TASKS = 3
# A sandbox costs time that its script doesn't show, so tiny times are not taken at their word.
MAX_PER_SLOT = 64
# However many CPUs a node has, one thread starts its tasks, at a millisecond each.
MAX_PER_NODE = 512
# How far the newest task moves the estimate.
_WEIGHT = 0.25


def observe(job: Job, outcome: Outcome) -> None:
    if outcome.started_at is None or not 0 <= outcome.ended_at - outcome.started_at < SHORT_S:
        job.short_streak = 0
        return
    weight = _WEIGHT if job.short_streak else 1
    job.task_s += weight * (outcome.ended_at - outcome.started_at - job.task_s)
    job.short_streak += 1


def depth(job: Job) -> float:
    """How many of its tasks may wait behind each that runs."""
    # A lost node would fail the whole backlog of a job that may not be requeued.
    if job.short_streak < PROOF_TASKS or not job.requeue or job.needs.shared or job.needs.gres:
        return 0
    return _BACKLOG_S / max(job.task_s, _BACKLOG_S / MAX_PER_SLOT)


def depth_on(node: Node, needs: Needs, wanted: float) -> float:
    """No more than would put `MAX_PER_NODE` tasks behind all of its CPUs."""
    return min(wanted, MAX_PER_NODE * needs.cpu_millis / max(node.offer.cpu_millis, 1))


def backlog_after(node: Node, needs: Needs) -> float:
    """With one more such task, how many would wait behind each short one that runs there.

    Only the room that long tasks leave counts, since only that will free soon.
    """
    used, short, offer = node.used, node.used_short, node.offer
    slots = min(
        (offer.cpu_millis - used.cpu_millis + short.cpu_millis) // needs.cpu_millis,
        (node.reservable_memory_bytes - used.memory_bytes + short.memory_bytes)
        // needs.memory_bytes,
    )
    if slots <= 0:
        return float("inf")
    tasks = max(short.cpu_millis / needs.cpu_millis, short.memory_bytes / needs.memory_bytes)
    return (tasks + 1) / slots - 1


def recall(node: Node) -> list[Decision]:
    node.ahead_jobs.clear()
    return [Recall(node.name)] if node.has_backlog else []
