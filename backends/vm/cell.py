"""The container that holds a monitor. Whatever breaks out of a guest gets no further than here.

The monitor runs as nobody. It reaches the node's files only by descriptors: one for each layer,
and one for a folder of the sandbox's, in which it can change files but not make or move them.
"""

import asyncio
import errno
import os
import socket
import stat
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

from msgspec.structs import replace

from dsec.api import Stream
from dsec.backends.agent.channel import AgentLost, GuestDied
from dsec.backends.agent.messages import Bounds, Chunk, Exit, Spawn
from dsec.backends.container.container import Container
from dsec.backends.interface import CALL_USER
from dsec.backends.vm.shape import Shape
from dsec.errors import DSecError, Unsupported
from dsec.plan import MachinePlan, Mount
from dsec.units import KIB

# Inside. The monitor's sockets are there too.
FOLDER = "/dev/shm"
FILES = f"{FOLDER}/files"
# A guest's memory, if its monitor keeps that in a file. It is removed when the monitor is ended.
LIVE_MEMORY = f"{FOLDER}/memory"
AGENT_SOCKET, CONTROL_SOCKET = "agent", "control"

# Longer than any that a client can name.
_KEY, _CHORE_KEY = "monitor".ljust(300), "chore".ljust(300)
_FILES_SLOT = 32
_KEPT_BYTES = 2 * KIB
_LOOK_S = 0.003
# How long a monitor takes to exit, once its sockets have closed.
_EXIT_PATIENCE_S = 10

T = TypeVar("T")


def drive_path(number: int) -> str:
    return f"{FOLDER}/drive{number}"


def first_steps(drive_paths: Sequence[str]) -> bytes:
    plan = MachinePlan()
    plan.make_folder("files")
    # As a mount of its own, from which `..` leads nowhere.
    plan.clone_tree(_FILES_SLOT, "files", Mount.NO_SUID | Mount.NO_DEVICES | Mount.NO_EXEC)
    for slot, path in enumerate(drive_paths, _FILES_SLOT + 1):
        plan.open(slot, path, os.O_RDONLY)
    return bytes(plan)


class Cell:
    def __init__(self, container: Container, folder: str, first_id: int, shape: Shape) -> None:
        self.container = container
        self.folder = folder
        # As the host sees it.
        self.monitor_id = first_id + CALL_USER.uid
        self._shape = shape
        self._agent = container.agent

    def path(self, name: str) -> str:
        """On the host, of a file in `FILES`."""
        return f"{self.folder}/files/{name}"

    def new_file(self, name: str) -> str:
        """An empty one, which the monitor can write."""
        self.discard(name)
        os.close(os.open(path := self.path(name), os.O_CREAT | os.O_EXCL, 0o600))
        os.chown(path, self.monitor_id, self.monitor_id)
        return path

    def discard(self, *names: str) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                os.unlink(self.path(name))

    async def put(self, path: str, text: str) -> None:
        await self._agent.write_file(path, text.encode(), 0o644, CALL_USER.owner)

    async def run(self, *argv: str, env: dict[str, str] | None = None, rules: bytes = b"") -> None:
        """Start the monitor, in the place of any earlier one. `rules` is a seccomp filter."""
        await self.end()
        plan = MachinePlan()
        for name in (AGENT_SOCKET, CONTROL_SOCKET):
            plan.remove_tree(f"{FOLDER}/{name}")
        plan.offer(_FILES_SLOT, FILES)
        for number in range(len(self._shape.drives)):
            plan.offer(_FILES_SLOT + 1 + number, drive_path(number))
        await self._spawn(_KEY, argv, env or {}, rules, plan)

    async def copy_memory(self, name: str, saves: bool) -> None:
        """Between `LIVE_MEMORY` and a file in `FILES`. It is done inside, to be charged there."""
        plan = MachinePlan()
        plan.enter_folder(_FILES_SLOT)
        plan.copy_memory(LIVE_MEMORY, name, saves)
        await self._run_chore(plan)

    async def end_chore(self) -> None:
        """One that its caller gave up on, or that an earlier daemon began."""
        if await self._stop(_CHORE_KEY):
            self._agent.release(_CHORE_KEY)

    async def end(self) -> None:
        if await self._stop(_KEY):
            if self._shape.has_memory_file:
                (plan := MachinePlan()).remove_tree(LIVE_MEMORY)
                await self._run_chore(plan)
            self._agent.release(_KEY)

    async def _stop(self, key: str) -> bool:
        if is_there := await self._agent.has(key):
            self._agent.stop(key)
            await self._agent.wait(key)
        return is_there

    async def _run_chore(self, plan: MachinePlan) -> None:
        """Beside the monitor, and with no more rights."""
        await self.end_chore()
        await self._spawn(_CHORE_KEY, ("true",), {}, b"", plan)
        ended = await self._agent.wait(_CHORE_KEY)
        self._agent.release(_CHORE_KEY)
        if ended.code or ended.setup_error:
            raise ended.setup_error or DSecError("the work on the guest's memory was killed")

    async def _spawn(
        self, key: str, argv: Sequence[str], env: dict[str, str], rules: bytes, last: MachinePlan
    ) -> None:
        confinement, plan = self.container.confinement(CALL_USER, FOLDER), MachinePlan()
        if rules:
            plan.seccomp(rules)
        plan.extend(confinement.plan + bytes(last))
        spawn = Spawn(
            programs=(argv[0],),
            arguments=tuple(argv[1:]),
            env={"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin", **env},
            confinement=replace(confinement, plan=bytes(plan)),
            bounds=Bounds(head_bytes=1, tail_bytes=_KEPT_BYTES),
        )
        await self._agent.spawn(key, spawn)

    async def loss(self) -> AgentLost:
        """Why a monitor that ends with its guest has hung up."""
        try:
            async with asyncio.timeout(_EXIT_PATIENCE_S):
                ended = await self._agent.wait(_KEY)
        except TimeoutError:
            return GuestDied("the guest hung up on its node")
        words = await self._last_words(ended)
        # QEMU exits with 0 on a signal too.
        if ended.code or "terminating on signal" in words:
            return AgentLost(f"the virtual machine's monitor {words}")
        return GuestDied("the guest's kernel crashed, restarted or powered off")

    async def unless_it_ends(self, step: Awaitable[T]) -> T:
        """For a step of a start, which would wait for ever for a monitor that has ended."""
        working, ending = asyncio.ensure_future(step), asyncio.create_task(self._agent.wait(_KEY))
        try:
            await asyncio.wait([working, ending], return_when=asyncio.FIRST_COMPLETED)
            if working.done() and not isinstance(working.exception(), AgentLost | ConnectionError):
                return working.result()
            # Its last words say more than a broken connection does.
            if not (await asyncio.wait([ending], timeout=_EXIT_PATIENCE_S))[0]:
                return working.result()
            kind = DSecError if ending.result().signal else Unsupported
            words = await self._last_words(ending.result())
            raise kind(f"the virtual machine did not start: its monitor {words}")
        finally:
            working.cancel()
            ending.cancel()
            await asyncio.gather(working, ending, return_exceptions=True)

    async def connect(self, name: str) -> socket.socket:
        """To a socket in `FOLDER`, as soon as the monitor listens there."""
        while True:
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            try:
                with self.address(name) as address:
                    connection.connect(address)
                return connection
            except (FileNotFoundError, ConnectionRefusedError, BlockingIOError):
                connection.close()
            except BaseException:
                connection.close()
                raise
            await asyncio.sleep(_LOOK_S)

    @contextmanager
    def address(self, name: str) -> Iterator[str]:
        """Of a socket in `FOLDER`. No link that the monitor has put in its place is followed."""
        if self._agent.channel.closed.is_set():
            raise self._agent.channel.loss()  # Its pid may be another's by now.
        path = f"/proc/{self.container.pid}/root{FOLDER}/{name}"
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                raise OSError(errno.ENOTSOCK, os.strerror(errno.ENOTSOCK), "reach the monitor")
            yield f"/proc/self/fd/{descriptor}"
        finally:
            os.close(descriptor)

    async def _last_words(self, ended: Exit) -> str:
        how = (
            f"was killed by signal {ended.signal}" if ended.signal else f"exited with {ended.code}"
        )
        if error := ended.setup_error:
            return f"can't {error.filename}: {error.strerror}"
        streams: dict[Stream, Chunk] = {"stderr": ended.stderr, "stdout": ended.stdout}
        for stream, first in streams.items():
            output = await self._agent.whole_output(_KEY, stream, first, 1 + _KEPT_BYTES)
            if lines := output.data.decode(errors="replace").strip().splitlines():
                # A panic ends in a long trace, so the agent's own word is looked for first.
                line = next((line for line in lines if "dsec-agent:" in line), lines[-1])
                return f"{how}: {''.join(filter(str.isprintable, line))[:300]}"
        return how
