"""Starting a job's next task, or its next group, during one pass."""

import math

from dsec.ids import AttemptId
from dsec.scheduler import ahead, choosing, groups, room, sharing
from dsec.scheduler.claims import Claims
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.lanes import Lane
from dsec.scheduler.layers import Marks
from dsec.scheduler.model import NO_TRIES, Attempt, Group, Job, Needs, Node


class Starter:
    def __init__(self, cluster: Cluster, claims: Claims) -> None:
        self._cluster = cluster
        self._claims = claims
        # Room only shrinks during a pass, so a node that won't do for a task won't for its like.
        self._open: dict[tuple[Lane, Needs, int], list[Node]] = {}
        self._open_ahead: dict[tuple[Lane, Needs, float], list[Node]] = {}
        # For each of those keys, the last draw's layers, its node, and the load that ends its run.
        self._runs: dict[tuple[Lane, Needs, int], tuple[Marks, Node, float]] = {}
        self._topping_up: set[Node] = set()

    def start(self, job: Job, lane: Lane) -> list[Attempt]:
        """Empty if there is no room."""
        if job.next_group:
            attempts = self._start_group(job, job.next_group, lane)
        else:
            index = job.ready.first
            needs, depth = job.needs_of(index), ahead.depth(job)
            free = self._with_room(lane, needs, job.time_limit_of(index), job.layers_of(index))
            node = free or (self._with_shortest_backlog(lane, needs, depth) if depth else None)
            if node is None:
                return []
            attempts = [self._attach(job, index, needs, node, depth > 0, ahead=free is None)]
        if attempts:
            self._cluster.lanes.update(job)
        return attempts

    def is_full(self, lane: Lane) -> bool:
        return not any(self._takes(node, lane.least) for node in lane.nodes)

    def _takes(self, node: Node, needs: Needs) -> bool:
        if needs.shared and (not sharing.takes_more(node) or node in self._claims.resting):
            return False
        return room.has_room(node, needs)

    def _with_room(self, lane: Lane, needs: Needs, time_limit_s: int, layers: Marks) -> Node | None:
        key, demand = (lane, needs, time_limit_s), room.demand_of(needs)
        until = self._cluster.now + (time_limit_s or math.inf)

        def load(node: Node) -> float | None:
            if not self._takes(node, needs) or not self._claims.admit(node, demand, until):
                return None
            return choosing.load(node, needs) - (choosing.warmth(node, layers) if layers else 0)

        if key in self._runs:
            same, node, enough = self._runs[key]
            if same == layers and (cost := load(node)) is not None and cost < enough:
                return node
        if key not in self._open:
            self._open[key] = [node for node in lane.nodes if room.has_room(node, needs)]
        nodes, random = self._open[key], self._cluster.random
        best = choosing.cheapest(nodes, load, random)
        if best and layers and len(nodes) > choosing.CHOICES:
            # A draw among many would seldom meet the few that hold them.
            warm = choosing.cheapest([n for n in nodes if layers <= n.layers], load, random)
            best = choosing.cheapest([best, warm], load, random) if warm else best
        if best and needs.shared and len(nodes) > choosing.CHOICES:
            self._runs[key] = layers, best, (load(best) or 0) + choosing.RUN
        return best

    def _with_shortest_backlog(self, lane: Lane, needs: Needs, depth: float) -> Node | None:
        """A backlog is topped up only once it is half gone, so that tasks travel in batches."""

        def backlog(node: Node) -> float | None:
            full = ahead.depth_on(node, needs, depth)
            most = full if node in self._topping_up else full / 2
            after = ahead.backlog_after(node, needs)
            return after if after <= most and not self._claims.concern(node, demand) else None

        key, demand = (lane, needs, depth), room.demand_of(needs)
        if key not in self._open_ahead:
            self._open_ahead[key] = list(lane.nodes)
        return choosing.cheapest(self._open_ahead[key], backlog, self._cluster.random)

    def _start_group(self, job: Job, group: Group, lane: Lane) -> list[Attempt]:
        """It may pass the number that a node starts at a time, or a large group never would."""
        nodes = [
            node
            for node in lane.nodes
            if not (node.pressure or node.refusing or node in self._claims.resting)
        ]
        eager = [node for node in nodes if self._takes(node, lane.least)]
        few = self._cluster.random.sample(eager, min(len(eager), choosing.CHOICES))
        for some in (few, nodes) if few else ():
            if packing := groups.pack(group.members, {n: self._claims.spare(n) for n in some}):
                tasks = [(index, job.needs_of(index)) for index in group.indices]
                return [self._attach(job, i, needs, packing[needs].pop()) for i, needs in tasks]
        return []

    def _attach(
        self,
        job: Job,
        index: int,
        needs: Needs,
        node: Node,
        short: bool = False,
        *,
        ahead: bool = False,
    ) -> Attempt:
        attempt = Attempt(
            id=AttemptId(job.id, index, job.tries.get(index, NO_TRIES).attempts + 1),
            job=job,
            node=node,
            incarnation=node.incarnation,
            needs=needs,
            time_limit_s=job.time_limit_of(index),
            placed_at=self._cluster.now,
            short=short,
            ahead=ahead,
        )
        if ahead:
            self._topping_up.add(node)
            node.ahead_jobs.add(job)
        job.ready.discard(index)
        self._cluster.attach(attempt)
        return attempt
