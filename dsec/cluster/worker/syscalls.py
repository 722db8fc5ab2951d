"""The few system calls that Python lacks. A failure names the call's purpose."""

import ctypes
import os
from pathlib import Path

from dsec.plan import Mount

_SET_NO_NEW_PRIVILEGES = 38

_libc = ctypes.CDLL(None, use_errno=True)


def mount(kind: str, target: str | Path, flags: Mount, options: str = "", source: str = "") -> None:
    names = map(os.fsencode, (source or kind, target, kind))
    result = _libc.mount(*names, ctypes.c_ulong(flags), os.fsencode(options))
    _check(result, f"mount {source or kind} on {target}")


def bind(source: str | Path, target: str | Path, flags: Mount = Mount.NONE) -> None:
    mount("", target, Mount.BIND | flags, source=str(source))


def touch_files_as(number: int) -> None:
    """For the calling thread. It loses root's rights over files, and keeps the right to mount."""
    for change in (_libc.setfsgid, _libc.setfsuid):
        change(number)
        # Each returns the id from before, and never an error.
        if change(number) != number:
            raise PermissionError(1, "Operation not permitted", f"take the id {number}")


def give_up_root(number: int) -> None:
    _check(_libc.prctl(_SET_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))), "drop rights")
    os.setgroups([])
    os.setgid(number)
    os.setuid(number)


def load_module(path: Path) -> None:
    data = path.read_bytes()
    _check(_libc.init_module(data, ctypes.c_ulong(len(data)), b""), f"load {path.name}")


def _check(result: int, purpose: str) -> None:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number), purpose)
