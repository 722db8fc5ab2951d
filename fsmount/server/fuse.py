"""A FUSE filesystem of one folder that can't be listed, after the kernel's uapi/linux/fuse.h."""

import asyncio
import errno
import os
import socket
import stat
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from struct import Struct
from typing import NamedTuple, Protocol

from dsec.errors import DSecError
from dsec.fsmount.detached import mount_detached

# length, operation, id, file, the caller's thread.
_REQUEST = Struct("<IIQQ8xI4x")
# length, negative errno, id.
_REPLY = Struct("<IiQ")
# offset, size.
_READ = Struct("<8xQI")
# major, minor, read-ahead, flags, requests in the background, congestion, largest write, pages.
_INIT = Struct("<IIIIHHI4xH34x")
# inode, size, mode, links.
_ATTRIBUTES = Struct("<QQ44xII20x")
# file, and for how long its attributes hold.
_ENTRY, _VALID_FOR = Struct("<Q16xQ8x"), Struct("<Q8x")
# handle, flags.
_OPENED = Struct("<QI4x")
# file, chunk.
_USE = Struct("<QQ")

# In the number of a file whose pages are kept, so that guests can share them. Without this bit, a
# file's number is its handle.
CACHED = 1

_VERSION = 7, 31
_ASYNC_READ, _ASYNC_DIRECT_IO, _MAX_PAGES = 1, 1 << 15, 1 << 22
# Data skips this file's page cache, since EROFS has its own. So each read is in its reader's name.
_DIRECT_IO, _KEEP_CACHE = 1, 2
_ROOT, _FOR_EVER_S, _MANY, _MAX_REQUEST_BYTES, _MAX_READ_BYTES = 1, 2**31, 0xFFFF, 8192, 1 << 20
# Only of the files that are cached. A guest's fault maps no more than this of what is read for it.
_READ_AHEAD_BYTES = 64 << 10
# Uses are gathered for this long, so that warm reads seldom wake Python.
_USES_PAUSE_S = 0.005


class _Operation(IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    OPEN = 14
    READ = 15
    RELEASE = 18
    INIT = 26
    BATCH_FORGET = 42


class Read(NamedTuple):
    id: int
    thread: int
    file: int
    offset: int
    size_bytes: int


class Files(Protocol):
    """Each call raises `KeyError` for a file that is not there."""

    def find(self, name: str) -> int: ...
    def size_bytes(self, file: int) -> int: ...
    def opened(self, file: int, change: int) -> None: ...
    def used(self, file: int, chunk_index: int) -> None: ...
    def read(self, read: Read) -> None:
        """It must be answered or refused, now or later."""


class Session:
    """Its descriptors stay open until the process ends.

    The kernel drops a process's locks before its files. So whoever has had an error from a dead
    mount finds the pid file unlocked.
    """

    def __init__(self, program: str, tables: int, chunks_folder: str) -> None:
        self._fuse = os.open("/dev/fuse", os.O_RDWR)
        owner = {"user_id": os.geteuid(), "group_id": os.getegid(), "allow_other": None}
        root = mount_detached("fuse", fd=self._fuse, rootmode=f"{stat.S_IFDIR:o}", **owner)
        self.path = f"/proc/{os.getpid()}/fd/{root}"
        self._requests, requests = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._requests.setblocking(False)
        self._uses, uses = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        fds = (self._fuse, tables, os.open(chunks_folder, os.O_PATH), requests.fileno(), uses)
        with requests:
            self._fast_half = subprocess.Popen(
                [program, "--layers", *map(str, fds)],
                pass_fds=fds,
                stderr=subprocess.DEVNULL,
                env={},
            )

    def check(self) -> None:
        """Nothing could end a read that the fast half has taken and does not answer."""
        if os.waitid(os.P_PID, self._fast_half.pid, os.WEXITED | os.WSTOPPED | os.WNOHANG):
            raise DSecError("its other half was stopped")

    def end(self) -> None:
        self._fast_half.kill()
        self._fast_half.wait()

    def answer(self, request_id: int, pieces: Sequence[bytes | memoryview], error: int = 0) -> None:
        header = _REPLY.pack(_REPLY.size + sum(map(len, pieces)), -error, request_id)
        with suppress(FileNotFoundError):  # The request was withdrawn.
            os.writev(self._fuse, [header, *pieces])

    def refuse(self, request_id: int, error: int) -> None:
        self.answer(request_id, (), error)

    async def serve(self, files: Files) -> None:
        loop = asyncio.get_running_loop()
        failure: asyncio.Future[None] = loop.create_future()

        def take_request() -> None:
            try:
                with suppress(BlockingIOError):
                    self._handle(files, self._requests.recv(_MAX_REQUEST_BYTES))
            except Exception as error:  # noqa: BLE001 (it is raised below)
                loop.remove_reader(self._requests)
                failure.set_exception(error)

        loop.add_reader(self._requests, take_request)
        try:
            await failure
        finally:
            loop.remove_reader(self._requests)

    def _handle(self, files: Files, request: bytes) -> None:
        if not request:
            raise DSecError("its other half has died")
        _, operation, request_id, file, thread = _REQUEST.unpack_from(request)
        body = request[_REQUEST.size :]
        try:
            if operation == _Operation.READ:
                self._take_uses(files)
                files.read(Read(request_id, thread, file, *_READ.unpack_from(body)))
            elif operation not in (_Operation.FORGET, _Operation.BATCH_FORGET):
                self.answer(request_id, [_reply(files, operation, file, body)])
        except KeyError:
            self.refuse(request_id, errno.ENOENT)
        except NotImplementedError:
            self.refuse(request_id, errno.ENOSYS)

    async def watch_uses(self, files: Files) -> None:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        while True:
            loop.add_reader(self._uses, ready.set)
            await ready.wait()
            loop.remove_reader(self._uses)
            ready.clear()
            self._take_uses(files)
            await asyncio.sleep(_USES_PAUSE_S)

    def _take_uses(self, files: Files) -> None:
        with suppress(BlockingIOError):
            for file, index in dict.fromkeys(_USE.iter_unpack(os.read(self._uses, 1 << 16))):
                with suppress(KeyError):
                    files.used(file, index)


def _reply(files: Files, operation: int, file: int, body: bytes) -> bytes:
    match operation:
        case _Operation.INIT:
            flags = _ASYNC_READ | _ASYNC_DIRECT_IO | _MAX_PAGES
            pages = _MAX_READ_BYTES // os.sysconf("SC_PAGESIZE")
            return _INIT.pack(*_VERSION, _READ_AHEAD_BYTES, flags, _MANY, _MANY, 4096, pages)
        case _Operation.LOOKUP:
            file = files.find(os.fsdecode(body.rstrip(b"\0")))
            return _ENTRY.pack(file, _FOR_EVER_S) + _attributes(files, file)
        case _Operation.GETATTR:
            return _VALID_FOR.pack(_FOR_EVER_S) + _attributes(files, file)
        case _Operation.OPEN:
            files.opened(file, +1)
            is_cached = file & CACHED
            return _OPENED.pack(
                file - is_cached, _KEEP_CACHE if is_cached else _DIRECT_IO | _KEEP_CACHE
            )
        case _Operation.RELEASE:
            files.opened(file, -1)
            return b""
    raise NotImplementedError


def _attributes(files: Files, file: int) -> bytes:
    if file == _ROOT:
        return _ATTRIBUTES.pack(file, 0, stat.S_IFDIR | 0o500, 2)
    return _ATTRIBUTES.pack(file, files.size_bytes(file), stat.S_IFREG | 0o400, 1)
