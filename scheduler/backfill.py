"""Whether a task can start on a node without delaying the jobs that wait for it.

The plan is the node's free room over time: each running task gives its room back at its time limit,
or never, and each waiting job takes its room as soon as it can.
"""

import math
from collections import Counter
from typing import NamedTuple

from dsec.scheduler import room
from dsec.scheduler.model import Attempt, Node
from dsec.scheduler.room import Room


class Claim(NamedTuple):
    """A job waits to start so many tasks on the node. All of them would fit, were it empty."""

    demand: Room
    tasks: int


class Plan:
    def __init__(self, node: Node, claims: list[Claim]) -> None:
        self.claims = claims
        pools = {pool for claim in claims for pool in claim.demand}
        freed: dict[float, Counter[str]] = {}
        for attempt in node.attempts.values():
            if (attempt.time_limit_s or attempt.stopping) and (at := _ends_by(attempt)) < math.inf:
                room.add(freed.setdefault(at, Counter()), room.held_by(attempt))
        # The free room in each pool from each of these times on.
        self._times = [-math.inf, *sorted(freed)]
        now = room.free_on(node)
        self._free = {pool: [now[pool]] for pool in pools}
        for pool, amounts in self._free.items():
            for at in self._times[1:]:
                amounts.append(amounts[-1] + freed[at][pool])
        start = 0
        for claim in claims:
            start = self._take(claim, start)

    def _take(self, claim: Claim, previous_start: int) -> int:
        """Each task keeps its room for good, since others of its job or behind it will follow."""
        taken = [claim.tasks] * (len(self._times) + 1)
        for step in reversed(range(len(self._times))):
            fit = min(self._free[pool][step] // amount for pool, amount in claim.demand.items())
            taken[step] = max(min(fit, taken[step + 1]), 0)
        del taken[-1]
        start = taken.count(0) if taken[-1] else previous_start
        # The next of its tasks waits for one with no time limit, which may end at any moment.
        one_more = taken[-1] < claim.tasks
        for pool, amount in claim.demand.items():
            for step in range(start, len(taken)):
                self._free[pool][step] -= amount * (taken[step] + one_more)
        return start

    def admits(self, demand: Room, until: float) -> bool:
        for step, at in enumerate(self._times):
            if at >= until:
                break
            for pool, amount in demand.items():
                if pool in self._free and self._free[pool][step] < amount:
                    return False
        return True


def _ends_by(attempt: Attempt) -> float:
    if attempt.stopping:
        return 0
    if attempt.rest != "running":
        return math.inf
    started_at = attempt.placed_at if attempt.started_at is None else attempt.started_at
    return started_at + attempt.time_limit_s + attempt.paused_s
