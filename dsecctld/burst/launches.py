"""The nodes that have been asked for, and are not yet given back."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from dsec.config.burst import Pool

_MAX_PAUSE_S = 1800


@dataclass(slots=True, eq=False, kw_only=True)
class Launch:
    node: str
    # Never used twice. It is the name of its Slurm job.
    id: str
    # As they were at its start, so that it can be stopped whatever becomes of the settings.
    pool_name: str
    pool: Pool

    # The command that starts it has returned, or an earlier controller ran that.
    is_started: bool = False
    has_joined: bool = False
    # On the monotonic clock: the last sign of life, from the node or from Slurm's queue.
    heard_at: float
    # Its time limit is near, or its pool has gone from the settings.
    is_expiring: bool = False
    # Set once, with why it goes.
    over: asyncio.Event = field(default_factory=asyncio.Event)
    cause: str = ""

    def end(self, cause: str) -> None:
        if not self.over.is_set():
            self.cause = cause
            self.over.set()


@dataclass(slots=True)
class Setback:
    """A pool whose starts fail is left alone for a while, and for longer each time."""

    cause: str
    pause_s: float
    until: float


@dataclass(slots=True)
class Bursts:
    # By node.
    launches: dict[str, Launch] = field(default_factory=dict)
    # By pool.
    setbacks: dict[str, Setback] = field(default_factory=dict)
    # For the metrics, by pool.
    starts: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)

    def note_failure(self, launch: Launch, cause: str, now: float) -> None:
        self.failures[launch.pool_name] += 1
        last = self.setbacks.get(launch.pool_name)
        # Those that fail together count once.
        if last is None or last.until <= now:
            pause_s = next_pause_s(last.pause_s if last else 0, launch.pool)
            self.setbacks[launch.pool_name] = Setback(cause, pause_s, now + pause_s)
        launch.end(cause)


def next_pause_s(last_s: float, pool: Pool) -> float:
    return min(2 * last_s or pool.poll_s, _MAX_PAUSE_S)
