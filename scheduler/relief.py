"""Preempting for a task that is kept off its nodes by their pressure.

Nobody knows how much a pause will give back. So it is tried in rounds, one for each heartbeat and
each twice the last. If the pressure outlasts the effort, the victims resume, since they hold their
memory until they end.
"""

from dsec.scheduler import room, victims
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.decisions import Decision
from dsec.scheduler.lanes import Lane
from dsec.scheduler.model import Job, Node, Relief
from dsec.states import State

# Several heartbeats. Victims stay paused for all of it, or the pressure would come right back.
EFFORT_S = 30


def is_under_way(node: Node, now: float) -> bool:
    return node.relief is not None and now < node.relief.until


def relieve(cluster: Cluster, job: Job, lane: Lane) -> list[Decision]:
    """One node at a time."""
    now, needs = cluster.now, job.needs_of(job.ready.first)
    pressed = [node for node in lane.nodes if node.pressure and not node.catching_up]
    if any(not node.pressure and room.has_room(node, needs) for node in lane.nodes):
        return []
    under_way = [node for node in pressed if is_under_way(node, now)]
    for node in under_way or [node for node in pressed if node.relief is None]:
        relief = node.relief or Relief(until=now + EFFORT_S)
        if not relief.heard:
            break
        attempts = node.preemptable.get(room.SHARED_MEMORY, {}).values()
        running = (attempt for attempt in attempts if attempt.state is State.RUNNING)
        wanted_bytes = needs.memory_bytes * 2**relief.rounds
        decisions: list[Decision] = []
        for victim in victims.candidates(running, cluster.policy.victims_of(job.qos), now):
            decisions += victims.preempt(cluster, victim)
            wanted_bytes -= victim.needs.memory_bytes
            if wanted_bytes <= 0:
                break
        if decisions:
            node.relief = Relief(relief.until, relief.rounds + 1, heard=False)
            return decisions
    return []
