"""A timeout that is put off far more often than it is met."""

import asyncio
import math
import time
from typing import Any, Self


class Deadline:
    """As `asyncio.timeout`, but putting it off costs no work on the timers."""

    def __init__(self, seconds: float) -> None:
        self._at = time.monotonic() + seconds
        self._timeout = asyncio.Timeout(None)
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._arm()
        return self

    async def __aexit__(self, *failure: Any) -> None:
        self._disarm()
        await self._timeout.__aexit__(*failure)

    def set(self, seconds: float) -> None:
        """From now, inside the block. It may be infinite."""
        self._at = time.monotonic() + seconds
        if self._at < self._timer_at:
            self._arm()

    def _disarm(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_at = None, math.inf

    def _arm(self) -> None:
        self._disarm()
        if (left_s := self._at - time.monotonic()) <= 0:
            if not self._timeout.expired():
                self._timeout.reschedule(0)
        elif left_s < math.inf:
            self._timer = asyncio.get_running_loop().call_later(left_s, self._arm)
            self._timer_at = self._at
