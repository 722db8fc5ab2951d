"""A locked file that says which process runs a daemon. The lock ends with the process."""

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsec.errors import Conflict

# struct flock on 64-bit Linux: type, whence, start, length, pid.
_FLOCK = struct.Struct("hhqqi4x")


def claim(path: Path) -> int:
    """Hold the file until this process ends, or closes the descriptor that this returns."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        os.close(descriptor)
        raise Conflict(f"{path.stem} already runs in {path.parent} (pid {holder(path)})") from None
    return descriptor


@contextmanager
def held(path: Path) -> Iterator[None]:
    """No daemon can start meanwhile."""
    descriptor = claim(path)
    try:
        yield
    finally:
        os.close(descriptor)


def holder(path: Path) -> int | None:
    """The pid of the live daemon. The kernel answers, so it is never stale."""
    try:
        with path.open("rb") as file:
            query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
            kind, _, _, _, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, query))
    except FileNotFoundError:
        return None
    return None if kind == fcntl.F_UNLCK else int(pid)
