"""Which attempts on one node are preempted: the lowest QoS, the fewest, and then the cheapest."""

from collections import Counter
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass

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


@dataclass(slots=True, eq=False)
class _Kind:
    """Candidates of one priority that would each free the same."""

    priority: int
    frees: Room
    # The cheapest last.
    attempts: list[Attempt]


class Candidates:
    """A choice costs the number of kinds, so a node with thousands of sandboxes is no slower."""

    def __init__(self, cheapest_first: list[Attempt], policy: Policy, now: float) -> None:
        self._now = now
        kinds: dict[object, _Kind] = {}
        for attempt in reversed(cheapest_first):
            priority, frees = policy.qos_named(attempt.job.qos).priority, freed_by(attempt)
            kind = kinds.setdefault((priority, *frees.items()), _Kind(priority, frees, []))
            kind.attempts.append(attempt)
        self._kinds = list(kinds.values())

    def choose(self, lack: Room, taken: Container[Attempt]) -> list[Attempt] | None:
        """None if all of them together would not be enough."""
        for kind in self._kinds:
            while kind.attempts and kind.attempts[-1] in taken:
                kind.attempts.pop()
        for highest in sorted({kind.priority for kind in self._kinds}):
            kinds = [kind for kind in self._kinds if kind.priority <= highest]
            if chosen := self._fewest(lack, kinds, taken):
                return chosen
        return None

    def _fewest(self, lack: Room, kinds: list[_Kind], taken: Container[Attempt]) -> list[Attempt]:
        """Greedily, and then without any that those after it made needless."""
        supply = {kind: (a for a in reversed(kind.attempts) if a not in taken) for kind in kinds}
        heads = {kind: head for kind in kinds if (head := next(supply[kind], None))}
        chosen: dict[Attempt, Room] = {}
        left = Counter(lack)

        def merit(kind: _Kind) -> tuple[float, float]:
            covers = sum(min(kind.frees.get(pool, 0) / n, 1) for pool, n in left.items() if n > 0)
            return covers, -cost_of(heads[kind], self._now)

        while +left:
            best = max(heads, key=merit, default=None)
            if best is None or not merit(best)[0]:
                return []
            chosen[heads.pop(best)] = best.frees
            room.add(left, {pool: best.frees.get(pool, 0) for pool in lack}, -1)
            if head := next(supply[best], None):
                heads[best] = head
        for attempt, frees in list(chosen.items()):
            if all(left[pool] + frees.get(pool, 0) <= 0 for pool in lack):
                room.add(left, chosen.pop(attempt))
        return list(chosen)
