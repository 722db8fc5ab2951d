"""Alarms by the wall clock, kept by APScheduler. One that is missed still rings, once."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime

from apscheduler.jobstores.base import JobLookupError
from apscheduler.schedulers.asyncio import AsyncIOScheduler
from apscheduler.triggers.date import DateTrigger

from dsec.errors import StorageFailed, Unavailable

# Gives the time of its next turn, or None if it has none.
Action = Callable[[], Awaitable[float | None]]

# APScheduler sleeps by the monotonic clock, which neither a step nor a suspension moves.
_LOOK_S = 20
_RETRY_S = 60

log = logging.getLogger(__name__)


class Clock:
    def __init__(self) -> None:
        self._scheduler = AsyncIOScheduler(timezone=UTC, job_defaults={"misfire_grace_time": None})
        self._rung: asyncio.Queue[tuple[str, Action]] = asyncio.Queue()
        # Schedules fire in turn, or all of a midnight's submissions would be in memory at once.
        self.firing = asyncio.Lock()

    def set(self, name: str, at: float, action: Action) -> None:
        self._scheduler.add_job(
            self._rung.put,
            DateTrigger(datetime.fromtimestamp(at, UTC), UTC),
            args=[(name, action)],
            id=name,
            replace_existing=True,
        )

    def cancel(self, name: str) -> None:
        with suppress(JobLookupError):
            self._scheduler.remove_job(name)

    async def run(self) -> None:
        """The actions run here, and so end with the controller, before its database closes."""
        self._scheduler.start()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._follow_steps())
                while True:
                    group.create_task(self._act(*await self._rung.get()))
        finally:
            self._scheduler.shutdown(wait=False)

    async def _follow_steps(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_S)
            self._scheduler.wakeup()

    async def _act(self, name: str, action: Action) -> None:
        try:
            again = await action()
        except (StorageFailed, Unavailable) as error:
            log.warning("%s is put off for a minute: %s", name, error)
            again = time.time() + _RETRY_S
        except Exception:  # A fault in a chore must not take the queue down, at every start.
            log.exception("%s failed, and is put off for a minute", name)
            again = time.time() + _RETRY_S
        if again is not None:
            self.set(name, again, action)
