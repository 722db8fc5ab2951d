"""How an attempt ended, and whose doing that was. A reward of zero must mean the code failed."""

import errno
import os
import signal
from typing import NamedTuple

from dsec.backends.agent.channel import GuestDied
from dsec.backends.agent.messages import Cause, Exit
from dsec.errors import DSecError, InvalidRequest, LimitExceeded, Unsupported
from dsec.qos.limits import Allowance, OomKills
from dsec.states import State
from dsec.units import format_duration, format_size

# The node ran short of something, so another attempt may do better.
_SHORTAGES = {errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE}
# In the answer to a file call, these are the platform's. Code in the sandbox can cause any other.
PLATFORM_ERRNOS = frozenset(
    {errno.EIO, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EPROTO, errno.ETIME, errno.ESTALE}
)


class Verdict(NamedTuple):
    state: State
    reason: str = ""


NODE_RAN_OUT = Verdict(State.PREEMPTED, "killed because the node ran out of memory")


def judge_exit(ended: Exit, cpu_seconds: float, kills: OomKills, allowance: Allowance) -> Verdict:
    if ended.setup_error:
        return judge_failure(ended.setup_error, started=False)
    if kills.node:
        return NODE_RAN_OUT
    if ended.cause is Cause.STOP:
        return Verdict(State.CANCELLED)
    if ended.sink_errno:
        return Verdict(State.NODE_FAIL, f"can't write the output: {os.strerror(ended.sink_errno)}")
    if kills.own:
        limit = format_size(allowance.memory_bytes)
        return Verdict(State.OUT_OF_MEMORY, f"passed its limit of {limit}")
    if ended.cause is Cause.TIMEOUT:
        if was_starved(ended, cpu_seconds, allowance.cpu_millis):
            return Verdict(State.PREEMPTED, "spent most of its time limit waiting for a busy CPU")
        return Verdict(State.TIMEOUT, f"stopped after {format_duration(ended.duration_s)}")
    if ended.signal:
        return Verdict(State.FAILED, f"killed by {_signal_name(ended.signal)}")
    return Verdict(State.FAILED, "NonZeroExitCode") if ended.code else Verdict(State.COMPLETED)


def was_starved(ended: Exit, cpu_seconds: float, cpu_millis: int) -> bool:
    """It wanted a CPU and got none for over half its time.

    What it used is taken off at the rate of its quota, so waiting on that never counts.
    """
    served_s = cpu_seconds / min(cpu_millis / 1000, 1)
    return ended.ready_share * ended.duration_s - served_s > ended.duration_s / 2


def judge_failure(error: OSError | DSecError, started: bool) -> Verdict:
    """BOOT_FAIL is for what would fail again, and so is not retried."""
    if isinstance(error, GuestDied):
        return Verdict(State.FAILED, str(error))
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
    purpose = str(error.filename or "make the sandbox").encode(errors="replace").decode()
    reason = f"can't {'use ' if purpose.startswith('/') else ''}{purpose}: {cause}"
    return Verdict(
        State.NODE_FAIL if started or error.errno in _SHORTAGES else State.BOOT_FAIL, reason
    )


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
