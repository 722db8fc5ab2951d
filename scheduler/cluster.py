"""All that the scheduler knows, and the bookkeeping that events share."""

from dsec.ids import AttemptId
from dsec.scheduler.decisions import Decision, JobEnded
from dsec.scheduler.lanes import Lanes
from dsec.scheduler.model import Attempt, Job, Node


class Cluster:
    def __init__(self, max_requeues: int) -> None:
        self.max_requeues = max_requeues
        # Those with an unfinished task.
        self.jobs: dict[int, Job] = {}
        self.nodes: dict[str, Node] = {}
        self.lanes = Lanes(self.jobs, self.nodes)
        self.unfinished = 0
        # Nothing more is placed.
        self.quiesced = False

    def attach(self, attempt: Attempt) -> None:
        attempt.job.placed[attempt.id.task_index] = attempt
        attempt.node.attempts[attempt.id] = attempt
        _count(attempt, 1)

    def detach(self, attempt: Attempt) -> None:
        del attempt.job.placed[attempt.id.task_index]
        del attempt.node.attempts[attempt.id]
        _count(attempt, -1)
        if not attempt.node.has_backlog:
            attempt.node.ahead_rank = None

    def mark_started(self, attempt: Attempt, at: float) -> None:
        attempt.node.shared_starting -= attempt.needs.shared and attempt.started_at is None
        attempt.started_at = at

    def current(self, node: str, attempt_id: AttemptId) -> Attempt | None:
        """Only a task's current attempt counts, and only from the node that it was placed on."""
        return self.nodes[node].attempts.get(attempt_id)

    def wait_again(self, attempt: Attempt) -> None:
        """Queue the task of an attempt that has been detached."""
        job = attempt.job
        (job.held if attempt.held else job.ready).add(attempt.id.task_index)
        self.lanes.update(job)

    def tasks_ended(self, job: Job, count: int) -> list[Decision]:
        """Account for tasks that have been taken out of the job."""
        self.unfinished -= count
        self.lanes.update(job)
        if job.unfinished:
            return []
        del self.jobs[job.id]
        return [JobEnded(job.id)]


def _count(attempt: Attempt, times: int) -> None:
    node, needs = attempt.node, attempt.needs
    if needs.shared:
        node.shared.add(needs, times)
        node.shared_starting += times * (attempt.started_at is None)
        return
    node.used.add(needs, times)
    if attempt.short:
        node.used_short.add(needs, times)
