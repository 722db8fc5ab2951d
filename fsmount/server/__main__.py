"""Usage: python -m dsec.fsmount.server HOME NODE AGENT. The node daemon starts it."""

import asyncio
import os
import signal
import sys
from contextlib import suppress

import uvloop

from dsec import heap, pidfile
from dsec.daemon import log_to
from dsec.fsmount.server import messages
from dsec.fsmount.server.server import Server
from dsec.home import Home
from dsec.sidecar import answer_until, serve_and_exit

_LAST_TRACES_S = 1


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
            path = messages.socket_path(node.layer_server)
            await answer_until(stopping, path, messages.Question, server.answer)
            with suppress(TimeoutError):
                await asyncio.wait_for(server.store_last_traces(), _LAST_TRACES_S)
        finally:
            server.session.end()
        os._exit(0)


if __name__ == "__main__":
    heap.use_one_arena()
    heap.keep_freed_memory()
    uvloop.run(serve_and_exit("the layer server", _serve(Home(sys.argv[1]), *sys.argv[2:])))
