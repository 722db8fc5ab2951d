"""The scheduling pass: start tasks in order of priority, for as long as there is room.

A job that finds no room preempts if it may, and else claims the nodes that it could use. Jobs
behind it start there only if they can't delay it, so small tasks never starve a large one.
"""

from collections import Counter, defaultdict
from heapq import heapify, heappop, heappush
from itertools import count

from dsec.scheduler import ahead, pauses, relief, room
from dsec.scheduler.claims import Claims
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.decisions import Decision, Place
from dsec.scheduler.lanes import Lane, Queue
from dsec.scheduler.model import Job, Needs
from dsec.scheduler.preemption import Preemption
from dsec.scheduler.priority import Order, Priorities
from dsec.scheduler.quotas import Quotas
from dsec.scheduler.starting import Starter

# How many jobs of a lane may fail to start, beside the first of each queue, before the search for
# one to backfill ends. This is what bounds the cost of a pass.
BACKFILL_DEPTH = 100
# How many different needs have room kept for them in a lane. Each makes every plan dearer.
MAX_CLAIMS = 8


def place(cluster: Cluster, now: float) -> list[Decision]:
    cluster.advance(now)
    decisions = [] if cluster.quiesced else _Pass(cluster).run()
    cluster.accounts.settle(now)
    return decisions


def next_due(cluster: Cluster) -> float | None:
    """When a pass is needed even if no event comes."""
    times = cluster.begins.next(), cluster.watches.delays.next()
    return min((at for at in times if at is not None), default=None)


class _Pass:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._decisions: list[Decision] = []
        self._claims = Claims()
        self._quotas = Quotas()
        self._starter = Starter(cluster, self._claims)
        self._preemption = Preemption(cluster, self._claims, self._quotas)
        self._priorities = Priorities(cluster, cluster.now)
        self._placed_since_ranking = 0
        self._heads: list[tuple[Order, int, Job, Queue]] = []
        self._tiebreak = count()
        # How many jobs at the front of each queue have had their turn, and stay.
        self._passed: Counter[Queue] = Counter()
        self._misses: Counter[Lane] = Counter()
        self._claimed: dict[Lane, set[Needs]] = defaultdict(set)
        self._full: set[Lane] = set()
        self._displaced = sorted(cluster.displaced, key=lambda key: (key[0], key[1].name))

    def run(self) -> list[Decision]:
        for queue in self._cluster.lanes.current():
            self._push(queue)
        while self._heads:
            order, _, job, queue = heappop(self._heads)
            if job is self._head(queue):
                self._resume_down_to(-order[0])
                self._take_turn(job, queue)
        self._resume_down_to(0)
        return self._decisions

    def _head(self, queue: Queue) -> Job | None:
        passed = self._passed.get(queue, 0)
        return queue.jobs[passed] if passed < len(queue.jobs) else None

    def _push(self, queue: Queue) -> None:
        if queue.lane.nodes and (job := self._head(queue)):
            heappush(self._heads, (self._priorities.order(job), next(self._tiebreak), job, queue))

    def _resume_down_to(self, priority: int) -> None:
        while self._displaced and self._displaced[-1][0] >= priority:
            self._decisions += pauses.resume(self._cluster, *self._displaced.pop(), self._claims)

    def _take_turn(self, job: Job, queue: Queue) -> None:
        lane = queue.lane
        while job.queue is queue:
            if self._quotas.excess(job):
                self._quotas.keep(job)
                return
            attempts = [] if lane in self._full else self._starter.start(job, lane)
            if not attempts:
                self._wait(job, queue)
                return
            self._decisions += map(Place, attempts)
            if self._rank_again(len(attempts)):
                break
        self._push(queue)
        if job.queue and job.queue is not queue:  # Its next task is of a size for other nodes.
            self._push(job.queue)

    def _rank_again(self, placed: int) -> bool:
        """Often enough to share out the room that is free, and seldom enough to cost little."""
        self._placed_since_ranking += placed
        users = self._priorities.user_count
        if users < 2 or not self._heads:
            return False
        if self._placed_since_ranking < max(users, len(self._heads)) // 2:
            return False
        self._placed_since_ranking = 0
        self._priorities = Priorities(self._cluster, self._cluster.now)
        self._heads = [(self._priorities.order(head[2]), *head[1:]) for head in self._heads]
        heapify(self._heads)
        return True

    def _wait(self, job: Job, queue: Queue) -> None:
        lane = queue.lane
        is_first = lane not in self._claimed
        if is_first and lane.least.reserves_cpus:
            self._recall_for(job, lane)
        if is_first and self._starter.is_full(lane):
            self._full.add(lane)
        preempts = self._preemption.is_possible(job)
        is_served = False
        if preempts:
            decisions, is_served = self._preemption.make_room(job, lane)
            self._decisions += decisions
        if not is_served:
            if preempts and is_first and job.needs.shared:
                self._decisions += relief.relieve(self._cluster, job, lane)
            if is_first or preempts or lane not in self._full:
                self._claim(job, lane)
            if queue in self._passed:
                self._misses[lane] += 1
            else:
                self._quotas.keep(job)
        self._passed[queue] += 1
        if is_served or (
            self._misses[lane] < BACKFILL_DEPTH and (preempts or lane not in self._full)
        ):
            self._push(queue)

    def _claim(self, job: Job, lane: Lane) -> None:
        claimed = self._claimed[lane]
        wishes = {job.needs_of(job.ready.first): job.startable}
        if job.next_group:
            groups = len(job.ready) // job.group_size
            wishes = {needs: groups * tasks for needs, tasks in job.next_group.members.items()}
        for needs, tasks in wishes.items():
            if needs not in claimed and len(claimed) < MAX_CLAIMS:
                claimed.add(needs)
                # Room is not what it lacks on a node under pressure.
                nodes = [node for node in lane.nodes if not (needs.shared and node.pressure)]
                self._claims.add(nodes, room.demand_of(needs), tasks)

    def _recall_for(self, job: Job, lane: Lane) -> None:
        """Two users' short tasks take turns in the backlogs, and don't throw each other out."""
        order, is_short = self._priorities.order, ahead.depth(job) > 0
        for node in lane.nodes:
            if node.ahead_jobs and any(
                order(other) > order(job)
                and not (is_short and other.qos == job.qos and other.account is not job.account)
                for other in node.ahead_jobs
            ):
                self._decisions += ahead.recall(node)
