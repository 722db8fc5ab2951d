"""Mounts that lie in no tree. Each is reached by its descriptor, and ends with its last user."""

import ctypes
import os

_FSOPEN, _FSCONFIG, _FSMOUNT = 430, 431, 432
_SET_FLAG, _SET_STRING, _CREATE = 0, 1, 6
_CLOSE_ON_EXEC = 1


def mount_detached(kind: str, **options: str | int | None) -> int:
    """Read-only. An option of None is a flag. It blocks."""
    context = _call(kind, _FSOPEN, kind.encode(), _CLOSE_ON_EXEC)
    try:
        for key, value in {**options, "ro": None}.items():
            how, text = (_SET_FLAG, None) if value is None else (_SET_STRING, str(value).encode())
            _call(kind, _FSCONFIG, context, how, key.encode(), text, 0)
        _call(kind, _FSCONFIG, context, _CREATE, None, None, 0)
        return _call(kind, _FSMOUNT, context, _CLOSE_ON_EXEC, 0)
    finally:
        os.close(context)


def _call(kind: str, *arguments: int | bytes | None) -> int:
    if (result := ctypes.CDLL(None, use_errno=True).syscall(*arguments)) < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), f"mount {kind}")
    return int(result)
