"""How much of the machine this process may use, within its affinity and its cgroups."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from dsec.units import KIB, MIB

# Of the memory, what nodes offer by default. The rest is the host's and the daemons'.
_OFFERED_SHARE = 0.9


def find_program(name: str) -> str | None:
    """Also where only root's PATH would look."""
    return shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")


def own_cgroups() -> dict[str, Path]:
    """This process's cgroup in each mounted hierarchy, by controller. The key of v2 is ""."""
    paths: dict[str, Path] = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), Path(path))
    found: dict[str, Path] = {}
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        fields = line.split(" ")
        root, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        for name in {"cgroup2": [""], "cgroup": options.split(",")}.get(kind, []):
            if name in paths and paths[name].is_relative_to(root):
                found.setdefault(name, mount_point / paths[name].relative_to(root))
    return found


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


def offered_memory_bytes(node_count: int = 1) -> int:
    return int(usable_memory_bytes() * _OFFERED_SHARE / node_count) // MIB * MIB


def available_memory_bytes() -> int:
    words = _words(Path("/proc/meminfo"))
    return int(words[words.index("MemAvailable:") + 1]) * KIB


def oom_kill_count() -> int:
    """On the whole host, for whatever limit."""
    words = _words(Path("/proc/vmstat"))
    return int(words[words.index("oom_kill") + 1])


def ready_threads() -> int:
    """On the whole host, those that run or wait for a CPU."""
    return int(_words(Path("/proc/loadavg"))[3].partition("/")[0])


def _enclosing_cgroups(controller: str) -> Iterator[Path]:
    own = own_cgroups()
    if folder := own.get(controller) or own.get(""):
        yield from (path for path in (folder, *folder.parents) if (path / "cgroup.procs").exists())


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
