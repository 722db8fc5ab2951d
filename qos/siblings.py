"""Threads of one core slow each other down, and no priority reaches from one to the other.

Core scheduling mends that. Without it, cpusets keep best-effort sandboxes off those threads.
"""

import asyncio
import ctypes
import math
import os
from pathlib import Path

from dsec.qos.cgroups import BEST_EFFORT, SENSITIVE

# The CPUs of each core.
Cores = list[tuple[int, ...]]

PR_SCHED_CORE = 62


def own_cores() -> Cores:
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    return [tuple(cpus) for cpus in cores.values()]


def has_core_scheduling() -> bool:
    """A kernel that is built with it still refuses where cores have one thread."""
    zero, cookie = ctypes.c_ulong(0), ctypes.c_uint64()
    return not ctypes.CDLL(None).prctl(PR_SCHED_CORE, zero, zero, zero, ctypes.byref(cookie))


def divide(cores: Cores, sensitive_millis: int) -> tuple[set[int], set[int]]:
    """The CPUs of `ls` and of `be`, which may have those of `ls` but not their siblings.

    `ls` takes a thread of each core before a second one of any, and the host's favourite, the
    first core, last. Neither set is empty, since the kernel allows none to be.
    """
    ranked = sorted((rank, -core[0], cpu) for core in cores for rank, cpu in enumerate(core))
    order = [cpu for _, _, cpu in ranked]
    if not sensitive_millis:
        return set(order), set(order)
    taken = set(order[: math.ceil(sensitive_millis / 1000)])
    harmless = {cpu for core in cores for cpu in core if not taken.intersection(core) - {cpu}}
    return taken, harmless or {order[-1]}


class Cpusets:
    """Follows how many CPUs the latency-sensitive sandboxes that are awake have reserved."""

    def __init__(self, folder: str, cores: Cores) -> None:
        self._files = [Path(folder, group, "cpuset.cpus") for group in (SENSITIVE, BEST_EFFORT)]
        self._cores = cores
        self._millis: dict[str, int] = {}
        self._written: tuple[set[int], set[int]] | None = None
        self._writing = asyncio.Lock()

    async def hold(self, name: str, cpu_millis: int) -> None:
        self._millis[name] = cpu_millis
        await self._apply()

    async def release(self, name: str) -> None:
        # The first time, an earlier daemon's division may still be in place.
        if self._millis.pop(name, None) or self._written is None:
            await self._apply()

    async def _apply(self) -> None:
        async with self._writing:
            wanted = divide(self._cores, sum(self._millis.values()))
            if wanted != self._written:
                self._written = None
                for file, cpus in zip(self._files, wanted, strict=True):
                    await asyncio.to_thread(file.write_text, ",".join(map(str, cpus)))
                self._written = wanted
