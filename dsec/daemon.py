"""How both daemons start, log and stop."""

import asyncio
import logging
import resource
import signal
import sys
from collections.abc import Callable, Coroutine
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

import uvloop

from dsec import heap
from dsec.errors import DSecError
from dsec.units import MIB

_LOG_BYTES = 16 * MIB
_OLD_LOGS = 3


def log_to(path: Path) -> None:
    handler = RotatingFileHandler(path, maxBytes=_LOG_BYTES, backupCount=_OLD_LOGS)
    logging.basicConfig(
        handlers=[handler], level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s"
    )
    # A full disk must not turn each log line into a traceback on standard error.
    logging.raiseExceptions = False


def run_daemon(name: str, serve: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run `serve` until it returns, or until SIGTERM or SIGINT cancels it."""

    async def until_signalled() -> None:
        task = asyncio.ensure_future(serve())
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    heap.use_one_arena()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        uvloop.run(until_signalled())
    except Exception as raised:
        error = raised
        while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if isinstance(error, DSecError | OSError):
            sys.exit(f"{name}: {error}")
        logging.exception("%s stops on an unexpected error", name)
        raise
