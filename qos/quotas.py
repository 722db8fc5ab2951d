"""Project quotas, by which a filesystem that has them bounds a sandbox's writes exactly."""

import ctypes
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from dsec.units import KIB

_QUOTACTL_FD = 443
# Commands of quotactl, for the quotas of projects.
_GET_STATE, _GET, _SET = (command << 8 | 2 for command in (0x5805, 0x800007, 0x800008))
_ENFORCES_PROJECTS, _BOTH_LIMITS = 0x20, 0x5
_QUOTA = struct.Struct("=8QI4x")
_GET_ATTRIBUTES, _SET_ATTRIBUTES, _INHERITS = 0x801C581F, 0x401C5820, 0x200
_ATTRIBUTES = struct.Struct("=5I8x")
# Far above the ids that people give to projects.
_FIRST_PROJECT = 1 << 30
_BYTES_PER_FILE = 4 * KIB


def are_enforced(folder: str) -> bool:
    state = ctypes.create_string_buffer(256)
    try:
        with _opened(folder) as descriptor:
            _control(descriptor, _GET_STATE, 0, state)
    except OSError:
        return False
    return os.geteuid() == 0 and bool(struct.unpack_from("=2xH", state)[0] & _ENFORCES_PROJECTS)


def begin(folder: str) -> None:
    """What is made in a sandbox's folder from now on is of its project, with all below it."""
    with _opened(folder) as descriptor:
        _assign(descriptor, _project(descriptor))


def bound(folder: str, limit_bytes: int) -> None:
    """Zero lifts the bound. What the daemon makes in the folder from now on is outside it."""
    with _opened(folder) as descriptor:
        _assign(descriptor, 0)
        limits = (limit_bytes // KIB, 0, 0, limit_bytes // _BYTES_PER_FILE, 0, 0, 0, 0)
        quota = ctypes.create_string_buffer(_QUOTA.pack(*limits, _BOTH_LIMITS))
        _control(descriptor, _SET, _project(descriptor), quota)


def used_bytes(folder: str) -> int:
    quota = ctypes.create_string_buffer(_QUOTA.size)
    with _opened(folder) as descriptor:
        _control(descriptor, _GET, _project(descriptor), quota)
    _, _, space_bytes, _, _, files, *_ = _QUOTA.unpack(quota.raw)
    return int(max(space_bytes, files * _BYTES_PER_FILE))


def _project(folder: int) -> int:
    """By its inode, so that all the nodes and daemons on a filesystem agree with no record."""
    return _FIRST_PROJECT + os.fstat(folder).st_ino % _FIRST_PROJECT


def _assign(folder: int, project: int) -> None:
    flags, *sizes, _, last = _ATTRIBUTES.unpack(
        fcntl.ioctl(folder, _GET_ATTRIBUTES, bytes(_ATTRIBUTES.size))
    )
    flags = flags | _INHERITS if project else flags & ~_INHERITS
    fcntl.ioctl(folder, _SET_ATTRIBUTES, _ATTRIBUTES.pack(flags, *sizes, project, last))


def _control(folder: int, command: int, project: int, data: ctypes.Array[ctypes.c_char]) -> None:
    numbers = map(ctypes.c_long, (_QUOTACTL_FD, folder, command, project))
    if ctypes.CDLL(None, use_errno=True).syscall(*numbers, data) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "use project quotas")


@contextmanager
def _opened(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
