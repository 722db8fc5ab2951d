"""All that an open client holds on one event loop: its connections, and what shares them."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, Protocol
from weakref import WeakSet

from dsec import api
from dsec.errors import DSecError
from libdsec.control.creation import Creator
from libdsec.control.readiness import Readiness
from libdsec.control.tasks import TaskKey, Tasks
from libdsec.stacks.threaded import StackSender
from libdsec.transport.asynchronous import AsyncConnection
from libdsec.transport.endpoint import Endpoint
from libdsec.transport.node import NodeConnection

_ROUND_S = 1.0

# Holds those of a client that was dropped, until their loop ends. In a forked child it also holds
# the parent's, which the child must not close.
_unclosed: "set[Connections]" = set()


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
        self.stacks = StackSender(endpoint)
        self.creator = Creator(self.controller, self.tasks, self.readiness, self.stacks)
        # They end before anything that they use is closed.
        self.helpers: set[asyncio.Task[None]] = set()
        self._nodes: dict[str, NodeConnection] = {}
        self._followers: WeakSet[Follower] = WeakSet()
        self._rounds = self.loop.create_task(self._make_rounds())
        self._closer: Any = self._close_with_the_loop()
        self._is_closing = False
        _unclosed.add(self)

    async def aclose(self) -> None:
        if self._is_closing:
            return
        self._is_closing = True
        try:
            for helper in self.helpers:
                helper.cancel()
            await asyncio.gather(*self.helpers, return_exceptions=True)
            await self.creator.aclose()  # Early, since it withdraws what still waits.
        finally:
            _unclosed.discard(self)
            self._rounds.cancel()
            await asyncio.wait([self._rounds])
            for node in list(self._nodes.values()):
                await node.aclose()
            await self.stacks.aclose()
            await self.readiness.aclose()
            await self.tasks.aclose()
            await self.controller.aclose()
            if not self._closer.ag_running:
                await self._closer.aclose()

    def node(self, url: str) -> NodeConnection:
        if url not in self._nodes:
            self._nodes[url] = NodeConnection(url)
        return self._nodes[url]

    def follow(self, follower: Follower) -> None:
        self._followers.add(follower)
        if self._rounds.done() and not self._is_closing:  # Someone cancelled every task.
            self._rounds = self.loop.create_task(self._make_rounds())

    async def _close_with_the_loop(self) -> AsyncGenerator[None]:
        """For a client that is never closed: a loop ends its generators after all of its tasks."""
        try:
            while True:
                yield
        finally:
            await self.aclose()

    async def _make_rounds(self) -> None:
        await anext(self._closer)
        while True:
            await asyncio.sleep(_ROUND_S)
            now = time.monotonic()
            await asyncio.gather(*(self._tell(f) for f in self._followers if f.wants_news(now)))

    async def _tell(self, follower: Follower) -> None:
        with suppress(DSecError):  # Calls go on while the controller is away.
            follower.hear(await self.tasks.look_up(follower.task))


async def close_all() -> None:
    """Close those of the running loop."""
    here = [each for each in list(_unclosed) if each.loop is asyncio.get_running_loop()]
    await asyncio.gather(*(each.aclose() for each in here))
