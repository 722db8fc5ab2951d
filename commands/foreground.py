"""What `drun` and `dexec` do alike around a command: signals, and the status for DSec's faults."""

import asyncio
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

import click

from dsec.commands.entry import SIGNALLED
from dsec.commands.streams import prepare_streams
from dsec.errors import DSecError

_Value = TypeVar("_Value")

# The number of the first signal that asked this process to end.
Interrupt = asyncio.Future[int]


class PlatformFailure(click.ClickException):
    """Its status is that of `env` and `timeout` for their own faults, and rarely a command's."""

    exit_code = 125


@contextmanager
def platform_failures() -> Iterator[None]:
    try:
        yield
    except DSecError as error:
        raise PlatformFailure(str(error)) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PlatformFailure(f"{error.filename or 'the output'}: {error.strerror}") from None


def run_in_foreground(main: Callable[[Interrupt], Awaitable[int]]) -> int:
    """The first signal is for `main` to act on. Each further one cancels what it waits for."""

    async def attend() -> int:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        interrupt: Interrupt = loop.create_future()

        def on_signal(number: int) -> None:
            if not interrupt.done():
                interrupt.set_result(number)
            elif number != signal.SIGHUP:  # The shell and the kernel each send one.
                task.cancel()

        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP):
            if not (number == signal.SIGHUP and under_nohup):
                loop.add_signal_handler(number, on_signal, number)
        try:
            return await main(interrupt)
        except asyncio.CancelledError:
            return SIGNALLED + interrupt.result()

    prepare_streams()
    return asyncio.run(attend())


@asynccontextmanager
async def running(work: Coroutine[Any, Any, _Value]) -> AsyncIterator[asyncio.Task[_Value]]:
    """A task that has ended by the end of the block. Its error is for the block to ask for."""
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def is_interrupted(task: asyncio.Task[Any], interrupt: Interrupt) -> bool:
    """Wait for whichever comes first."""
    await asyncio.wait([task, interrupt], return_when=asyncio.FIRST_COMPLETED)
    return interrupt.done()
