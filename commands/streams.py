"""This process's standard streams, for an event loop.

Threads do the reading and writing. The descriptors are shared with the shell, so they can't be
made non-blocking, and they may be files, which can't be polled.
"""

import asyncio
import errno
import os
import select
import signal
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import TypeVar

_Value = TypeVar("_Value")

STDIN, STDOUT, STDERR = 0, 1, 2
# Between looks at whether the shell has brought us to the foreground.
_BACKGROUND_POLL_S = 0.2


def prepare_streams() -> None:
    """Call it before anything is opened, which would take the number of a closed stream."""
    for descriptor in (STDIN, STDOUT, STDERR):
        try:
            os.fstat(descriptor)
        except OSError:
            os.open(os.devnull, os.O_RDWR)
    # In the background, a read of the terminal then fails, and does not stop the process.
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)


class Stream:
    """One descriptor, with a thread that does not hold up the exit when it is blocked."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._work: SimpleQueue[Callable[[], None]] = SimpleQueue()
        Thread(target=self._serve, daemon=True).start()

    def read(self, most_bytes: int) -> asyncio.Future[bytes]:
        """Empty at the end."""
        return self._in_thread(lambda: _read(self._descriptor, most_bytes))

    def write(self, data: bytes) -> asyncio.Future[None]:
        return self._in_thread(lambda: _write(self._descriptor, data))

    def _in_thread(self, function: Callable[[], _Value]) -> asyncio.Future[_Value]:
        future: Future[_Value] = Future()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except OSError as error:
                    future.set_exception(error)

        self._work.put(work)
        return asyncio.wrap_future(future)

    def _serve(self) -> None:
        while True:
            self._work.get()()


def _read(descriptor: int, most_bytes: int) -> bytes:
    while True:
        try:
            return os.read(descriptor, most_bytes)
        except BlockingIOError:
            select.select([descriptor], [], [])
        except OSError as error:
            if error.errno == errno.EIO and _is_in_background(descriptor):
                time.sleep(_BACKGROUND_POLL_S)
            elif error.errno == errno.EBADF:  # As nohup leaves it: open, but only for writing.
                return b""
            else:
                raise OSError(error.errno, error.strerror, "standard input") from None


def _is_in_background(descriptor: int) -> bool:
    with suppress(OSError):
        return os.tcgetpgrp(descriptor) != os.getpgrp()
    return False


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
