"""Pauses. The node says which attempts are paused; the scheduler resumes those it preempted."""

import math
from functools import partial

from dsec.link import Rest
from dsec.scheduler import ahead, relief, room
from dsec.scheduler.claims import Claims
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.decisions import Decision, Resume
from dsec.scheduler.model import Attempt, Node
from dsec.scheduler.room import Room


def on_rest(cluster: Cluster, node: str, rest: Rest) -> list[Decision]:
    attempt = cluster.current(node, rest.attempt)
    if attempt is None:
        return []
    is_preempted = rest.state == "paused" and rest.cause == "preempted"
    with cluster.changing(attempt):
        attempt.rest, attempt.pause_cause, attempt.paused_s = rest.state, rest.cause, rest.paused_s
        attempt.paused_since = rest.since
        # Any other report was sent before the node had the order.
        if attempt.ordered == "pause" and (is_preempted or rest.error):
            attempt.ordered, attempt.unpausable = None, not is_preempted
        elif attempt.ordered == "resume" and not is_preempted:
            attempt.ordered = None
    return ahead.recall(attempt.node) if rest.state == "waking" and attempt.node.ahead_jobs else []


def take_as_running(cluster: Cluster, attempt: Attempt) -> None:
    """Its node has joined again, and will say so if it is paused. An order may have been lost."""
    if attempt.rest != "running" or attempt.ordered:
        with cluster.changing(attempt):
            attempt.rest, attempt.pause_cause, attempt.ordered = "running", None, None


def resume(cluster: Cluster, priority: int, node: Node, claims: Claims) -> list[Decision]:
    """The longest paused first. The first that has no room claims it for the rest."""
    if not node.connected:
        return []
    if relief.is_under_way(node, cluster.now):
        claims.resting.add(node)
        return []
    resumed: list[Attempt] = []
    displaced = cluster.displaced[priority, node]
    before = claims.without(node, partial(_awaits_an_end, node))
    while attempt := next((a for a in displaced.values() if not a.stopping), None):
        demand = room.freed_by_preempting(room.demand_of(attempt.needs))
        if not room.copies(demand, room.free_on(node)) or not before.admit(node, demand, math.inf):
            claims.add([node], demand, len(displaced))
            break
        with cluster.changing(attempt):
            attempt.ordered = "resume"
        resumed.append(attempt)
    return [Resume(attempt) for attempt in resumed]


def _awaits_an_end(node: Node, demand: Room) -> bool:
    """Preempted tasks keep their gres and the memory that they use, and can end only if they run.

    If a job that waits for those kept the rest of the node from them, neither would ever go on.
    """
    if demand.get(room.RESERVED_MEMORY, 0) > max(node.reservable_memory_bytes, 0):
        return True
    gres = {pool for pool in demand if node.gres_used[pool]}
    return bool(gres) and any(
        attempt.displaced and not gres.isdisjoint(room.demand_of(attempt.needs))
        for attempt in node.attempts.values()
    )
