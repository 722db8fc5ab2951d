"""Holds one container's processes still, for a pause or while a snapshot copies its files."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dsec.backends.agent.protocol import Agent
from dsec.errors import DSecError
from dsec.plan import Plan
from dsec.qos.freezer import Freezer, freeze, freeze_for_the_rest, freeze_in, gather
from dsec.qos.limits import Limits

_PATIENCE_S = 10


class Stillness:
    """By a cgroup, or where there is none by signals that the agent sends."""

    def __init__(self, name: str, agent: Agent, limits: Limits, freezer: Freezer) -> None:
        self._name = name
        self._agent = agent
        self._limits = limits
        self._freezer = freezer
        self._by_cgroup = freezer.can_freeze(limits)
        self._turn = asyncio.Lock()
        self.is_frozen = False

    async def freeze(self) -> None:
        """The agent must be resting, or it would start more and continue what it had stopped."""
        async with self._turn:
            try:
                has_processes = await self._agent.pause(not self._by_cgroup, _PATIENCE_S)
            finally:
                await self._agent.resume()
            self.is_frozen = True
            if has_processes and self._by_cgroup:
                cgroup = self._freezer.prepare(self._name, self._limits)
                await asyncio.to_thread(freeze, self._limits, cgroup)

    async def thaw(self) -> None:
        async with self._turn:
            await self.thaw_at_once()

    async def thaw_at_once(self) -> None:
        await asyncio.to_thread(self._freezer.thaw, self._name, self._limits)
        self.is_frozen = False

    @asynccontextmanager
    async def throughout(self, plan: Plan) -> AsyncIterator[None]:
        """Nothing moves during the rest of `plan`, which is to be run within."""
        limits = self._limits
        async with self._turn:
            try:
                if await self._agent.pause(not self._by_cgroup, _PATIENCE_S) and self._by_cgroup:
                    cgroup = self._freezer.prepare(self._name, limits)
                    if limits.version == 1:
                        await asyncio.to_thread(gather, limits, cgroup)
                    steps = freeze_in if self.is_frozen else freeze_for_the_rest
                    steps(plan, cgroup, limits.version)
                yield
            except DSecError:
                # The plan may have been killed before it thawed.
                if not self.is_frozen:
                    await self.thaw_at_once()
                raise
            finally:
                # Its answer also shows that the agent lived throughout, so its pid was its own.
                await self._agent.resume()
