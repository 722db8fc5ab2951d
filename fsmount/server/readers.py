"""What /proc says about the thread that waits for a read."""

import signal
from functools import cache
from pathlib import Path

# Generations of processes, with the climbs that begin again because an ancestor has exited.
_MAX_STEPS = 16384


def agent_of(thread: int) -> int | None:
    """The pid of its sandbox's agent. None if it is in no sandbox, or has gone."""
    pid = str(thread)
    for _ in range(_MAX_STEPS):
        if not (status := _status(pid)):
            if pid == str(thread):
                break
            pid = str(thread)
            continue
        (parent,), own_pids = status["PPid"], status["NStgid"]
        if len(own_pids) <= _own_depth():
            break
        if own_pids[_own_depth() :] == ["1"]:
            return int(own_pids[0])
        pid = parent
    return None


def has_left(thread: int) -> bool:
    """It has exited, is exiting or is being killed. Its read would still keep its pages locked."""
    status = _status(str(thread))
    masks = [*status.get("SigPnd", ()), *status.get("ShdPnd", ())]
    return "VmSize" not in status or any(int(m, 16) >> signal.SIGKILL - 1 & 1 for m in masks)


@cache
def _own_depth() -> int:
    return len(_status("self")["NStgid"])


def _status(pid: str) -> dict[str, list[str]]:
    try:
        # A process chooses its name, in which the kernel escapes only newlines.
        lines = Path("/proc", pid, "status").read_bytes().decode("latin-1").split("\n")[1:]
    except OSError:
        return {}
    return {key: value.split() for key, _, value in (line.partition(":") for line in lines)}
