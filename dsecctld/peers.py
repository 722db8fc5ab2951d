"""A node as the controller talks to it: its daemon, and the connection of the moment."""

import asyncio
import hmac
from collections import deque
from dataclasses import dataclass, field
from functools import lru_cache

from dsec import link
from dsec.ids import AttemptId

_NO_HEARTBEAT = link.Heartbeat(load=0)


class Outbox:
    """The orders for one connection. They end with it: the next `Hello` shows what is missing."""

    def __init__(self) -> None:
        # Each with the most bytes that its manifest row or spec may have, or zero for neither.
        self.orders: deque[tuple[link.Order, int]] = deque()
        self.has_orders = asyncio.Event()
        self.closed = asyncio.Event()
        # The jobs for which a `DefineJob` holds.
        self.defined: set[int] = set()
        # The answers that requests wait for, by attempt and by whether it is to be paused.
        self._rests: dict[tuple[AttemptId, bool], asyncio.Future[link.Rest | None]] = {}

    def put(self, order: link.Order, row_bytes: int = 0) -> None:
        self.orders.append((order, row_bytes))
        self.has_orders.set()

    def expect_rest(self, attempt: AttemptId, *, paused: bool) -> asyncio.Future[link.Rest | None]:
        """The answer to a user's `Pause` or `Resume`, or None if the connection ends first."""
        return self._rests.setdefault((attempt, paused), asyncio.Future())

    def on_rest(self, rest: link.Rest) -> None:
        """One that the node sent by itself may cross the order, and does not always answer it."""
        for paused in (True, False):
            done = (rest.state == "paused") == paused and not (paused and rest.cause == "idle")
            if (done or rest.error) and (answer := self._rests.pop((rest.attempt, paused), None)):
                answer.set_result(rest)

    def close(self) -> None:
        self.closed.set()
        while self._rests:
            self._rests.popitem()[1].set_result(None)


@dataclass(slots=True, kw_only=True)
class Peer:
    drain_reason: str = ""
    # How a pool's node stands, unless it simply serves.
    burst_note: str = ""
    # The latest since the controller started, without its attempts.
    hello: link.Hello | None = None
    # Where it serves its sandboxes, as of the latest `Hello` ever.
    unix_url: str = ""
    tcp_url: str = ""
    outbox: Outbox | None = None
    # It is connected, and has said how each of its attempts stands.
    caught_up: asyncio.Event = field(default_factory=asyncio.Event)
    # The latest, without its layers.
    heartbeat: link.Heartbeat = _NO_HEARTBEAT
    # Rounds of the watchdog since the node was last heard.
    silent_rounds: int = 0
    # Other daemons that claimed this name, by incarnation and pid.
    rivals: deque[tuple[str, int]] = field(default_factory=lambda: deque(maxlen=64))

    @property
    def fingerprint(self) -> str:
        """Of its enrolment. Empty for a node on the controller's host."""
        return "" if self.unix_url else self.tcp_url.partition("#")[2]


@lru_cache(maxsize=4096)
def ticket_key(secret: bytes, node: str, fingerprint: str) -> bytes:
    """Each enrolment has its own, so no node can make a ticket for another, or its successor."""
    return hmac.digest(secret, f"ticket {node} {fingerprint}".encode(), "sha256")
