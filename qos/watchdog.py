"""Bounds sandboxes' writes on a filesystem without quotas.

Measuring a sandbox is dear, and reading the disk's free space is not. No sandbox can have grown by
more than the disk has filled, so each is measured only once that could have taken it to its limit.
"""

import asyncio
import logging
import math
import operator
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import count

from dsec.errors import DSecError
from dsec.units import KIB

_ROUND_S = 0.1
_AT_ONCE = 2
# One that hangs, as on a bind of a dead server, must not keep the others from their turn.
_PATIENCE_S = 60
_FAILURES_TO_WARN = 10
_BYTES_PER_FILE = 4 * KIB
# For each second that a measurement takes, its sandbox is left alone for this many.
_REST_FACTOR = 2

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Watched:
    name: str
    limit_bytes: int
    measure: Callable[[], Awaitable[int]]
    cpu_seconds: Callable[[], float]
    on_excess: Callable[[], None]
    # It is measured when the disk's growth passes this, and the clock `not_before`.
    due_at_bytes: float = 0
    not_before: float = 0
    last_cpu_seconds: float = 0
    failures: int = 0


class Watchdog:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._watched: set[Watched] = set()
        self._queued: set[Watched] = set()
        self._queue: asyncio.PriorityQueue[tuple[float, int, Watched]] = asyncio.PriorityQueue()
        self._order = count()
        self._used = self._use()
        # It never falls, since what one sandbox frees says nothing about another.
        self._growth_bytes = 0
        # None is due before this, so an idle node need not look at each.
        self._calm_until_bytes = math.inf

    def watch(self, watched: Watched, is_empty: bool) -> None:
        watched.due_at_bytes = self._growth_bytes + watched.limit_bytes if is_empty else -1
        self._watched.add(watched)
        self._calm_until_bytes = min(self._calm_until_bytes, watched.due_at_bytes)

    def forget(self, watched: Watched) -> None:
        self._watched.discard(watched)

    def is_due(self, watched: Watched) -> bool:
        return self._growth_bytes > watched.due_at_bytes

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(_AT_ONCE):
                tasks.create_task(self._work())
            while True:
                await asyncio.sleep(_ROUND_S)
                before, self._used = self._used, self._use()
                self._growth_bytes += max(0, *map(operator.sub, self._used, before))
                if self._growth_bytes > self._calm_until_bytes:
                    self._queue_due()

    def _queue_due(self) -> None:
        now = time.monotonic()
        self._calm_until_bytes = min((w.due_at_bytes for w in self._watched), default=math.inf)
        for watched in filter(self.is_due, self._watched):
            if watched not in self._queued and now >= watched.not_before:
                self._queued.add(watched)
                # The busiest first: thousands that are idle may be due with the writer.
                last_s, watched.last_cpu_seconds = watched.last_cpu_seconds, watched.cpu_seconds()
                busy_s = watched.last_cpu_seconds - last_s
                self._queue.put_nowait((-busy_s, next(self._order), watched))

    async def _work(self) -> None:
        while True:
            *_, watched = await self._queue.get()
            began, growth_bytes = time.monotonic(), self._growth_bytes
            try:
                if watched in self._watched:
                    async with asyncio.timeout(_PATIENCE_S):
                        room_bytes = watched.limit_bytes - await watched.measure()
                    watched.due_at_bytes = growth_bytes + room_bytes
                    if room_bytes < 0:
                        self.forget(watched)
                        watched.on_excess()
            except (DSecError, OSError) as error:
                # The first may be of a sandbox that is ending.
                if (failures := watched.failures + 1) == _FAILURES_TO_WARN:
                    log.warning("%s: can't be measured for its disk bound: %r", watched.name, error)
                watched.failures = failures
            watched.not_before = time.monotonic() + _REST_FACTOR * (time.monotonic() - began)
            self._queued.remove(watched)

    def _use(self) -> tuple[int, int]:
        """Of blocks and of inodes, both in bytes, and both from an arbitrary zero."""
        disk = os.statvfs(self._folder)
        return -disk.f_bfree * disk.f_frsize, (disk.f_files - disk.f_ffree) * _BYTES_PER_FILE
