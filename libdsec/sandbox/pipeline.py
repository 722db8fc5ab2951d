"""The two things that keep a transfer moving: calls in flight, and a thread for the disk."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, Self, TypeVar, TypeVarTuple

_Result = TypeVar("_Result")
_Args = TypeVarTuple("_Args")


class Pipeline(Generic[_Result]):
    """Calls that run at once and are collected in order. Those left at the end are cancelled."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._calls: deque[asyncio.Task[_Result]] = deque()

    def __len__(self) -> int:
        return len(self._calls)

    @property
    def is_full(self) -> bool:
        return len(self._calls) >= self._depth

    def add(self, call: Coroutine[Any, Any, _Result]) -> None:
        self._calls.append(asyncio.create_task(call))

    async def next(self) -> _Result:
        return await self._calls.popleft()

    async def make_room(self) -> None:
        while self.is_full:
            await self.next()

    async def drain(self) -> None:
        while self._calls:
            await self.next()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)


class DiskThread:
    """Does one transfer's local I/O in order, so that a cleanup never overtakes a write."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "libdsec-disk")

    async def run(self, work: Callable[[*_Args], _Result], *args: *_Args) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *args)

    async def finish(self, cleanup: Callable[[], object]) -> None:
        """The cleanup runs even if the caller is cancelled."""
        done = asyncio.get_running_loop().run_in_executor(self._thread, cleanup)
        self._thread.shutdown(wait=False)
        await asyncio.shield(done)
