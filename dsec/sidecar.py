"""A process beside a node's daemon that outlives it, because running sandboxes depend on it.

It answers one question on each connection. It closes its standard error once it serves, and
before that writes there only why it can't.
"""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

import msgspec

from dsec import pidfile
from dsec.api import ErrorReply
from dsec.errors import DSecError
from dsec.home import socket_address

_BACKLOG = 4096
_STOP_PATIENCE_S = 5

T = TypeVar("T")
log = logging.getLogger(__name__)


class Reply(msgspec.Struct, Generic[T], frozen=True):
    answer: T | None = None
    error: ErrorReply | None = None


class Sidecar:
    """The daemon's side."""

    def __init__(self, command: tuple[str, ...], pid_file: Path, socket_path: Path) -> None:
        """`command` is a module and its arguments."""
        self._command = command
        self._pid_file = pid_file
        self._socket = socket_path
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        if (pid := pidfile.holder(self._pid_file)) is None and self._child:
            self._child.poll()
        return pid

    def spawn(self) -> str:
        """It blocks until the process serves, or returns its complaint."""
        try:
            self._child = child = subprocess.Popen(
                [sys.executable, "-P", "-m", *self._command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                cwd="/",
                start_new_session=True,
            )
        except OSError as error:
            return str(error)
        assert child.stderr
        with child.stderr:
            return child.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]

    def signal(self, number: int) -> None:
        if pid := self.pid:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    async def stop(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            self.signal(number)
            deadline = time.monotonic() + _STOP_PATIENCE_S
            while self.pid and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
        if self._child:
            self._child.kill()
            self._child.wait()
        self._socket.unlink(missing_ok=True)

    async def exchange(self, question: object, kind: type[Reply[T]]) -> Reply[T]:
        """Raises `OSError` or `msgspec.DecodeError` if the process is not there, or dies."""
        loop, pieces = asyncio.get_running_loop(), []
        with closing(socket.socket(socket.AF_UNIX)) as connection:
            connection.setblocking(False)
            with socket_address(self._socket) as address:
                connection.connect(address)
            await loop.sock_sendall(connection, msgspec.msgpack.encode(question))
            connection.shutdown(socket.SHUT_WR)
            while piece := await loop.sock_recv(connection, 1 << 16):
                pieces.append(piece)
        return msgspec.msgpack.decode(b"".join(pieces), type=kind)


async def answer_until(
    stopping: asyncio.Event, path: Path, questions: Any, answer: Callable[[Any], Awaitable[object]]
) -> None:
    """The sidecar's side. `questions` is their type."""
    decode = msgspec.msgpack.Decoder(questions).decode

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError, msgspec.DecodeError):
            question = decode(await reader.read())
            try:
                reply = Reply(await answer(question))
            except DSecError as error:
                reply = Reply(error=ErrorReply(code=error.code, message=str(error)))
            writer.write(msgspec.msgpack.encode(reply))
            await writer.drain()

    listener = socket.socket(socket.AF_UNIX)
    path.unlink(missing_ok=True)  # noqa: ASYNC240
    with socket_address(path) as address:
        listener.bind(address)
    path.chmod(0o600)  # noqa: ASYNC240
    # uvloop closes a server that nothing refers to, at the next garbage collection.
    _server = await asyncio.start_unix_server(converse, sock=listener, backlog=_BACKLOG)
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    await stopping.wait()


async def serve_and_exit(title: str, serving: Coroutine[Any, Any, None]) -> NoReturn:
    """It ends without waiting for its threads, which a store or a resolver may hold for ever."""
    try:
        await serving
        os._exit(0)
    except Exception as raised:
        error = raised.exceptions[0] if isinstance(raised, ExceptionGroup) else raised
        is_expected = isinstance(error, DSecError | OSError)
        log.error("%s stops: %s", title, error, exc_info=not is_expected)
        print(error, file=sys.stderr, flush=True)
    finally:
        os._exit(1)
