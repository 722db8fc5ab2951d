"""Work that is done once, however many ask for it while it is under way."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Once(Generic[T]):
    """It owns the tasks, so one who stops waiting takes nothing from the others."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[T]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._tasks

    async def run(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._see_through(key, work))
            # Everyone may have left before it fails.
            self._tasks[key].add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._tasks[key])

    def cancel(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _see_through(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        try:
            return await work()
        finally:
            del self._tasks[key]
