"""Whether the store is away, so that the node can say so and no task pays for it."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from dsec.errors import StorageFailed, Unavailable
from dsec.store.interface import Store
from dsec.store.threads import off_loop

_ROUND_S = 2
_PATIENCE_S = 5

log = logging.getLogger(__name__)


class StoreWatch:
    def __init__(self, store: Store) -> None:
        # Empty unless the store was away when it was last asked.
        self.outage = ""
        self._store = store
        # On the monotonic clock: when it was last found to be back.
        self._back_at = -math.inf
        # One at a time, since a store that hangs keeps each one's thread.
        self._asking: asyncio.Task[str] | None = None

    async def was_away_since(self, moment: float) -> bool:
        """A read may give up just before the store is back, so how it is now is not enough."""
        await self._refresh()
        return bool(self.outage) or self._back_at >= moment

    async def _refresh(self) -> None:
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        done, _ = await asyncio.wait([self._asking], timeout=_PATIENCE_S)
        outage = done.pop().result() if done else str(self._store.away("it does not answer"))
        if bool(outage) != bool(self.outage):
            log.warning("%s", outage or "the store is back")
        if self.outage and not outage:
            self._back_at = time.monotonic()
        self.outage = outage

    async def watch(self, is_needed: Callable[[], bool]) -> None:
        while True:
            await asyncio.sleep(_ROUND_S)
            if self.outage or is_needed():
                await self._refresh()

    async def _ask(self) -> str:
        try:
            await off_loop(self._store.require_mark, None)
        except Unavailable as error:
            return str(error)
        except StorageFailed:
            pass  # It is there and refuses, which no wait would mend.
        return ""
