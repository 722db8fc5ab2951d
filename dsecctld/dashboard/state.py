"""What the controller holds for the dashboard. It is bounded, and lost at a restart."""

import asyncio
from collections import deque
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from dsec.spec import Account, Record
from dsec.states import State

SAMPLE_S = 2
HISTORY_S = 6 * 3600


class Login(Record, frozen=True, kw_only=True):
    """Whoever asked for the link. Their rights are looked up anew for each request."""

    token_sha256: str
    # Where the kernel named them.
    account: Account | None
    expires_at: float


class Link(NamedTuple):
    user: str
    login: Login


class Sample(NamedTuple):
    at: float
    # How many tasks have ended so since the controller started.
    completed: int
    failed: int
    lost: int
    # Of the nodes that are up. The last two are shares of what they offer.
    placed: float
    cpu: float
    memory: float


@dataclass(slots=True)
class Dashboard:
    # Empty until it listens.
    url: str = ""
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)
    listener: AsyncExitStack = field(default_factory=AsyncExitStack)
    # Those that have yet to be opened, by the hash of their code.
    links: dict[bytes, Link] = field(default_factory=dict)
    samples: deque[Sample] = field(default_factory=lambda: deque(maxlen=HISTORY_S // SAMPLE_S))
    # By id and time of its end, so that a large job's tasks are counted once.
    tallies: dict[tuple[int, float], dict[State, int]] = field(default_factory=dict)
