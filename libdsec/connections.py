"""All that an open client holds on one event loop: its connections, and what shares them."""

import asyncio
import os
import time
from contextlib import suppress
from typing import Protocol
from weakref import WeakSet

from dsec import api
from dsec.errors import DSecError
from libdsec.control.creation import Creator
from libdsec.control.readiness import Readiness
from libdsec.control.tasks import TaskKey, Tasks
from libdsec.transport.asynchronous import AsyncConnection
from libdsec.transport.endpoint import Endpoint
from libdsec.transport.node import NodeConnection

_ROUND_S = 1.0


class Follower(Protocol):
    """Wants to hear from the controller now and then: of its task's end, or of a new ticket."""

    task: TaskKey

    def wants_news(self, now: float) -> bool: ...

    def hear(self, info: api.SandboxInfo) -> None: ...


class Connections:
    def __init__(self, endpoint: Endpoint) -> None:
        self.loop = asyncio.get_running_loop()
        self.pid = os.getpid()
        self.controller = AsyncConnection(endpoint)
        self.tasks = Tasks(self.controller)
        self.readiness = Readiness(self.controller)
        self.creator = Creator(self.controller, self.tasks, self.readiness)
        self._nodes: dict[str, NodeConnection] = {}
        self._followers: WeakSet[Follower] = WeakSet()
        self._rounds: asyncio.Task[None] | None = None

    async def aclose(self) -> None:
        try:
            await self.creator.aclose()  # First, since it withdraws what still waits.
        finally:
            if self._rounds:
                self._rounds.cancel()
                await asyncio.wait([self._rounds])
            for node in list(self._nodes.values()):
                await node.aclose()
            await self.readiness.aclose()
            await self.tasks.aclose()
            await self.controller.aclose()

    def node(self, url: str) -> NodeConnection:
        if url not in self._nodes:
            self._nodes[url] = NodeConnection(url)
        return self._nodes[url]

    def follow(self, follower: Follower) -> None:
        self._followers.add(follower)
        if self._rounds is None:
            self._rounds = self.loop.create_task(self._make_rounds())

    async def _make_rounds(self) -> None:
        while True:
            await asyncio.sleep(_ROUND_S)
            now = time.monotonic()
            await asyncio.gather(*(self._tell(f) for f in self._followers if f.wants_news(now)))

    async def _tell(self, follower: Follower) -> None:
        with suppress(DSecError):  # Calls go on while the controller is away.
            follower.hear(await self.tasks.look_up(follower.task))
