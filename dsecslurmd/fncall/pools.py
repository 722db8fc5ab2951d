"""Gives each single call to a free worker of its pool, from a bounded queue."""

import asyncio
from collections import deque
from collections.abc import Hashable
from typing import Protocol

from dsec import calls
from dsec.backends.agent.channel import AgentLost
from dsec.errors import Overloaded, SandboxEnded
from dsec.ids import AttemptId
from dsec.link import PauseCause

# A call is tried on so many workers, before its client hears that they were lost.
_TRIES = 3


class Member(Protocol):
    id: AttemptId

    @property
    def takes_calls(self) -> bool: ...

    @property
    def pause_cause(self) -> PauseCause | None: ...

    async def serve(self, call: calls.FnCall | calls.Build) -> object: ...


class Pool:
    def __init__(self, most_waiting: int) -> None:
        self.members: set[Member] = set()
        self._most_waiting = most_waiting
        self._free: set[Member] = set()
        self._waiting: deque[asyncio.Future[Member]] = deque()

    async def serve(self, call: calls.FnCall | calls.Build) -> object:
        for tries_left in reversed(range(_TRIES)):
            member = await self._take()
            try:
                return await member.serve(call)
            except (SandboxEnded, AgentLost):
                if not tries_left:
                    raise
                self.leave(member)
            finally:
                self.offer(member)
        raise AssertionError

    def offer(self, member: Member) -> None:
        if member in self.members:
            self._free.add(member)
        self.reconsider()

    def leave(self, member: Member) -> None:
        self.members.discard(member)
        self._free.discard(member)
        self.reconsider()

    async def _take(self) -> Member:
        if not self._waiting and (member := self._choose()):
            return member
        if len(self._waiting) >= self._most_waiting:
            raise Overloaded(f"{self._most_waiting:,} calls wait already (limits.queued_calls)")
        turn: asyncio.Future[Member] = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self.reconsider()
        try:
            return await turn
        except asyncio.CancelledError:
            if turn in self._waiting:
                self._waiting.remove(turn)
            elif not turn.cancelled() and not turn.exception():
                self.offer(turn.result())
            raise

    def _choose(self) -> Member | None:
        """The oldest, so that the rest go idle. A paused one is waited for only if all are."""
        free = [member for member in self._free if member.takes_calls]
        if not all(member.pause_cause for member in self.members):
            free = [member for member in free if not member.pause_cause]
        if chosen := min(free, key=lambda member: member.id, default=None):
            self._free.remove(chosen)
        return chosen

    def reconsider(self) -> None:
        """Call it whenever a member pauses, wakes or starts."""
        while self._waiting:
            if (turn := self._waiting[0]).done():
                pass
            elif not self.members:
                turn.set_exception(SandboxEnded("the pool has no worker left on this node"))
            elif member := self._choose():
                turn.set_result(member)
            else:
                return
            self._waiting.popleft()


class Pools:
    def __init__(self) -> None:
        self._pools: dict[Hashable, Pool] = {}

    def join(self, key: Hashable, member: Member, most_waiting: int) -> Pool:
        pool = self._pools.setdefault(key, Pool(most_waiting))
        pool.members.add(member)
        pool.offer(member)
        return pool

    def leave(self, key: Hashable, member: Member) -> None:
        if pool := self._pools.get(key):
            pool.leave(member)
            if not pool.members:
                del self._pools[key]
