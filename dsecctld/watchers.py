"""Lets a request wait for something to happen to a job, or to any of several."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress


class Watchers:
    def __init__(self) -> None:
        self._waiting: dict[int, dict[asyncio.Event, Callable[[int], bool]]] = {}

    def changed(self, job_id: int) -> None:
        if job_id in self._waiting:
            for event, condition in self._waiting[job_id].items():
                if not event.is_set() and condition(job_id):
                    event.set()

    async def wait(self, job_id: int, condition: Callable[[], bool], timeout_s: float) -> None:
        """Return once `condition` has held, or after `timeout_s`."""
        await self.wait_for_any([job_id], lambda _: condition(), timeout_s)

    async def wait_for_any(
        self, job_ids: Collection[int], condition: Callable[[int], bool], timeout_s: float
    ) -> None:
        """The same for several different jobs. Only the one that changed is looked at again."""
        if timeout_s <= 0 or any(map(condition, job_ids)):
            return
        event = asyncio.Event()
        for job_id in job_ids:
            self._waiting.setdefault(job_id, {})[event] = condition
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await event.wait()
        finally:
            for job_id in job_ids:
                del self._waiting[job_id][event]
                if not self._waiting[job_id]:
                    del self._waiting[job_id]
