"""Which attempts on one node are preempted: the lowest QoS, the fewest, and then the cheapest."""

from collections import Counter
from collections.abc import Collection, Iterable

from dsec.scheduler import room
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.decisions import Decision, Pause
from dsec.scheduler.model import Attempt, Purpose
from dsec.scheduler.policy import Policy
from dsec.scheduler.room import Room
from dsec.scheduler.stopping import stop


def preempt(cluster: Cluster, attempt: Attempt) -> list[Decision]:
    if not attempt.job.interactive:
        return stop(attempt, Purpose.PREEMPT)
    with cluster.changing(attempt):
        attempt.ordered = "pause"
    return [Pause(attempt)]


def freed_by(attempt: Attempt) -> Room:
    """Once it has been preempted, or stopped if that is under way."""
    held = room.held_by(attempt)
    paused = attempt.job.interactive and not attempt.stopping
    return room.freed_by_preempting(held) if paused else held


def candidates(attempts: Iterable[Attempt], qos: Collection[str], now: float) -> list[Attempt]:
    """The cheapest first."""
    found = [
        attempt
        for attempt in attempts
        if attempt.job.qos in qos
        and not (attempt.stopping or attempt.preempted or attempt.unpausable)
        and (attempt.started_at is not None or not attempt.job.interactive)
    ]
    return sorted(found, key=lambda attempt: (cost_of(attempt, now), -attempt.id.task_index))


def cost_of(attempt: Attempt, now: float) -> float:
    """About how many CPU seconds are wasted. A pause wastes next to none."""
    job = attempt.job
    if job.interactive:
        return 0 if attempt.rest == "paused" else 0.001
    ran_s = 0 if attempt.started_at is None else max(now - attempt.started_at, 0)
    lost_for_good = job.runs_once or not job.requeue
    return attempt.charge / 1000 * ran_s + lost_for_good * 1e12


def choose(lack: Room, among: list[Attempt], policy: Policy) -> list[Attempt] | None:
    """None if all of them together would not be enough."""
    priorities = {attempt: policy.qos_named(attempt.job.qos).priority for attempt in among}
    for highest in sorted(set(priorities.values())):
        freed = {a: freed_by(a) for a, priority in priorities.items() if priority <= highest}
        if _covers(freed.values(), lack):
            return _fewest(lack, freed)
    return None


def _fewest(lack: Room, freed: dict[Attempt, Room]) -> list[Attempt]:
    """Greedily, and then without any that those after it made needless."""
    chosen: dict[Attempt, Room] = {}
    left = Counter(lack)

    def help_of(attempt: Attempt) -> float:
        return sum(min(freed[attempt].get(pool, 0) / amount, 1) for pool, amount in left.items())

    while left:
        best = max(freed, key=help_of)
        chosen[best] = freed.pop(best)
        left -= Counter(chosen[best])
    for attempt in list(chosen)[:-1]:
        if _covers([part for other, part in chosen.items() if other is not attempt], lack):
            del chosen[attempt]
    return list(chosen)


def _covers(parts: Collection[Room], lack: Room) -> bool:
    return all(sum(part.get(pool, 0) for part in parts) >= amount for pool, amount in lack.items())
