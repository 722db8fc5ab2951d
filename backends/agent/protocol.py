"""What the node can ask of an agent. Every request is safe to repeat after a reconnection."""

import asyncio
import errno
import os
from collections.abc import AsyncIterator, Callable
from enum import IntEnum, auto
from typing import NamedTuple, TypeVar

from msgspec import Struct

from dsec.api import Stream
from dsec.backends.agent.channel import AgentLost, Channel
from dsec.frames import BadFrame, Fields, pack, string_list
from dsec.plan import NO_SLOT, Owner
from dsec.units import MIB

VERSION = 1
CHUNK_BYTES = MIB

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


class Cause(IntEnum):
    """Why a command ended."""

    ITSELF = 0
    TIMEOUT = 1
    STOP = 2


class Confinement(Struct, frozen=True):
    """How a command gets from the agent's rights to its own. The backend writes it."""

    plan: bytes
    uid: int
    # The command is born in this cgroup if it can be, and else runs `join_plan`.
    cgroup_slot: int = NO_SLOT
    join_plan: bytes = b""


class Command(Struct, frozen=True, kw_only=True):
    argv: list[str]
    env: dict[str, str]
    confinement: Confinement
    # SIGTERM comes at the timeout and SIGKILL after the grace. Zero is no timeout.
    timeout_ms: int = 0
    grace_ms: int = 0
    warn_after_ms: int = 0
    warning_signal: int = 0
    warn_all: bool = False
    # How much of each stream is kept.
    head_bytes: int
    tail_bytes: int
    # Files that get a copy of stdout and stderr, up to a limit each.
    sink_slots: tuple[int, int] = (NO_SLOT, NO_SLOT)
    sink_bytes: int = 0


class Chunk(NamedTuple):
    """Output from `offset` on, which is past the offset asked for if bytes were dropped."""

    offset: int
    data: bytes
    end: bool


class Exit(Struct, frozen=True, kw_only=True):
    # 128 plus the number of the signal, if one ended the command.
    code: int
    signal: int
    cause: Cause
    started_at: float
    duration_s: float
    # At a timeout, the longest that one of its threads had waited for a CPU.
    run_delay_s: float
    # For the whole sandbox, as far as pid 1 can tell without a cgroup.
    cpu_seconds: float
    max_rss_bytes: int
    sink_errno: int
    # The step that failed before the command could be executed.
    setup_error: OSError | None
    stdout: Chunk
    stderr: Chunk


class FileStatus(NamedTuple):
    mode: int
    size_bytes: int
    mtime: int


class Agent:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel

    async def hello(self) -> int:
        """The agent's pid on the host."""
        return await _parsed(self.channel.ask(Verb.HELLO), read_hello)

    def exit(self) -> None:
        self.channel.tell(Verb.EXIT)

    async def spawn(self, key: str, command: Command) -> float:
        """Start the command unless `key` has been started, and say when it was."""
        confinement = command.confinement
        fields = pack(
            key,
            string_list(command.argv),
            string_list(map("=".join, command.env.items())),
            confinement.plan,
            confinement.join_plan,
            confinement.cgroup_slot,
            confinement.uid,
            command.timeout_ms,
            command.grace_ms,
            command.warn_after_ms,
            command.warning_signal,
            command.warn_all,
            command.head_bytes,
            command.tail_bytes,
            command.sink_bytes,
            *command.sink_slots,
        )
        return await _parsed(self.channel.ask(Verb.SPAWN, fields), Fields.count) / 1e9

    async def wait(self, key: str, output_bytes: int) -> Exit:
        return await _parsed(self.channel.ask(Verb.WAIT, pack(key, output_bytes)), _read_exit)

    def signal(self, key: str, number: int, to_all: bool) -> None:
        self.channel.tell(Verb.SIGNAL, pack(key, number, to_all, 0))

    def stop(self, key: str, grace_s: float) -> None:
        self.channel.tell(Verb.SIGNAL, pack(key, 0, True, int(grace_s * 1000)))

    async def read_output(self, key: str, stream: Stream, offset: int, wait_s: float) -> Chunk:
        """The next kept bytes, or none if there are none within `wait_s`."""
        fields = pack(key, stream == "stderr", offset)
        reply = self.channel.ask(Verb.READ_OUTPUT, fields, max(int(wait_s * 1000), 1))
        try:
            return await _parsed(reply, _read_chunk)
        except OSError as error:
            if error.errno != errno.ETIME:
                raise
            return Chunk(offset, b"", False)

    async def write_file(self, path: str, data: bytes, mode: int, owner: Owner) -> None:
        """`mode` and `owner` are for a file that is new."""
        for offset in range(0, len(data) or 1, CHUNK_BYTES):
            chunk = data[offset : offset + CHUNK_BYTES]
            await self.channel.ask(Verb.WRITE_FILE, pack(path, offset, mode, *owner, chunk))

    async def read_file(
        self, path: str, offset: int = 0, follow: bool = True
    ) -> tuple[FileStatus, bytes]:
        """Up to `CHUNK_BYTES` of a regular file."""
        reply = self.channel.ask(Verb.READ_FILE, pack(path, offset, follow))
        return await _parsed(reply, lambda fields: (_read_status(fields), fields.data()))

    async def list_folder(self, path: str) -> AsyncIterator[tuple[str, FileStatus]]:
        """Its entries, of which the caller must bound the number."""
        position = 0
        while page := await _parsed(
            self.channel.ask(Verb.LIST_FOLDER, pack(path, position)), _read_entries
        ):
            position = page[-1][0]
            for _, name, status in page:
                yield name, status


async def _parsed(reply: asyncio.Future[Fields], read: Callable[[Fields], T]) -> T:
    fields = await reply
    try:
        return read(fields)
    except ValueError as error:
        raise AgentLost(f"the sandbox's agent broke the protocol: {error}") from None


def read_hello(fields: Fields) -> int:
    if (version := fields.number()) != VERSION:
        raise BadFrame(f"it speaks version {version}, not {VERSION}")
    return fields.count()


def _read_chunk(fields: Fields) -> Chunk:
    return Chunk(fields.count(), fields.data(), bool(fields.number()))


def _read_status(fields: Fields) -> FileStatus:
    return FileStatus(fields.count() & 0o177777, fields.count(), fields.number())


def _read_entries(fields: Fields) -> list[tuple[int, str, FileStatus]]:
    entries = []
    while fields:
        position, name = fields.number(), fields.text()
        if name in ("", ".", "..") or "/" in name or "\0" in name:
            raise BadFrame(f"{name!r} is not a file name")
        entries.append((position, name, _read_status(fields)))
    return entries


def _read_exit(fields: Fields) -> Exit:
    status = fields.count()
    signal = status & 0x7F
    return Exit(
        code=128 + signal if signal else status >> 8 & 0xFF,
        signal=signal,
        cause=Cause(fields.number()),
        started_at=fields.count() / 1e9,
        duration_s=fields.count() / 1e3,
        run_delay_s=fields.count() / 1e9,
        cpu_seconds=fields.count() / 1e6,
        max_rss_bytes=fields.count(),
        sink_errno=fields.count() & 0xFFF,
        setup_error=_setup_error(fields.data()),
        stdout=_read_chunk(fields),
        stderr=_read_chunk(fields),
    )


def _setup_error(report: bytes) -> OSError | None:
    if not report:
        return None
    number, _, purpose = report.decode(errors="replace").partition(" ")
    code = int(number) & 0xFFF
    return OSError(code, os.strerror(code), purpose)
