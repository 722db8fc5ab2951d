"""Whether a task can start on a node without delaying the jobs that wait for it.

The plan is the node's free room over time: each running task gives its room back at its time limit,
or never, and each waiting job takes its room as soon as it can.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate, repeat
from typing import NamedTuple

from dsec.scheduler import room
from dsec.scheduler.model import Attempt, Node
from dsec.scheduler.room import Room


class Claim(NamedTuple):
    """A job waits to start so many tasks on the node. All of them would fit, were it empty."""

    demand: Room
    tasks: int


class _Stage(NamedTuple):
    """The plan with one more claim in it."""

    claim: Claim | None
    # For each pool, what is free from each of the plan's times on.
    free: dict[str, list[int]]
    # The step from which the claim takes room.
    start: int


class Plan:
    """It holds until the node's room changes, since one pass makes much the claims of the last."""

    def __init__(self, node: Node) -> None:
        freed: dict[float, list[Room]] = {}
        for attempt in node.attempts.values():
            if (attempt.time_limit_s or attempt.stopping) and (at := _ends_by(attempt)) < math.inf:
                freed.setdefault(at, []).append(room.held_by(attempt))
        self._times = [-math.inf, *sorted(freed)]
        self._now = room.free_on(node)
        self._freed = [freed[at] for at in self._times[1:]]
        self._stages = [_Stage(None, {}, 0)]

    def admits(self, claims: Iterable[Claim], demand: Room, until: float) -> bool:
        steps = bisect_left(self._times, until)
        for number, claim in enumerate(claims, 1):
            if number == len(self._stages) or self._stages[number].claim != claim:
                self._stages[number:] = [self._take(claim, self._stages[number - 1])]
            free = self._stages[number].free
            for pool, amount in demand.items():
                if pool in free and min(free[pool][:steps]) < amount:
                    return False
        return True

    def _unclaimed(self, pool: str) -> list[int]:
        amounts = [self._now[pool]]
        for rooms in self._freed:
            amounts.append(amounts[-1] + sum(held.get(pool, 0) for held in rooms))
        return amounts

    def _take(self, claim: Claim, before: _Stage) -> _Stage:
        """Each task keeps its room for good, since others of its job or behind it will follow."""
        free = {pool: before.free.get(pool) or self._unclaimed(pool) for pool in claim.demand}
        fits = [[left // claim.demand[pool] for left in lefts] for pool, lefts in free.items()]
        # By each step, how many have started: they must fit from then on.
        backwards = accumulate(reversed(list(map(min, repeat(claim.tasks), *fits))), min)
        started = [max(count, 0) for count in backwards][::-1]
        start = started.count(0) if started[-1] else before.start
        if started[-1] < claim.tasks:
            # The next waits for a task with no time limit, which may end at any moment.
            started[start:] = [count + 1 for count in started[start:]]
        for pool, amount in claim.demand.items():
            free[pool] = [left - amount * n for left, n in zip(free[pool], started, strict=True)]
        return _Stage(claim, before.free | free, start)


def _ends_by(attempt: Attempt) -> float:
    if attempt.stopping:
        return 0
    if attempt.rest != "running":
        return math.inf
    started_at = attempt.placed_at if attempt.started_at is None else attempt.started_at
    return started_at + attempt.time_limit_s + attempt.paused_s
