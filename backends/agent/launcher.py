"""Starts the launcher, and hands it sandboxes to clone and plans to run."""

import asyncio
import socket
import subprocess
from collections.abc import Callable
from pathlib import Path

from dsec.backends.agent.channel import AgentLost, Channel, abandon
from dsec.backends.agent.messages import read_hello
from dsec.backends.agent.protocol import Agent
from dsec.errors import Unsupported
from dsec.frames import Fields
from dsec.home import socket_address
from dsec.plan import Plan

PROGRAM = Path(__file__).resolve().with_name("dsec-agent")
_WHOLE, _MORE_FOLLOWS = 0, 1


class Launcher:
    """It ends when its control socket closes. The sandboxes that it cloned go on."""

    def __init__(self, map_ids: Callable[[int], None] | None) -> None:
        """Blocks. With `map_ids` it runs in a user namespace, whose maps that call writes."""
        if not PROGRAM.exists():
            raise Unsupported(
                "this install has no agent, so it can't run a node; "
                "install a C compiler and the static C library, then install DSec again"
            )
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [PROGRAM, "--userns" if map_ids else "--root"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env={},
                start_new_session=True,
            )
        try:
            if map_ids:
                self._expect(b"U")
                map_ids(self._process.pid)
                self._control.send(b"M")
            self._expect(b"R")
        except BaseException:
            self.close()
            raise
        self._control.setblocking(False)

    def _expect(self, letter: bytes) -> None:
        if self._control.recv(1) != letter:
            _, complaint = self._process.communicate()
            raise Unsupported(complaint.decode(errors="replace").strip() or "the launcher died")

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._control.close()
        self._process.wait()
        if self._process.stderr:
            self._process.stderr.close()

    async def run(self, plan: Plan, inherited: bool = False) -> None:
        """Run a plan in a fork of the launcher, or with `inherited` in the launcher itself."""
        await self._run(b"L" if inherited else b"H", plan)

    async def run_abandonable(self, plan: Plan) -> None:
        """Cancelling this kills the fork wherever it has got to, as does the daemon's death."""
        await self._run(b"A", plan)

    async def _run(self, kind: bytes, plan: Plan) -> None:
        ours, theirs = socket.socketpair()
        channel = await Channel.over(ours)
        try:
            with theirs:
                await self._send(kind, theirs)
            await channel.ask(_WHOLE, bytes(plan))
        finally:
            channel.close()

    async def launch(self, socket_path: str, plan: Plan) -> tuple[Agent, int]:
        """Clone a sandbox, and return its agent and that agent's pid."""
        channel, reply = await self._clone(socket_path, _WHOLE, plan)
        return Agent(channel), read_hello(reply)

    async def begin(self, socket_path: str, plan: Plan) -> Channel:
        """Clone a sandbox, which runs the plan, and then waits for `finish`."""
        channel, _ = await self._clone(socket_path, _MORE_FOLLOWS, plan)
        return channel

    async def _clone(self, socket_path: str, verb: int, plan: Plan) -> tuple[Channel, Fields]:
        """The socket listens before the clone and only the sandbox keeps it open.

        So whenever a daemon dies, its successor knows that a sandbox exists exactly if its socket
        answers.
        """
        with socket.socket(socket.AF_UNIX) as listener:
            with socket_address(socket_path) as address:
                listener.bind(address)
            listener.listen(8)
            channel = await connect(socket_path)
            try:
                reply = channel.ask(verb, bytes(plan))
                await self._send(b"S", listener)
                listener.close()
                return channel, await reply
            except BaseException:
                abandon(reply)
                channel.close()
                raise

    async def _send(self, kind: bytes, connection: socket.socket) -> None:
        while True:
            try:
                socket.send_fds(self._control, [kind], [connection.fileno()])
            except BlockingIOError:
                # The launcher is a few hundred clones behind, and makes several in this time.
                await asyncio.sleep(0.002)
            except OSError as error:
                # Whoever first finds it dead closes the socket.
                if isinstance(error, ConnectionError) or self._control.fileno() < 0:
                    raise AgentLost("the launcher has died") from None
                raise
            else:
                return


async def finish(channel: Channel, plan: Plan) -> tuple[Agent, int]:
    """As `Launcher.launch`, for a clone from `Launcher.begin`."""
    try:
        return Agent(channel), read_hello(await channel.ask(_WHOLE, bytes(plan)))
    except BaseException:
        channel.close()
        raise


async def connect(socket_path: str) -> Channel:
    """Raises `ConnectionRefusedError` or `FileNotFoundError` if there is no such sandbox."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        with socket_address(socket_path) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return await Channel.over(connection)
