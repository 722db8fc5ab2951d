"""The one background event loop on which every blocking call runs."""

import asyncio
import atexit
import os
import selectors
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, TypeVar

from libdsec import caller
from libdsec.connections import close_all

_Result = TypeVar("_Result")
_Item = TypeVar("_Item")

# Above what a cancelled call, or a closing client, spends on cleaning up.
_CLEANUP_WAIT_S = 15.0


class _Background:
    def __init__(self) -> None:
        # Unlike epoll, poll keeps nothing in the kernel that a forked child would share.
        self.loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self.thread = threading.Thread(target=self.loop.run_forever, name="libdsec", daemon=True)
        self.thread.start()


_background: _Background | None = None
_starting = threading.Lock()


def run(call: Coroutine[Any, Any, _Result]) -> _Result:
    """Block until the call ends. Ctrl-C cancels it, and waits while it cleans up."""
    background = _background or _start()
    if threading.current_thread() is background.thread or sys.is_finalizing():
        call.close()
        raise RuntimeError("libdsec.sync can't be called from its own thread, or during shutdown")
    frame = sys._getframe(1)
    frame = frame.f_back or frame
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals
    del frame
    tasks: list[asyncio.Task[_Result]] = []
    ended = threading.Event()

    def begin() -> None:
        caller.blocked_at.set(place)
        tasks.append(background.loop.create_task(call))
        tasks[0].add_done_callback(lambda _: ended.set())

    def cancel() -> None:
        if tasks:
            tasks[0].cancel()
        else:
            call.close()
            ended.set()

    try:
        background.loop.call_soon_threadsafe(begin)
        ended.wait()
    except BaseException:
        background.loop.call_soon_threadsafe(cancel)
        ended.wait(_CLEANUP_WAIT_S)
        raise
    return tasks[0].result()


def iterate(items: AsyncGenerator[_Item], wrap: Callable[[_Item], _Result]) -> Generator[_Result]:
    async def step() -> list[_Item]:
        async for item in items:
            return [item]
        return []

    async def close() -> None:
        await items.aclose()

    owner = _background or _start()
    try:
        while found := run(step()):
            yield wrap(found[0])
    finally:
        # The garbage collector may get here in the loop's own thread, or in a forked child. The
        # loop that started `items` then closes it once it is dropped.
        if owner is _background:
            with suppress(RuntimeError):
                run(close())


def as_it_is(item: _Item) -> _Item:
    return item


def _start() -> _Background:
    global _background
    with _starting:
        _background = _background or _Background()
        return _background


def _forget_parent() -> None:
    global _background, _starting
    _background, _starting = None, threading.Lock()


def _close_clients() -> None:
    """So that sandboxes that are still being created are withdrawn."""
    if _background:
        closing = asyncio.run_coroutine_threadsafe(close_all(), _background.loop)
        with suppress(TimeoutError):
            closing.result(_CLEANUP_WAIT_S)


os.register_at_fork(after_in_child=_forget_parent)
atexit.register(_close_clients)
