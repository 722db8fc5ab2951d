"""The jobs that have a task to start, grouped so that a pass need look at few of them.

A lane is the nodes that could run a task, and the kind of room that it takes there. A queue is one
user's jobs of one QoS in one lane, in an order that never changes. A pass merges the queues, and
leaves a lane once it is full. Jobs that could not run as things stand are in the lane of no nodes,
where they are in nobody's way.
"""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from weakref import WeakValueDictionary

from dsec.scheduler.accounts import Account
from dsec.scheduler.groups import could_ever_fit, ready_groups
from dsec.scheduler.model import Job, Needs, Node
from dsec.scheduler.quotas import wanted_by

# Rows may each ask for another size, so what is remembered about sizes needs a bound.
_MAX_KNOWN_NEEDS = 4096
_RANK = attrgetter("rank")


@dataclass(eq=False)
class Lane:
    names: frozenset[str]
    # The least that a task of its kind can ask for.
    least: Needs
    # Those that are usable, by name.
    nodes: list[Node] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Queue:
    lane: Lane
    account: Account
    qos: str
    jobs: deque[Job] = field(default_factory=deque)


class Lanes:
    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes
        self._queues: dict[tuple[Lane, Account, str], Queue] = {}
        self._lanes: WeakValueDictionary[tuple[frozenset[str], Needs], Lane] = WeakValueDictionary()
        self._known: dict[Needs, Lane] = {}
        # Whether these fit depends on which nodes are usable.
        self._known_groups: dict[frozenset[tuple[Needs, int]], Lane] = {}
        self._groups: dict[Job, None] = {}
        self._nodes_changed = self._regroup = False

    def nodes_changed(self) -> None:
        """A node has become usable, or has ceased to be."""
        self._nodes_changed = True

    def regroup(self) -> None:
        """Any job's lane may have changed. It is done when next needed, once for many changes."""
        self._regroup = True

    def update(self, job: Job) -> None:
        """Call after any change to the job's tasks."""
        if job.group_size > 1:
            job.next_group = next(ready_groups(job), None)
        lane = self.lane_of(job)
        if lane is (job.queue and job.queue.lane):
            return
        self.remove(job)
        if lane is None:
            return
        key = lane, job.account, job.qos
        job.queue = self._queues.get(key) or self._queues.setdefault(key, Queue(*key))
        job.queue.jobs.insert(_position(job.queue.jobs, job), job)
        if job.next_group:
            self._groups[job] = None

    def remove(self, job: Job) -> None:
        if queue := job.queue:
            del queue.jobs[_position(queue.jobs, job)]
            if not queue.jobs:
                del self._queues[queue.lane, queue.account, queue.qos]
            job.queue = None
            self._groups.pop(job, None)

    def current(self) -> Iterable[Queue]:
        jobs: list[Job] = []
        if self._nodes_changed:
            for lane in self._lanes.values():
                lane.nodes = self._usable(lane.names)
            jobs = list(self._groups)
        if self._regroup:
            self._known.clear()
            jobs = [job for queue in self._queues.values() for job in queue.jobs]
        if self._nodes_changed or self._regroup:
            self._known_groups.clear()
        self._nodes_changed = self._regroup = False
        for job in jobs:
            self.update(job)
        return self._queues.values()

    def lane_of(self, job: Job) -> Lane | None:
        if not job.ready or job.throttled or job.early or job.obstacle:
            return None
        if job.group_size > 1 and job.next_group is None:
            return None
        if job.account.limited and job.account.beyond_quota(wanted_by(job)):
            return self._lane(frozenset(), job.needs)
        if job.next_group:
            return self._lane_for_group(job.next_group.members, job.needs)
        return self._lane_for(job.needs_of(job.ready.first))

    def _lane_for_group(self, members: Counter[Needs], kind: Needs) -> Lane:
        key = frozenset(members.items())
        if key not in self._known_groups:
            if len(self._known_groups) >= _MAX_KNOWN_NEEDS:
                self._known_groups.clear()
            sizes = members if could_ever_fit(members, self._usable(self._nodes)) else ()
            names = frozenset(name for needs in sizes for name in self._lane_for(needs).names)
            self._known_groups[key] = self._lane(names, kind)
        return self._known_groups[key]

    def _lane_for(self, needs: Needs) -> Lane:
        lane = self._known.get(needs)
        if lane is None:
            if len(self._known) >= _MAX_KNOWN_NEEDS:
                self._known.clear()
            names = frozenset(
                name
                for name, node in self._nodes.items()
                if needs.allows(name, node.offer) and needs.fits(node.offer)
            )
            lane = self._known[needs] = self._lane(names, needs)
        return lane

    def _lane(self, names: frozenset[str], needs: Needs) -> Lane:
        least = Needs(1, 1, shared=needs.shared, latency_sensitive=needs.reserves_cpus)
        lane = self._lanes.get((names, least))
        if lane is None:
            lane = self._lanes[names, least] = Lane(names, least, self._usable(names))
        return lane

    def _usable(self, names: Iterable[str]) -> list[Node]:
        return [self._nodes[name] for name in sorted(names) if self._nodes[name].usable]


def _position(jobs: deque[Job], job: Job) -> int:
    """Jobs come and go near the ends, where a deque is quick. Its middle is slow to reach."""
    if not jobs or jobs[-1].rank < job.rank:
        return len(jobs)
    end = 1
    while end < len(jobs) and jobs[end].rank < job.rank:
        end *= 2
    return bisect_left(jobs, job.rank, end // 2, min(end, len(jobs)), key=_RANK)
