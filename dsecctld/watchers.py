"""Lets a request wait for something to happen to a job."""

import asyncio
from collections.abc import Callable
from contextlib import suppress


class Watchers:
    def __init__(self) -> None:
        self._waiting: dict[int, dict[asyncio.Event, Callable[[], bool]]] = {}

    def changed(self, job_id: int) -> None:
        if job_id in self._waiting:
            for event, condition in self._waiting[job_id].items():
                if condition():
                    event.set()

    async def wait(self, job_id: int, condition: Callable[[], bool], timeout_s: float) -> None:
        """Return once `condition` has held, or after `timeout_s`."""
        if timeout_s <= 0 or condition():
            return
        event = asyncio.Event()
        waiting = self._waiting.setdefault(job_id, {})
        waiting[event] = condition
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await event.wait()
        finally:
            del waiting[event]
            if not waiting:
                del self._waiting[job_id]
