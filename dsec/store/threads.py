"""Makes the store's calls in threads. One that hangs holds up no other work, and no exit."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from dsec.errors import Unavailable

# Longer than S3's client waits, whose error says more. A hard NFS mount never gives up.
PATIENCE_S = 30
# Calls that have not returned, those that nobody waits for any more included.
_slots = threading.BoundedSemaphore(1024)

_In = TypeVar("_In")
_Out = TypeVar("_Out")


async def off_loop(call: Callable[[], _Out], timeout_s: float | None = PATIENCE_S) -> _Out:
    """Past the timeout the call may still take effect."""
    try:
        return await asyncio.wait_for(asyncio.wrap_future(_start(call)), timeout_s)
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
    pool = ThreadPoolExecutor(count)
    try:
        under_way: deque[Future[_Out]] = deque()
        for item in items:
            under_way.append(pool.submit(work, item))
            if len(under_way) > 2 * count:
                yield under_way.popleft().result()
        for future in under_way:
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _start(call: Callable[[], _Out]) -> Future[_Out]:
    if not _slots.acquire(blocking=False):
        raise Unavailable("too many calls wait for the store")
    future: Future[_Out] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:  # noqa: BLE001
            future.set_exception(error)
        finally:
            _slots.release()

    threading.Thread(target=run, name="store", daemon=True).start()
    return future


def _silent() -> Unavailable:
    return Unavailable("the store is away: it does not answer")
