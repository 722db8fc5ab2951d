"""What goes to an agent and what comes back. Readers check every field, and raise `ValueError`."""

import os
from enum import IntEnum, auto
from typing import NamedTuple

from msgspec import Struct

from dsec.frames import BadFrame, Fields, pack, string_list
from dsec.plan import NO_SLOT, Readings
from dsec.spec import Terminal

VERSION = 1
# Fewer say nothing: a timeout of a few milliseconds allows no more.
_MIN_SAMPLES = 8
# As in gauges.c.
_MAX_GAUGES = 8


class Kind(IntEnum):
    # What it leaves in the background lives on.
    COMMAND = 0
    # When it ends, everything in the sandbox does.
    SCRIPT = auto()
    # Its input is a socket, on which it also reports the status of each command.
    SHELL = auto()
    # When it ends, everything does but the interpreter. With no program, that forks it.
    CALL = 5
    INTERPRETER = auto()


class Cause(IntEnum):
    """Why a command ended."""

    ITSELF = 0
    TIMEOUT = auto()
    STOP = auto()


class Audience(IntEnum):
    """Who gets a signal."""

    PROCESS = 0
    SANDBOX = auto()
    GROUP = auto()
    # The sandbox, but for the process itself.
    OTHERS = auto()


class Confinement(Struct, frozen=True):
    """How a command gets from the agent's rights to its own. The backend writes it."""

    plan: bytes
    uid: int
    # The command is born in this cgroup if it can be, and else runs `join_plan`.
    cgroup_slot: int = NO_SLOT
    join_plan: bytes = b""


class Bounds(Struct, frozen=True, kw_only=True):
    # Zero is no timeout.
    timeout_s: float = 0
    # How much of the start and of the end of each stream is kept.
    head_bytes: int = 0
    tail_bytes: int = 0
    # How long the command waits for a reader, before unread bytes are dropped.
    patience_s: float = 0

    def __bytes__(self) -> bytes:
        timeout_ms = max(round(self.timeout_s * 1000), 1) if self.timeout_s else 0
        return pack(timeout_ms, self.head_bytes, self.tail_bytes, int(self.patience_s * 1000))


class ScriptSettings(Struct, frozen=True, kw_only=True):
    # A script that ends within this time has its start and its end told at once.
    quiet_ms: int = 0
    # Between the SIGTERM at the timeout and the SIGKILL.
    grace_ms: int
    warn_after_ms: int
    warning_signal: int
    warning_audience: Audience
    # Files that get a copy of stdout and stderr, up to a limit each.
    sink_slots: tuple[int, int]
    sink_bytes: int

    def __bytes__(self) -> bytes:
        warning = (self.warn_after_ms, self.warning_signal, self.warning_audience)
        return pack(self.quiet_ms, self.grace_ms, *warning, self.sink_bytes, *self.sink_slots)


class Spawn(Struct, frozen=True, kw_only=True):
    kind: Kind = Kind.COMMAND
    # The first of these that exists is executed.
    programs: tuple[str, ...]
    arguments: tuple[str, ...]
    env: dict[str, str]
    confinement: Confinement
    bounds: Bounds
    stdin: bytes = b""
    keeps_stdin_open: bool = False
    terminal: Terminal | None = None
    script: ScriptSettings | None = None

    def __bytes__(self) -> bytes:
        confinement, terminal = self.confinement, self.terminal
        command = pack(
            string_list(self.programs),
            string_list(self.arguments),
            string_list(map("=".join, self.env.items())),
            confinement.plan,
            confinement.join_plan,
            confinement.cgroup_slot,
            confinement.uid,
            self.stdin,
            self.keeps_stdin_open,
            *((1, terminal.rows, terminal.columns) if terminal else (0, 0, 0)),
        )
        return pack(self.kind) + bytes(self.bounds) + command + bytes(self.script or b"")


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
    # With a timeout: the share of its time in which it ran or waited for a CPU, by samples.
    ready_share: float
    # And in which it was held in the kernel, as by a read. 1 if the samples can't tell.
    blocked_share: float
    # For the whole sandbox, as far as pid 1 can tell without a cgroup.
    cpu_seconds: float
    max_rss_bytes: int
    sink_errno: int
    # The step that failed before the command could be executed.
    setup_error: OSError | None
    stdout: Chunk
    stderr: Chunk
    # About the file that the request named.
    file_is_missing: bool
    # A script's, unless its agent is of an earlier release.
    readings: Readings = {}


class Resting(NamedTuple):
    # The node's own. Zero while the sandbox runs.
    note: int
    # How long its earlier rests took, and this one so far.
    before_s: float
    for_s: float


class FileStatus(NamedTuple):
    mode: int
    size_bytes: int
    mtime_ns: int
    uid: int
    gid: int
    link_target: bytes


def read_hello(fields: Fields) -> int:
    if (version := fields.number()) != VERSION:
        raise BadFrame(f"it speaks version {version}, not {VERSION}")
    return fields.count()


def read_time(fields: Fields) -> float:
    return fields.count() / 1e9


def read_resting(fields: Fields) -> Resting:
    return Resting(fields.count(), fields.count() / 1e3, fields.count() / 1e3)


def read_chunk(fields: Fields) -> Chunk:
    return Chunk(fields.count(), fields.data(), bool(fields.number()))


def read_status(fields: Fields) -> FileStatus:
    mode, size_bytes, mtime_ns = fields.count() & 0o177777, fields.count(), fields.number()
    return FileStatus(mode, size_bytes, mtime_ns, fields.count(), fields.count(), fields.data())


def read_file_chunk(fields: Fields) -> tuple[FileStatus, bytes]:
    return read_status(fields), fields.data()


def read_listing(fields: Fields) -> tuple[list[tuple[str, FileStatus]], int]:
    entries, position = [], 0
    while fields:
        position, name = fields.number(), fields.text()
        if name in ("", ".", "..") or "/" in name or "\0" in name:
            raise BadFrame(f"{name!r} is not a file name")
        entries.append((name, read_status(fields)))
    return entries, position


def read_exit(fields: Fields) -> Exit:
    status = fields.count()
    signal = status & 0x7F
    return Exit(
        code=128 + signal if signal else status >> 8 & 0xFF,
        signal=signal,
        cause=Cause(fields.number()),
        started_at=read_time(fields),
        duration_s=fields.count() / 1e3,
        ready_share=_share(samples := fields.count(), fields.count(), unknown=0),
        blocked_share=_share(samples, fields.count(), unknown=1),
        cpu_seconds=fields.count() / 1e6,
        max_rss_bytes=fields.count(),
        sink_errno=fields.count() & 0xFFF,
        setup_error=_setup_error(fields.data()),
        stdout=read_chunk(fields),
        stderr=read_chunk(fields),
        file_is_missing=bool(fields.number()),
        readings=_readings(fields),
    )


def _readings(fields: Fields) -> Readings:
    return {fields.text(): fields.data() for _ in range(_MAX_GAUGES) if fields}


def _share(samples: int, count: int, unknown: float) -> float:
    return count / samples if samples >= _MIN_SAMPLES else unknown


def _setup_error(report: bytes) -> OSError | None:
    if not report:
        return None
    number, _, purpose = report.decode(errors="replace").partition(" ")
    code = int(number) & 0xFFF
    return OSError(code, os.strerror(code), purpose)
