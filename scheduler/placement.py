"""The scheduling pass: start tasks in order of rank, for as long as there is room.

A job that has to wait for room closes the nodes that it could use to every job of its kind behind
it, so small tasks never starve a large one. The kinds are those that reserve and those that don't.
"""

from heapq import heapify, heappop, heappush

from dsec.ids import AttemptId
from dsec.scheduler import ahead, sharing
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.decisions import Decision, Place
from dsec.scheduler.model import NO_TRIES, Attempt, Job, Needs, Node


def place(cluster: Cluster) -> list[Decision]:
    if cluster.quiesced:
        return []
    decisions: list[Decision] = []
    closed: dict[bool, set[str]] = {False: set(), True: set()}
    topping_up: set[Node] = set()
    lanes = cluster.lanes.current()
    heads = [(ranks[0], lane) for lane, ranks in lanes.items() if lane.nodes]
    heapify(heads)
    while heads:
        rank, lane = heappop(heads)
        if lane not in lanes or lanes[lane][0] != rank:
            continue
        job = cluster.jobs[rank[1]]
        nodes = [cluster.nodes[name] for name in sorted(lane.nodes - closed[lane.shared])]
        while job.lane == lane and (attempt := _place_next(cluster, job, nodes, topping_up)):
            decisions.append(Place(attempt))
        if job.lane == lane:
            closed[lane.shared] |= lane.nodes
            for node in () if lane.shared else nodes:
                if node.ahead_rank is not None and node.ahead_rank > rank:
                    decisions += ahead.recall(node)
            continue
        if lane in lanes:
            heappush(heads, (lanes[lane][0], lane))
        if job.lane and job.lane.nodes:  # Its next task has a size that other nodes could run.
            heappush(heads, (rank, job.lane))
    return decisions


def _place_next(
    cluster: Cluster, job: Job, nodes: list[Node], topping_up: set[Node]
) -> Attempt | None:
    index = job.ready.first
    needs = job.needs_of(index)
    depth = ahead.depth(job)
    free = (sharing.least_loaded_with_room if needs.shared else _emptiest_with_room)(nodes, needs)
    node = free or (_shortest_backlog(nodes, needs, depth, topping_up) if depth else None)
    if node is None:
        return None
    attempt = Attempt(
        id=AttemptId(job.id, index, job.tries.get(index, NO_TRIES).attempts + 1),
        job=job,
        node=node,
        incarnation=node.incarnation,
        needs=needs,
        short=depth > 0,
        ahead=free is None,
    )
    if attempt.ahead:
        topping_up.add(node)
        node.ahead_rank = max(node.ahead_rank or job.rank, job.rank)
    job.ready.discard(index)
    cluster.attach(attempt)
    cluster.lanes.update(job)
    return attempt


def _emptiest_with_room(nodes: list[Node], needs: Needs) -> Node | None:
    with_room = [
        node
        for node in nodes
        if node.used.cpu_millis + needs.cpu_millis <= node.offer.cpu_millis
        and node.used.memory_bytes + needs.memory_bytes <= node.reservable_memory_bytes
    ]
    return min(with_room, key=lambda n: n.used.cpu_millis / n.offer.cpu_millis, default=None)


def _shortest_backlog(
    nodes: list[Node], needs: Needs, depth: float, topping_up: set[Node]
) -> Node | None:
    """A backlog is topped up only once it is half gone, so that tasks travel in batches."""
    best, shortest = None, float("inf")
    for node in nodes:
        backlog = ahead.backlog_after(node, needs)
        if backlog < shortest and backlog <= (depth if node in topping_up else max(depth / 2, 1)):
            best, shortest = node, backlog
    return best
