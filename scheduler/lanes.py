"""The jobs that have a task to start, in order, grouped by the nodes that could run that task.

When the first job of a lane can't start, none behind it may, so a pass never looks at them. Jobs
that no usable node could run are in the lane of no nodes, where they are in nobody's way.
Tasks that reserve and tasks that don't wait for different room, so they never share a lane.
"""

from bisect import bisect_left, insort
from collections.abc import Mapping

from dsec.scheduler.model import Job, Lane, Needs, Node, Rank

# Rows may each ask for another size, so what is remembered about sizes needs a bound.
_MAX_KNOWN_NEEDS = 4096


class Lanes:
    def __init__(self, jobs: Mapping[int, Job], nodes: Mapping[str, Node]) -> None:
        self._jobs = jobs
        self._nodes = nodes
        self._ranks: dict[Lane, list[Rank]] = {}
        self._known: dict[Needs, Lane] = {}
        self._stale = False

    def nodes_changed(self) -> None:
        """Jobs are regrouped when next needed, once for any number of changes."""
        self._stale = True

    def update(self, job: Job) -> None:
        """Call after any change to the job's tasks."""
        lane = self._lane_of(job)
        if lane == job.lane:
            return
        if job.lane is not None:
            ranks = self._ranks[job.lane]
            del ranks[bisect_left(ranks, job.rank)]
            if not ranks:
                del self._ranks[job.lane]
        if lane is not None:
            insort(self._ranks.setdefault(lane, []), job.rank)
        job.lane = lane

    def current(self) -> Mapping[Lane, list[Rank]]:
        if self._stale:
            self._stale = False
            self._known.clear()
            ranks = sorted(rank for lane in self._ranks.values() for rank in lane)
            self._ranks.clear()
            for _, job_id in ranks:
                job = self._jobs[job_id]
                job.lane = None
                self.update(job)
        return self._ranks

    def _lane_of(self, job: Job) -> Lane | None:
        if not job.ready or job.throttled:
            return None
        needs = job.needs_of(job.ready.first)
        lane = self._known.get(needs)
        if lane is None:
            if len(self._known) >= _MAX_KNOWN_NEEDS:
                self._known.clear()
            nodes = frozenset(
                name
                for name, node in self._nodes.items()
                if node.usable and needs.allows(name, node.offer) and needs.fits(node.offer)
            )
            lane = self._known[needs] = Lane(nodes, needs.shared)
        return lane
