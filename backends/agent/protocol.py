"""What the node can ask of an agent. Every request is safe to repeat after a reconnection.

A command has a key, and one that the agent does not have raises `ProcessLookupError`.
"""

import asyncio
import errno
from collections.abc import Awaitable, Callable
from enum import IntEnum, auto
from typing import Literal, TypeVar

from dsec.api import Stream
from dsec.backends.agent import messages
from dsec.backends.agent.channel import Channel, abandon
from dsec.backends.agent.messages import Audience, Bounds, Chunk, Exit, FileStatus, Resting, Spawn
from dsec.calls import CHUNK_BYTES, Output
from dsec.frames import Fields, pack
from dsec.plan import Owner
from dsec.spec import Terminal
from dsec.units import MIB

# A command that waits for its reader also keeps what was in its pipe when it ended.
_LARGEST_PIPE_BYTES = MIB
_MAX_DSNAP_BYTES = 60_000
_WATCHING, _CONSUMING, _GIVING_UP = range(3)
_ENTRY_KINDS = {"folder": 0, "symlink": 1, "hardlink": 2}

T = TypeVar("T")


class Verb(IntEnum):
    HELLO = 0
    EXIT = auto()
    SPAWN = auto()
    WAIT = auto()
    SIGNAL = auto()
    READ_OUTPUT = auto()
    WRITE_FILE = auto()
    READ_FILE = auto()
    LIST_FOLDER = auto()
    WRITE_INPUT = auto()
    RESIZE = auto()
    RELEASE = auto()
    STAT = auto()
    MAKE_ENTRY = auto()
    SET_ATTRIBUTES = auto()
    RUN_IN_SHELL = auto()
    CONNECT = auto()
    PAUSE = auto()
    RESUME = auto()
    AWAIT_DSNAP = auto()
    ANSWER_DSNAP = auto()
    REST = auto()
    CLEAR = auto()
    CALL = auto()
    PLAN = auto()


class Agent:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel

    async def hello(self) -> int:
        """The agent's pid on the host."""
        return await self._parsed(self.channel.ask(Verb.HELLO), messages.read_hello)

    def exit(self) -> None:
        self.channel.tell(Verb.EXIT)

    async def spawn(self, key: str, spawn: Spawn) -> float:
        """Start the command unless `key` has been started, and say when it was."""
        reply = self.channel.ask(Verb.SPAWN, pack(key) + bytes(spawn))
        return await self._parsed(reply, messages.read_time)

    async def run_in_shell(
        self, key: str, shell: str, bounds: Bounds, mark: int, text: str, question: str
    ) -> None:
        """Send `text` to the shell once it is free. `question` is sent after an interrupt."""
        fields = pack(key, shell) + bytes(bounds) + pack(mark, text, question)
        await self.channel.ask(Verb.RUN_IN_SHELL, fields)

    async def connect(self, key: str, bounds: Bounds, port: int, data: bytes) -> None:
        """Send `data` to a port on loopback. What comes back is the stdout of `key`."""
        await self.channel.ask(Verb.CONNECT, pack(key) + bytes(bounds) + pack(port, data))

    async def pause(self, by_signal: bool, wait_s: float) -> bool:
        """Hold all later requests until `resume`, and say whether any process runs.

        By then each is in its cgroups, and with `by_signal` has stopped.
        """
        reply = self.channel.ask(Verb.PAUSE, pack(by_signal), int(wait_s * 1000))
        self.channel.hold()
        return bool(await self._parsed(reply, Fields.number))

    async def resume(self) -> None:
        await self.channel.release(first=Verb.RESUME)

    async def rest(self, note: int | None = None) -> Resting:
        """Stop the commands' clock and keep `note`, or with zero start it again. None only asks.

        Meanwhile no command starts, and what `pause` stopped stays so.
        """
        reply = self.channel.ask(Verb.REST, pack(-1 if note is None else note))
        return await self._parsed(reply, messages.read_resting)

    def await_dsnap(self) -> Awaitable[tuple[int, bytes]]:
        """The number of a `dsnap` inside, and the name that it asks for. It is sent at once."""
        return self._parsed(
            self.channel.ask(Verb.AWAIT_DSNAP), lambda got: (got.count(), got.data())
        )

    def answer_dsnap(self, number: int, exit_code: int, text: str) -> None:
        answer = bytes([exit_code]) + text.encode(errors="replace")[:_MAX_DSNAP_BYTES]
        self.channel.tell(Verb.ANSWER_DSNAP, pack(number, answer))

    async def has(self, key: str) -> bool:
        try:
            await self.read_output(key, "stdout", 2**62, wait_s=0)
        except ProcessLookupError:
            return False
        return True

    async def wait(self, key: str, output_bytes: int = 0) -> Exit:
        reply = self.channel.ask(Verb.WAIT, pack(key, output_bytes, ""))
        return await self._parsed(reply, messages.read_exit)

    async def run(
        self,
        key: str,
        spawn: Spawn,
        output_bytes: int,
        on_start: Callable[[float], None],
        file: str = "",
    ) -> Exit:
        """`spawn` and then `wait`, in one exchange."""
        started, ended = self.channel.ask_together(
            (Verb.SPAWN, pack(key) + bytes(spawn)), (Verb.WAIT, pack(key, output_bytes, file))
        )
        try:
            on_start(await self._parsed(started, messages.read_time))
        except BaseException:
            abandon(ended)
            raise
        return await self._parsed(ended, messages.read_exit)

    async def clear(self, clearing: bytes) -> None:
        """End and release the last FnCall. `clearing` is the folders to empty, and then a plan."""
        await self.channel.ask(Verb.CLEAR, clearing)

    async def call(self, key: str, clearing: bytes, spawn: Spawn, output_bytes: int) -> Exit:
        """`clear`, `spawn` and `wait`, in one request."""
        fields = pack(clearing, pack(key) + bytes(spawn), pack(key, output_bytes, ""))
        return await self._parsed(self.channel.ask(Verb.CALL, fields), messages.read_exit)

    def release(self, key: str) -> None:
        self.channel.tell(Verb.RELEASE, pack(key))

    def signal(self, key: str, number: int, audience: Audience, serial: int = 0) -> None:
        self.channel.tell(Verb.SIGNAL, pack(key, number, audience, 0, serial))

    def stop(self, key: str, grace_s: float = 0) -> None:
        """Kill the command and all that it started. Only a script gets SIGTERM and a grace."""
        self.channel.tell(Verb.SIGNAL, pack(key, 0, 0, int(grace_s * 1000), 0))

    def resize(self, key: str, terminal: Terminal) -> None:
        self.channel.tell(Verb.RESIZE, pack(key, terminal.rows, terminal.columns))

    async def write_input(self, key: str, offset: int, data: bytes, close: bool) -> int:
        """Returns how much the command has been given in all."""
        # In rounds, so that a write whose caller has left does not stay in the agent.
        while True:
            try:
                reply = self.channel.ask(Verb.WRITE_INPUT, pack(key, offset, data, close), 1000)
                return await self._parsed(reply, Fields.count)
            except OSError as error:
                if error.errno != errno.ETIME:
                    raise
                await asyncio.sleep(0.01)

    async def read_output(
        self, key: str, stream: Stream, offset: int, wait_s: float, consume: bool = False
    ) -> Chunk:
        """The next kept bytes, or none if there are none within `wait_s`.

        With `consume`, all before `offset` is acknowledged, and the command waits for this reader.
        """
        fields = pack(key, stream == "stderr", offset, _CONSUMING if consume else _WATCHING)
        reply = self.channel.ask(Verb.READ_OUTPUT, fields, max(int(wait_s * 1000), 1))
        try:
            return await self._parsed(reply, messages.read_chunk)
        except OSError as error:
            if error.errno != errno.ETIME:
                raise
            return Chunk(offset, b"", False)

    def give_up_reading(self, key: str, stream: Stream) -> None:
        self.channel.tell(Verb.READ_OUTPUT, pack(key, stream == "stderr", 0, _GIVING_UP))

    async def whole_output(self, key: str, stream: Stream, first: Chunk, kept_bytes: int) -> Output:
        """All that was kept of a stream that has ended, and that starts with `first`."""
        parts, chunk = [first.data], first
        head_bytes = total_bytes = size_bytes = len(first.data)
        while not chunk.end:
            chunk = await self.read_output(key, stream, total_bytes, wait_s=1)
            parts.append(chunk.data)
            size_bytes += len(chunk.data)
            is_too_long = size_bytes > kept_bytes + _LARGEST_PIPE_BYTES
            if is_too_long or chunk.offset < total_bytes or not (chunk.data or chunk.end):
                raise self.channel.breach("the sandbox's agent sent output that makes no sense")
            total_bytes = chunk.offset + len(chunk.data)
            if total_bytes == size_bytes:
                head_bytes = total_bytes
        return Output(data=b"".join(parts), head_bytes=head_bytes, total_bytes=total_bytes)

    async def write_file(
        self, path: str, data: bytes, mode: int, owner: Owner, offset: int = 0
    ) -> None:
        """At offset 0 this empties the file, or makes it with `mode` and `owner`."""
        for start in range(0, len(data) or 1, CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            await self.channel.ask(Verb.WRITE_FILE, pack(path, offset + start, mode, *owner, chunk))

    async def make_entry(
        self, path: str, kind: Literal["folder", "symlink", "hardlink"], target: str, owner: Owner
    ) -> None:
        await self.channel.ask(Verb.MAKE_ENTRY, pack(path, _ENTRY_KINDS[kind], target, *owner))

    async def set_attributes(
        self,
        path: str,
        follow: bool,
        mode: int | None,
        mtime_ns: int | None,
        owner: tuple[int | None, int | None],
        capabilities: bytes,
    ) -> None:
        """What is None stays as it is."""
        mode, uid, gid = (-1 if number is None else number for number in (mode, *owner))
        mtime_ns = -(2**63) if mtime_ns is None else mtime_ns
        fields = pack(path, follow, mode, mtime_ns, uid, gid, capabilities)
        await self.channel.ask(Verb.SET_ATTRIBUTES, fields)

    async def read_file(
        self, path: str, offset: int = 0, follow: bool = True
    ) -> tuple[FileStatus, bytes]:
        """Up to `CHUNK_BYTES` of a regular file."""
        reply = self.channel.ask(Verb.READ_FILE, pack(path, offset, follow))
        return await self._parsed(reply, messages.read_file_chunk)

    async def stat(self, path: str, follow: bool) -> FileStatus:
        return await self._parsed(
            self.channel.ask(Verb.STAT, pack(path, follow)), messages.read_status
        )

    async def list_folder(
        self, path: str, position: int
    ) -> tuple[list[tuple[str, FileStatus]], int]:
        """A page of entries, empty at the end, and the position of the next page."""
        reply = self.channel.ask(Verb.LIST_FOLDER, pack(path, position))
        return await self._parsed(reply, messages.read_listing)

    async def _parsed(self, reply: asyncio.Future[Fields], read: Callable[[Fields], T]) -> T:
        fields = await reply
        try:
            return read(fields)
        except ValueError as error:
            raise self.channel.breach(f"the sandbox's agent broke the protocol: {error}") from None
