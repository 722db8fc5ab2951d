"""The workers that batch tasks have left, kept for a moment for the next tasks of their job."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from typing import NamedTuple

from dsec.backends.fncall.worker import Worker

# No task holds their memory meanwhile.
_KEPT_S = 1


class Named(NamedTuple):
    # Of its sandbox. Without a record that names it, the next daemon removes it.
    name: str
    worker: Worker


def new_name() -> str:
    return f"worker-{os.urandom(6).hex()}"


class Reserve:
    def __init__(self, tasks: asyncio.TaskGroup, remove: Callable[[str], Awaitable[None]]) -> None:
        self._tasks = tasks
        self._remove = remove
        self._free: dict[Hashable, dict[Named, asyncio.TimerHandle]] = {}

    def take(self, kind: Hashable) -> Named | None:
        if not (free := self._free.get(kind)):
            return None
        self._drop(kind, named := next(reversed(free)))
        return named

    def keep(self, kind: Hashable, named: Named) -> None:
        timer = asyncio.get_running_loop().call_later(_KEPT_S, self._expire, kind, named)
        self._free.setdefault(kind, {})[named] = timer

    def retire(self, named: Named) -> None:
        async def end() -> None:
            with suppress(OSError):  # Its removal tries again.
                await named.worker.sandbox.stop()
            await self._remove(named.name)

        self._tasks.create_task(end())

    def _expire(self, kind: Hashable, named: Named) -> None:
        self._drop(kind, named)
        self.retire(named)

    def _drop(self, kind: Hashable, named: Named) -> None:
        self._free[kind].pop(named).cancel()
        if not self._free[kind]:
            del self._free[kind]
