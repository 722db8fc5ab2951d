"""What a live process or a folder has used, by the kernel's count."""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from benchmarks.harness.timing import run
from dsec.units import KIB


def cpu_seconds(pid: int) -> float:
    """Of all its threads, and none of its children."""
    # The id that clock_getcpuclockid gives. /proc counts in ticks, which would hide an idle agent.
    return time.clock_gettime(~pid << 3 | 2)


def with_descendants(pids: Iterable[int]) -> list[int]:
    children = defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(FileNotFoundError, ProcessLookupError):
            parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
            children[parent].append(int(stat.parent.name))
    found = list(pids)
    for pid in found:
        found += children[pid]
    return found


def peak_memory_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * KIB


def tree_bytes(folder: Path) -> int:
    """Its room on the disk, without what is mounted below it."""
    # An ordinary user can't enter OverlayFS's own, empty folders.
    du = ["du", "--summarize", "--one-file-system", "--exclude=work", "-B1"]
    return int(run([*du, folder]).split()[0])
