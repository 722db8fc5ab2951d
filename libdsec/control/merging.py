"""Merges concurrent calls into few requests, with no timer and so no delay for a lone call."""

import asyncio
import copy
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from dsec.errors import DSecError

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")


class Merger(Generic[_Item, _Answer]):
    """One request is in flight at a time. What is asked meanwhile goes into the next.

    `send` gives one answer for each item. The weights of a request's items add up to at most 1.
    """

    def __init__(self, send: Callable[[list[_Item]], Awaitable[Sequence[_Answer]]]) -> None:
        self._send = send
        self._queue: deque[tuple[_Item, float, asyncio.Future[_Answer | DSecError]]] = deque()
        self._sender: asyncio.Task[None] | None = None

    async def ask(self, item: _Item, weight: float) -> _Answer:
        answer = await self.queue(item, weight)
        if isinstance(answer, DSecError):
            raise copy.copy(answer)  # Each caller gets a traceback of its own.
        return answer

    def queue(self, item: _Item, weight: float) -> asyncio.Future[_Answer | DSecError]:
        """Cancelling the future drops the item, unless it has been sent."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[_Answer | DSecError] = loop.create_future()
        self._queue.append((item, weight, future))
        if self._sender is None or self._sender.done():
            self._sender = loop.create_task(self._send_all())
        return future

    async def aclose(self) -> None:
        if self._sender:
            self._sender.cancel()
            await asyncio.wait([self._sender])
        self._fail_queue()

    async def _send_all(self) -> None:
        try:
            while batch := self._take():
                answers: Sequence[_Answer | DSecError]
                answers = [DSecError("the client is closed")] * len(batch)
                try:
                    answers = await self._send([item for item, _ in batch])
                except DSecError as error:
                    answers = [error] * len(batch)
                finally:
                    for place, (_, future) in enumerate(batch):
                        if not future.done():
                            future.set_result(answers[place])
        finally:
            self._fail_queue()

    def _take(self) -> list[tuple[_Item, asyncio.Future[_Answer | DSecError]]]:
        batch: list[tuple[_Item, asyncio.Future[_Answer | DSecError]]] = []
        total = 0.0
        while self._queue and (not batch or total + self._queue[0][1] <= 1):
            item, weight, future = self._queue.popleft()
            if not future.done():
                batch.append((item, future))
                total += weight
        return batch

    def _fail_queue(self) -> None:
        while self._queue:
            if not (future := self._queue.popleft()[2]).done():
                future.set_result(DSecError("the client is closed"))
