"""Usage: python -m dsec.qos.network HOME NODE. The node daemon starts it."""

import asyncio
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

from dsec import pidfile
from dsec.daemon import log_to
from dsec.home import Home
from dsec.qos.network.gateway import Gateway
from dsec.qos.network.messages import AnyQuestion
from dsec.sidecar import answer_until, serve_and_exit

_LOOKUP_THREADS = 128


async def _serve(home_path: str, name: str) -> None:
    home = Home(home_path)
    node = home.node(name)
    pidfile.claim(node.gateway_pid_file)
    log_to(home.logs / f"{name}-gateway.log")
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_LOOKUP_THREADS))
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    gateway = Gateway()
    async with asyncio.TaskGroup() as tasks:
        mending = tasks.create_task(gateway.keep_mending())
        await answer_until(stopping, node.gateway_socket, AnyQuestion, gateway.answer)
        await gateway.close()
        mending.cancel()
    node.gateway_socket.unlink()


if __name__ == "__main__":
    # Not uvloop: without root it forks, which libuv's loop does not survive.
    asyncio.run(serve_and_exit("the gateway", _serve(*sys.argv[1:])))
