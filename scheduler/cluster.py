"""All that the scheduler knows, and the bookkeeping that events share."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from random import Random

from dsec.ids import AttemptId
from dsec.indices import IndexSet
from dsec.scheduler import room
from dsec.scheduler.accounts import Accounts
from dsec.scheduler.alarms import Alarms
from dsec.scheduler.decisions import Decision, JobEnded
from dsec.scheduler.lanes import Lanes
from dsec.scheduler.model import Attempt, Job, Node
from dsec.scheduler.policy import Policy
from dsec.scheduler.priority import rank_of
from dsec.scheduler.watches import Watches


class Cluster:
    def __init__(self, max_requeues: int, policy: Policy | None = None) -> None:
        self.max_requeues = max_requeues
        self.policy = policy = policy or Policy()
        self.random = Random(policy.seed)
        # The time of the latest pass.
        self.now = 0.0
        # Those with an unfinished task.
        self.jobs: dict[int, Job] = {}
        self.nodes: dict[str, Node] = {}
        self.accounts = Accounts(policy.half_life_s)
        self.lanes = Lanes(self.nodes)
        self.watches = Watches(self.jobs, self.lanes)
        # The jobs that others depend on, by id.
        self.targets = self.watches.targets
        self.begins: Alarms[Job] = Alarms()
        # For each QoS that another preempts, how many attempts it has.
        self.preemptable = Counter({v: 0 for qos in policy.qos for v in policy.victims_of(qos)})
        # Preempted attempts that wait for their room, by their QoS's priority and their node.
        self.displaced: dict[tuple[int, Node], dict[AttemptId, Attempt]] = {}
        self.unfinished = 0
        # Nothing more is placed.
        self.quiesced = False

    def enter(self, job: Job, attempts: list[Attempt], ended: Iterable[Job]) -> None:
        self.jobs[job.id] = job
        self.accounts.enter(job)
        job.rank = rank_of(job, self.policy)
        job.early = job.begin_at > self.now
        if job.early:
            self.begins.set(job, job.begin_at)
        job.next_group, job.members_up = None, Counter() if job.group_size > 1 else None
        for attempt in attempts:
            self.attach(attempt)
        self.watches.enter(job, ended, self.now)
        self.lanes.update(job)

    def leave(self, job: Job) -> None:
        del self.jobs[job.id]
        self.accounts.leave(job)
        self.begins.clear(job)
        self.watches.leave(job)
        self.lanes.remove(job)

    def advance(self, now: float) -> None:
        """Catch up with the time, and with what events have left for the next pass."""
        self.now = now
        for job in self.begins.pop_due(now):
            job.early = False
            self.lanes.update(job)
        self.watches.settle(now)

    def attach(self, attempt: Attempt) -> None:
        attempt.job.placed[attempt.id.task_index] = attempt
        attempt.node.attempts[attempt.id] = attempt
        attempt.charge = _charge(attempt)
        self._count(attempt, 1)
        self.watches.touch(attempt.job)

    def detach(self, attempt: Attempt) -> None:
        node = attempt.node
        del attempt.job.placed[attempt.id.task_index]
        del node.attempts[attempt.id]
        self._count(attempt, -1)
        self.watches.touch(attempt.job, attempt.id.task_index)
        if node.ahead_jobs and not node.has_backlog:
            node.ahead_jobs.clear()

    @contextmanager
    def changing(self, attempt: Attempt) -> Iterator[None]:
        """For any change to what the attempt holds."""
        self._count(attempt, -1)
        yield
        self._count(attempt, 1)

    def mark_started(self, attempt: Attempt, at: float) -> None:
        attempt.node.shared_starting -= attempt.needs.shared and _is_starting(attempt)
        attempt.node.plan = None
        attempt.started_at = at
        attempt.job.begun_at = max(attempt.job.begun_at, at)
        self.watches.touch(attempt.job, attempt.id.task_index)

    def current(self, node: str, attempt_id: AttemptId) -> Attempt | None:
        """Only a task's current attempt counts, and only from the node that it was placed on."""
        return self.nodes[node].attempts.get(attempt_id)

    def placed(self, job_id: int, index: int) -> Attempt | None:
        job = self.jobs.get(job_id)
        return job.placed.get(index) if job else None

    def wait_again(self, attempt: Attempt) -> None:
        """Queue the task of an attempt that has been detached."""
        job, index = attempt.job, attempt.id.task_index
        unmet = job.gate is not None and index in job.gate.unmet
        (job.held if attempt.held else job.blocked if unmet else job.ready).add(index)
        self.lanes.update(job)

    def end_unstarted(self, job: Job, indices: IndexSet) -> list[Decision]:
        """Account for tasks that have been taken out of the job, with no attempt under way."""
        job.unbuilt -= indices
        job.failed |= indices
        job.begun_at = math.inf
        job.tries = {index: tries for index, tries in job.tries.items() if index not in indices}
        self.watches.touch_many(job, indices)
        return self.tasks_ended(job, len(indices))

    def tasks_ended(self, job: Job, count: int) -> list[Decision]:
        self.unfinished -= count
        if job.unfinished:
            self.lanes.update(job)
            return []
        self.leave(job)
        return [JobEnded(job.id)]

    def _count(self, attempt: Attempt, times: int) -> None:
        job, node, needs = attempt.job, attempt.node, attempt.needs
        node.plan = None
        self.accounts.count(attempt, times)
        if attempt.holds_cpus:
            (node.used if needs.reserves_cpus else node.shared).cpu_millis += (
                times * needs.cpu_millis
            )
        if needs.shared:
            node.shared.memory_bytes += 0 if attempt.displaced else times * needs.memory_bytes
            node.shared_count += times
            node.shared_starting += times * _is_starting(attempt)
            if job.members_up is not None and attempt.up_at is not None:
                job.members_up[attempt.id.task_index // job.group_size] += times
        else:
            node.used.memory_bytes += times * needs.memory_bytes
        if attempt.short:
            node.used_short.cpu_millis += times * needs.cpu_millis * attempt.holds_cpus
            node.used_short.memory_bytes += times * needs.memory_bytes
        if needs.gres:
            room.add(node.gres_used, room.gres_of(needs.gres, needs.gpu_millis), times)
        if attempt.stopping or attempt.ordered == "pause":
            _index(node.leaving, attempt, times)
        if job.qos in self.preemptable:
            self.preemptable[job.qos] += times
            for pool in room.demand_of(needs):
                _index(node.preemptable.setdefault(pool, {}), attempt, times)
        if attempt.pause_cause and attempt.displaced:
            key = self.policy.qos_named(job.qos).priority, node
            _index(self.displaced.setdefault(key, {}), attempt, times)
            if not self.displaced[key]:
                del self.displaced[key]


def _index(attempts: dict[AttemptId, Attempt], attempt: Attempt, times: int) -> None:
    if times > 0:
        attempts[attempt.id] = attempt
    else:
        del attempts[attempt.id]


def _is_starting(attempt: Attempt) -> bool:
    return attempt.started_at is None and attempt.up_at is None


def _charge(attempt: Attempt) -> int:
    """The part of the node that it keeps from others, by CPUs or by memory, as CPUs."""
    needs, offer = attempt.needs, attempt.node.offer
    cpu_millis, memory_bytes = needs.capacity(offer)
    part = max(needs.cpu_millis / cpu_millis, needs.memory_bytes / memory_bytes)
    return round(part * offer.cpu_millis) or 1
