"""A node as the controller talks to it: its daemon, and the connection of the moment."""

import asyncio
import hmac
from collections import deque
from dataclasses import dataclass, field

from dsec import link


class Outbox:
    """The orders for one connection. They end with it: the next `Hello` shows what is missing."""

    def __init__(self) -> None:
        # Each with the most bytes that its manifest row or spec may have, or zero for neither.
        self.orders: deque[tuple[link.Order, int]] = deque()
        self.has_orders = asyncio.Event()
        self.closed = asyncio.Event()
        # The jobs for which a `DefineJob` holds.
        self.defined: set[int] = set()

    def put(self, order: link.Order, row_bytes: int = 0) -> None:
        self.orders.append((order, row_bytes))
        self.has_orders.set()


@dataclass(slots=True, kw_only=True)
class Peer:
    drain_reason: str = ""
    # The latest since the controller started, without its attempts.
    hello: link.Hello | None = None
    # Where it serves its sandboxes, as of the latest `Hello` ever.
    unix_url: str = ""
    tcp_url: str = ""
    outbox: Outbox | None = None
    load: float = 0.0
    # Rounds of the watchdog since the node was last heard.
    silent_rounds: int = 0
    # Other daemons that claimed this name, by incarnation and pid.
    rivals: deque[tuple[str, int]] = field(default_factory=lambda: deque(maxlen=64))


def ticket_key(secret: bytes, node: str) -> bytes:
    """Each node has its own, so none can make a ticket for another."""
    return hmac.digest(secret, f"ticket {node}".encode(), "sha256")
