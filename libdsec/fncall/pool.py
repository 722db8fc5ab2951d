"""One pool, as a client sees it: finds its workers, adds more while calls wait, and picks a node.

The workers are interactive tasks with a label, so a user's clients share them. A node gives each
call to its oldest free worker, and those that are not needed stop for idleness.
"""

import asyncio
import hashlib
import random
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from dsec import api, calls
from dsec.errors import (
    DSecError,
    InvalidRequest,
    NotFound,
    Overloaded,
    SandboxEnded,
    Starved,
    Unavailable,
)
from dsec.spec import HOST_IMAGE, POOL_LABEL, InteractiveSpec
from dsec.stacks import FOLDER_PREFIX
from dsec.states import State
from libdsec.connections import Connections
from libdsec.run_args import encode_spec
from libdsec.sandbox.channel import TICKET_WAIT_S, Channel, out_of_reach

_Reply = TypeVar("_Reply")

# So many calls are at a node for each of its workers. The rest wait here, for whichever is free.
_CALLS_PER_WORKER = 4
_ROUND_S = 1
# After this long without a call, the next one looks up the stack's names and folders anew.
_KEPT_S = 2
_MOST_LOSSES = 5
_MAX_PAUSE_S = 0.5


@dataclass(eq=False, slots=True)
class _Door:
    """A node's oldest worker, by whose ticket calls reach them all."""

    url: str
    channel: Channel
    workers: int = 1
    calls: int = 0

    def load(self) -> float:
        return self.calls / self.workers


class Pool:
    def __init__(
        self,
        connections: Connections,
        spec: InteractiveSpec,
        most_workers: int | None,
        forget: Callable[[], object],
    ) -> None:
        self._connections = connections
        self._most_workers = most_workers or 0
        self._forget = forget
        self._doors: dict[str, _Door] = {}
        self._waiting: deque[asyncio.Future[_Door]] = deque()
        self._call_count = 0
        self._closed_since = 0.0
        self._used_at = time.monotonic()
        # With those that have not started.
        self._worker_count = 0
        self._creations: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._has_news = asyncio.Event()
        tending = asyncio.create_task(self._tend(spec))
        connections.helpers.add(tending)
        tending.add_done_callback(self._close)

    async def send(self, call: calls.Call, reply: type[_Reply]) -> _Reply:
        self._call_count += 1
        if self._worker_count < min(self._call_count, self._most_workers):
            self._has_news.set()
        losses, pause_s = 0, 0.005
        try:
            while True:
                door = await self._take_door()
                try:
                    return await door.channel.call(call, reply)
                except Overloaded:
                    # It keeps its place meanwhile, so that this client sends no faster.
                    pause_s = min(2 * pause_s, _MAX_PAUSE_S)
                    await asyncio.sleep(random.uniform(0, pause_s))
                except Starved:
                    if (losses := losses + 1) == _MOST_LOSSES:
                        raise
                except SandboxEnded:
                    if self._doors.get(door.url) is door:
                        del self._doors[door.url]
                    self._has_news.set()
                    if (losses := losses + 1) == _MOST_LOSSES:
                        raise
                finally:
                    door.calls -= 1
                    self._hand_out()
        finally:
            self._call_count -= 1
            self._used_at = time.monotonic()

    async def _take_door(self) -> _Door:
        if self._failure:
            raise self._failure
        if not self._waiting and (door := self._free_door()):
            return door
        turn: asyncio.Future[_Door] = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        try:
            return await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled() and not turn.exception():
                turn.result().calls -= 1
                self._hand_out()
            raise

    def _free_door(self) -> _Door | None:
        door = min(self._doors.values(), key=_Door.load, default=None)
        if door is None or door.load() >= _CALLS_PER_WORKER:
            return None
        door.calls += 1
        return door

    def _hand_out(self) -> None:
        while self._waiting:
            if not self._waiting[0].done():
                if not (door := self._free_door()):
                    return
                self._waiting[0].set_result(door)
            self._waiting.popleft()

    def _fail_waiting(self, error: BaseException) -> None:
        while self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_exception(error)

    def _close(self, tending: asyncio.Task[None]) -> None:
        self._connections.helpers.discard(tending)
        self._failure = (
            DSecError("the client is closed") if tending.cancelled() else tending.exception()
        )
        if self._failure:
            self._forget()
            self._fail_waiting(self._failure)

    async def _tend(self, spec: InteractiveSpec) -> None:
        (spec,) = await self._connections.stacks.specs([spec])
        identity = hashlib.sha256(encode_spec(spec) + await self._digests(spec)).hexdigest()[:16]
        query = api.SandboxQuery(labels=(f"{POOL_LABEL}={identity}",))
        encoded = encode_spec(replace(spec, labels={POOL_LABEL: identity}))
        self._most_workers = self._most_workers or await self._room_for(spec)
        try:
            while self._call_count or time.monotonic() < self._used_at + _KEPT_S:
                self._has_news.clear()
                try:
                    self._adopt(await self._connections.tasks.find(query))
                    self._grow(encoded)
                except Unavailable:
                    if not self._doors:  # Calls go on while the controller is away.
                        raise
                with suppress(TimeoutError):
                    async with asyncio.timeout(_ROUND_S):
                        await self._has_news.wait()
        finally:
            for creation in self._creations:
                creation.cancel()
        self._forget()

    async def _digests(self, spec: InteractiveSpec) -> bytes:
        """Of the parts that have names, so that a name which has moved makes another pool."""
        digests = b""
        for name in filter(None, (spec.image, spec.workspace, *spec.toolkits)):
            if name != HOST_IMAGE and not name.startswith(FOLDER_PREFIX):
                with suppress(NotFound, InvalidRequest):  # It is a registry's.
                    ref = api.ImageRef(name=name, project=spec.project)
                    digests += (
                        await self._connections.controller.call(api.IMAGE, ref)
                    ).digest.encode()
        return digests

    async def _room_for(self, spec: InteractiveSpec) -> int:
        nodes = await self._connections.controller.call(api.NODES, api.Nothing())
        # One more on each, whose call runs while another's result is on its way.
        return max(sum(node.cpu_millis // (spec.cpu_millis or 1000) + 1 for node in nodes), 1)

    def _adopt(self, workers: list[api.SandboxInfo]) -> None:
        by_node: dict[str, list[api.SandboxInfo]] = {}
        for worker in workers:
            if worker.ticket:
                by_node.setdefault(worker.ticket.url, []).append(worker)
        # A node that has only just come back has not yet said where it is.
        is_closed = not by_node and any(worker.state is State.RUNNING for worker in workers)
        self._closed_since = (self._closed_since or time.monotonic()) if is_closed else 0
        if is_closed and time.monotonic() > self._closed_since + TICKET_WAIT_S:
            self._fail_waiting(out_of_reach(workers[0].id))
        doors = {}
        for url, found in by_node.items():
            door = self._doors.get(url)
            if not (door and door.channel.id in (worker.id for worker in found)):
                door = _Door(url, Channel(lambda: self._connections, found[0]))
            door.workers, doors[url] = len(found), door
        self._doors = doors
        started_count = sum(door.workers for door in doors.values())
        self._worker_count = max(len(workers), started_count + len(self._creations))
        self._hand_out()

    def _grow(self, spec: bytes) -> None:
        """It doubles at most, and only once those that it asked for have started."""
        wanted = min(self._call_count, self._most_workers, 2 * self._worker_count or 1)
        if self._creations:
            self._worker_count = max(self._worker_count, self._most_workers)
            return
        for _ in range(wanted - self._worker_count):
            self._creations.add(creation := asyncio.create_task(self._add_worker(spec)))
            creation.add_done_callback(self._creations.discard)
        self._worker_count = max(self._worker_count, wanted)

    async def _add_worker(self, spec: bytes) -> None:
        try:
            await self._connections.creator.create(spec, "", None)
        except DSecError as error:
            if not self._doors:
                self._fail_waiting(error)
            await asyncio.sleep(_ROUND_S * bool(self._doors))
        # By then this task has ended.
        asyncio.get_running_loop().call_soon(self._has_news.set)
