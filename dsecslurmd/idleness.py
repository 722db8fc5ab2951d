"""Notices when nobody has used a sandbox for a while."""

import asyncio
import time
from collections.abc import Callable


class Idleness:
    """A sandbox is in use inside `with idleness:`. A use costs no work on the timers."""

    __slots__ = ("_last_used", "_timers", "_users")

    def __init__(self) -> None:
        self._users = 0
        self._last_used = 0.0
        self._timers: dict[object, asyncio.TimerHandle] = {}

    def __enter__(self) -> None:
        self._users += 1

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        self._last_used = time.monotonic()

    @property
    def idle_s(self) -> float:
        return 0 if self._users else time.monotonic() - self._last_used

    def restart(self, idle_s: float = 0) -> None:
        """Drop all timers, and count from here."""
        for timer in self._timers.values():
            timer.cancel()
        self._timers.clear()
        self._last_used = time.monotonic() - idle_s

    def arm(self, limit_s: float, on_idle: Callable[[], None]) -> None:
        if (left_s := limit_s - self.idle_s) > 0:
            loop = asyncio.get_running_loop()
            self._timers[on_idle] = loop.call_later(max(left_s, 0.01), self.arm, limit_s, on_idle)
        else:
            on_idle()
