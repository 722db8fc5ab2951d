"""What the whole host uses, by the kernel's count."""

import os
import re
from pathlib import Path

from dsec.units import KIB

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def meminfo() -> dict[str, int]:
    """/proc/meminfo, in bytes."""
    sizes = re.findall(r"^(\S+):\s+(\d+) kB$", Path("/proc/meminfo").read_text(), re.MULTILINE)
    return {name: int(size) * KIB for name, size in sizes}


def memory_in_use() -> dict[str, int]:
    """Every byte that is not free, by what holds it.

    MemFree leaves out the free pages that each CPU keeps at hand. They swing by hundreds of
    megabytes, so they are taken from /proc/zoneinfo and counted as free.
    """
    sizes = meminfo()
    counts = re.findall(r"^\s+count:\s+(\d+)$", Path("/proc/zoneinfo").read_text(), re.MULTILINE)
    used_bytes = sizes["MemTotal"] - sizes["MemFree"] - PAGE_BYTES * sum(map(int, counts))
    parts = {
        "processes": sizes["AnonPages"],
        "tmpfs": sizes["Shmem"],
        "page cache": sizes["Buffers"] + sizes["Cached"] - sizes["Shmem"],
        "kernel objects, reclaimable": sizes["SReclaimable"],
        "kernel objects, others": sizes["SUnreclaim"],
        "kernel stacks and page tables": sizes["KernelStack"] + sizes["PageTables"],
        "per-CPU data": sizes["Percpu"],
    }
    return parts | {"other kernel pages": used_bytes - sum(parts.values())}


def memory_stall_percent() -> float:
    """The share of the last ten seconds in which some task waited for memory. 0 without PSI."""
    try:
        return float(Path("/proc/pressure/memory").read_text().split()[1].removeprefix("avg10="))
    except OSError:
        return 0


def written_bytes() -> int:
    """To any disk, since the host started."""
    return int(Path("/proc/vmstat").read_text().partition("pgpgout ")[2].split()[0]) * KIB


def free_pids() -> int:
    threads = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    return int(Path("/proc/sys/kernel/pid_max").read_text()) - threads
