"""Notices when nobody has used a sandbox for a while."""

import asyncio
import time
from collections.abc import Callable


class Idleness:
    """A sandbox is in use inside `with idleness:`. A use costs no work on the timer."""

    __slots__ = ("_last_used", "_timer", "_users")

    def __init__(self) -> None:
        self._users = 0
        self._last_used = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> None:
        self._users += 1

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        self._last_used = time.monotonic()

    def arm(self, limit_s: float, on_idle: Callable[[], None]) -> None:
        def check() -> None:
            left_s = limit_s if self._users else self._last_used + limit_s - time.monotonic()
            if left_s > 0:
                self._timer = asyncio.get_running_loop().call_later(max(left_s, 0.01), check)
            else:
                on_idle()

        self._last_used = time.monotonic()
        check()

    def disarm(self) -> None:
        if self._timer:
            self._timer.cancel()
