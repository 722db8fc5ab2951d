"""Usage: python -m dsec.fsmount.server HOME NODE AGENT. The node daemon starts it.

It closes its standard error once it serves, and before that writes there only why it can't.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
from contextlib import closing, suppress
from functools import partial

import msgspec

from dsec import pidfile
from dsec.api import ErrorReply
from dsec.daemon import log_to
from dsec.errors import DSecError
from dsec.fsmount.server import messages
from dsec.fsmount.server.server import Server
from dsec.home import Home, socket_address

_BACKLOG = 4096
_LAST_TRACES_S = 1

log = logging.getLogger("dsec.fsmount.server")


async def _converse(
    server: Server, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    with closing(writer), suppress(ConnectionError, msgspec.DecodeError):
        question = msgspec.msgpack.decode(await reader.read(), type=messages.Question)
        try:
            reply = messages.Reply(await server.answer(question))
        except DSecError as error:
            reply = messages.Reply(error=ErrorReply(code=error.code, message=str(error)))
        writer.write(msgspec.msgpack.encode(reply))
        await writer.drain()


async def _serve(home: Home, name: str, program: str) -> None:
    node = home.node(name)
    node.layer_server.mkdir(mode=0o700, exist_ok=True)
    pidfile.claim(node.layer_server_pid_file)
    log_to(home.logs / f"{name}-layers.log")
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    async with asyncio.TaskGroup() as tasks:
        server = Server(home, node.layer_server, node.layer_server_pid_file, program, tasks)
        try:
            tasks.create_task(server.session.serve(server))
            tasks.create_task(server.session.watch_uses(server))
            tasks.create_task(server.keep_house())
            listener, path = socket.socket(socket.AF_UNIX), messages.socket_path(node.layer_server)
            path.unlink(missing_ok=True)
            with socket_address(path) as address:
                listener.bind(address)
            converse = partial(_converse, server)
            await asyncio.start_unix_server(converse, sock=listener, backlog=_BACKLOG)
            os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
            await stopping.wait()
            with suppress(TimeoutError):
                await asyncio.wait_for(server.store_last_traces(), _LAST_TRACES_S)
        finally:
            server.session.end()
        os._exit(0)


async def _main(home: str, name: str, program: str) -> None:
    """It ends without waiting for its threads, which a store may hold for ever."""
    try:
        await _serve(Home(home), name, program)
    except Exception as raised:
        error = raised.exceptions[0] if isinstance(raised, ExceptionGroup) else raised
        is_expected = isinstance(error, DSecError | OSError)
        log.error("the layer server stops: %s", error, exc_info=not is_expected)
        print(error, file=sys.stderr, flush=True)
    finally:
        os._exit(1)


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
