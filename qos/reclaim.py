"""Takes memory back from a sandbox that is not using it, and never by killing.

Cached files are dropped, and the rest goes to swap where there is some.
"""

import errno
import os
from contextlib import suppress
from pathlib import Path

from dsec.plan import Plan
from dsec.qos.limits import Limits


def allow_swap(limits: Limits) -> None:
    """From now the kernel too can swap it out, should the node run short. On v1 it always can."""
    _set(limits, "memory.swap.max", str(limits.allowance.memory_bytes))


def keep_memory(limits: Limits) -> None:
    """Undoes the rest of this file. What is in swap comes back as it is used."""
    _set(limits, "memory.high", "max")
    _set(limits, "memory.swap.max", "0")


def reclaim_plan(limits: Limits, is_frozen: bool) -> Plan | None:
    """It takes as long as the swapping does, and may be killed at any point."""
    if not (folder := limits.cgroups.get("memory")):
        return None
    plan = Plan()
    if limits.version == 1:
        plan.write(f"{folder}/memory.force_empty", "1")
    elif os.path.exists(f"{folder}/memory.reclaim"):
        # The kernel says EAGAIN once there is no more to take.
        everything = str(limits.allowance.memory_bytes)
        plan.write(f"{folder}/memory.reclaim", everything, harmless=(errno.EAGAIN,))
    elif is_frozen:
        # Before Linux 5.19. It would stall a process that ran.
        plan.write(f"{folder}/memory.high", "0")
    return plan


def _set(limits: Limits, file: str, text: str) -> None:
    if limits.version == 2 and (folder := limits.cgroups.get("memory")):
        with suppress(FileNotFoundError, PermissionError):  # The host does not count swap.
            Path(folder, file).write_text(text)
