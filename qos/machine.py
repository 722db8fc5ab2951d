"""How much of the machine this process may use, within its affinity and its cgroups."""

import os
from collections.abc import Iterator
from pathlib import Path

from dsec.qos.cgroups import own_cgroups
from dsec.units import KIB


def usable_cpu_millis() -> int:
    bounds = [1000 * len(os.sched_getaffinity(0))]
    for folder in _enclosing_cgroups("cpu"):
        words = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if words and words[0].isdecimal():
            bounds.append(1000 * int(words[0]) // int(words[1]))
    return min(bounds)


def usable_memory_bytes() -> int:
    bounds = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _enclosing_cgroups("memory"):
        words = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        bounds += [int(word) for word in words if word.isdecimal()]
    return min(bounds)


def available_memory_bytes() -> int:
    words = _words(Path("/proc/meminfo"))
    return int(words[words.index("MemAvailable:") + 1]) * KIB


def ready_threads() -> int:
    """On the whole host, those that run or wait for a CPU."""
    return int(_words(Path("/proc/loadavg"))[3].partition("/")[0])


def _enclosing_cgroups(controller: str) -> Iterator[Path]:
    own = own_cgroups()
    if folder := own.get(controller) or own.get(""):
        yield from (path for path in (folder, *folder.parents) if (path / "cgroup.procs").exists())


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
