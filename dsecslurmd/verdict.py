"""How an attempt ended, and whose doing that was. A reward of zero must mean the code failed."""

import errno
import os
import signal
from typing import NamedTuple

from dsec.backends.agent.protocol import Cause, Exit
from dsec.errors import DSecError, InvalidRequest, LimitExceeded, Unsupported
from dsec.qos.limits import Usage
from dsec.states import State
from dsec.units import format_duration, format_size

# The node ran short of something, so another attempt may do better.
_SHORTAGES = {errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE}


class Verdict(NamedTuple):
    state: State
    reason: str = ""


def judge_exit(ended: Exit, usage: Usage, cpu_millis: int, memory_bytes: int) -> Verdict:
    if ended.setup_error:
        return judge_failure(ended.setup_error, started=False)
    if ended.cause is Cause.STOP:
        return Verdict(State.CANCELLED)
    if usage.oom_kills and not usage.reached_own_limit:
        return Verdict(State.PREEMPTED, "killed because the node ran out of memory")
    if ended.sink_errno:
        return Verdict(State.NODE_FAIL, f"can't write the output: {os.strerror(ended.sink_errno)}")
    if usage.oom_kills:
        return Verdict(State.OUT_OF_MEMORY, f"passed its limit of {format_size(memory_bytes)}")
    if ended.cause is Cause.TIMEOUT:
        if _was_starved(ended, usage, cpu_millis):
            return Verdict(State.PREEMPTED, "spent most of its time limit waiting for a busy CPU")
        return Verdict(State.TIMEOUT, f"stopped after {format_duration(ended.duration_s)}")
    if ended.signal:
        return Verdict(State.FAILED, f"killed by {_signal_name(ended.signal)}")
    return Verdict(State.FAILED, "NonZeroExitCode") if ended.code else Verdict(State.COMPLETED)


def _was_starved(ended: Exit, usage: Usage, cpu_millis: int) -> bool:
    """It stood ready for over half its time, and got under half of what one thread was due.

    Waiting on its own quota or its own threads can't meet both, since that takes CPU time.
    """
    used_s = ended.cpu_seconds if usage.cpu_seconds is None else usage.cpu_seconds
    due_s = ended.duration_s * min(cpu_millis / 1000, 1)
    return ended.run_delay_s > ended.duration_s / 2 and used_s < due_s / 2


def judge_failure(error: OSError | DSecError, started: bool) -> Verdict:
    """The platform failed. BOOT_FAIL is for what would fail again, and so is not retried."""
    if isinstance(error, DSecError):
        is_lasting = isinstance(error, InvalidRequest | LimitExceeded | Unsupported)
        return Verdict(
            State.BOOT_FAIL if is_lasting and not started else State.NODE_FAIL, str(error)
        )
    if isinstance(error, TimeoutError):
        return Verdict(State.NODE_FAIL, "the sandbox stopped answering")
    cause = error.strerror
    if error.errno == errno.ELOOP:
        cause = "the path has a symlink that was not there at submission"
    elif error.errno == errno.ENXIO:
        cause = "it is not a regular file"
    purpose = str(error.filename or "make the sandbox")
    reason = f"can't {'use ' if purpose.startswith('/') else ''}{purpose}: {cause}"
    return Verdict(
        State.NODE_FAIL if started or error.errno in _SHORTAGES else State.BOOT_FAIL, reason
    )


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
