"""The errors that only the client raises. `dsec.errors` has those that cross the wire."""

import os
from typing import Any

from dsec.api import SandboxInfo
from dsec.errors import DSecError, SandboxEnded


class StartTimeout(TimeoutError, DSecError):
    """A sandbox had not started when its `timeout` ran out. `reason` is the queue's."""

    code = "start_timeout"
    reason = ""


def start_timeout(info: SandboxInfo | None, count: int, timeout_s: float | None) -> StartTimeout:
    """`info` is one of the `count` that are late, if the controller has told of it."""
    subject = f"sandbox {info.id} has" if info else "the sandbox has"
    if count > 1:
        subject = f"{count:,} sandboxes have"
    reason = (info.reason or str(info.state)) if info else "the controller has not answered"
    error = StartTimeout(f"{subject} not started after {timeout_s:g} seconds: {reason}")
    error.reason = reason
    return error


class SandboxOSError(OSError, DSecError):
    """What a file call or a request met inside the sandbox, such as a missing file.

    It is also the builtin for its `errno`, such as `FileNotFoundError`.
    """

    code = "sandbox_os_error"

    def __reduce__(self) -> tuple[Any, ...]:
        return os_error, (self.errno, self.strerror)


_JOINED: dict[type[OSError], type[SandboxOSError]] = {OSError: SandboxOSError}


def os_error(number: int, message: str = "") -> SandboxOSError:
    builtin = type(OSError(number, ""))
    if builtin not in _JOINED:
        _JOINED[builtin] = type(f"Sandbox{builtin.__name__}", (builtin, SandboxOSError), {})
    return _JOINED[builtin](number, message or os.strerror(number))


def ended(info: SandboxInfo) -> SandboxEnded:
    what = "has ended" if info.started else "ended before it started"
    why = f"{info.state} ({info.reason})" if info.reason else info.state
    return SandboxEnded(f"sandbox {info.id} {what}: {why}", info.state, info.reason)
