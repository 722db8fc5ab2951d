"""Makes the store's calls in threads. One that hangs holds up no other work, and no exit."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from dsec.errors import Unavailable

# Longer than S3's client waits, whose error says more. A hard NFS mount never gives up.
PATIENCE_S = 30
# Calls that have not returned, those that nobody waits for any more included.
_slots = threading.BoundedSemaphore(1024)

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Pool:
    """Python's own waits for its threads when the process exits. One thread starts the calls."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def start(self, call: Callable[[], _Out]) -> Future[_Out]:
        if len(self._threads) < self._count:
            thread = threading.Thread(target=self._work, name="store", daemon=True)
            thread.start()
            self._threads.append(thread)
        future: Future[_Out] = Future()
        self._calls.put(partial(_settle, future, call))
        return future

    def close(self) -> None:
        """Waits for every call that has not been cancelled."""
        for _ in self._threads:
            self._calls.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while call := self._calls.get():
            call()
            del call  # Or an idle thread would keep its result.


async def off_loop(call: Callable[[], _Out], timeout_s: float | None = PATIENCE_S) -> _Out:
    """Past the timeout the call may still take effect."""
    try:
        async with asyncio.timeout(timeout_s):
            return await asyncio.wrap_future(_start(call))
    except TimeoutError:
        raise _silent() from None


def bounded(call: Callable[[], _Out]) -> _Out:
    """The same, for a program with no event loop."""
    try:
        return _start(call).result(PATIENCE_S)
    except TimeoutError:
        raise _silent() from None


def in_threads(work: Callable[[_In], _Out], items: Iterable[_In], count: int) -> Iterator[_Out]:
    """Like `map`, with a few items under way at a time."""
    pool = Pool(count)
    under_way: deque[Future[_Out]] = deque()
    try:
        for item in items:
            under_way.append(pool.start(partial(work, item)))
            if len(under_way) > 2 * count:
                yield under_way.popleft().result()
        for future in under_way:
            yield future.result()
    finally:
        for future in under_way:
            future.cancel()
        pool.close()


def _start(call: Callable[[], _Out]) -> Future[_Out]:
    if not _slots.acquire(blocking=False):
        raise Unavailable("too many calls wait for the store")
    future: Future[_Out] = Future()
    future.add_done_callback(lambda _: _slots.release())
    threading.Thread(target=_settle, args=(future, call), name="store", daemon=True).start()
    return future


def _settle(future: Future[_Out], call: Callable[[], _Out]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:  # noqa: BLE001
            future.set_exception(error)


def _silent() -> Unavailable:
    return Unavailable("the store is away: it does not answer")
