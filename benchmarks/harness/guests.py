"""What microVMs cost the host."""

import ctypes
import os
import re
import stat
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.usage import with_descendants
from dsec.backends.vm.state import Notes
from dsec.units import KIB

_CACHESTAT = 451
_libc = ctypes.CDLL(None, use_errno=True)
# A mapping's inode, its size, and its share of the pages that it has.
_MAPPING = re.compile(r"^\S+-\S+ \S+ \S+ \S+ (\d+).*\nSize: +(\d+)(?:.*\n)+?Pss: +(\d+)", re.M)
# The guest's memory is one anonymous mapping, larger than any other.
_LEAST_GUEST_KIB = 256 * KIB


class Memory(NamedTuple):
    """In bytes."""

    guests: int
    # Their own, which under emulation is mostly translated code.
    monitors: int
    # Of layers and disks, each page once, whether or not it is mapped.
    page_cache: int


def memory_of(cluster: Cluster) -> Memory:
    guests = monitors = 0
    cached: dict[int, int] = {}
    for folder in cluster.home.node("node1").sandboxes.iterdir():
        if notes := Notes.load(str(folder)):
            for pid in with_descendants([notes.state.reader.agent_pid])[1:]:
                for link in Path(f"/proc/{pid}/fd").iterdir():
                    with suppress(FileNotFoundError):
                        if stat.S_ISREG((status := link.stat()).st_mode) and status.st_size:
                            cached[status.st_ino] = _cached_bytes(link)
                for found in _MAPPING.findall(Path(f"/proc/{pid}/smaps").read_text()):
                    inode, size_kib, pss_kib = map(int, found)
                    if not inode and size_kib >= _LEAST_GUEST_KIB:
                        guests += pss_kib * KIB
                    elif inode not in cached:
                        monitors += pss_kib * KIB
    return Memory(guests, monitors, sum(cached.values()))


def _cached_bytes(path: Path) -> int:
    answer = ctypes.create_string_buffer(40)
    with path.open("rb") as file:
        if _libc.syscall(_CACHESTAT, file.fileno(), bytes(16), answer, 0):
            raise click.ClickException("counting cached pages takes cachestat, from Linux 6.5")
    return int(struct.unpack_from("Q", answer)[0] * os.sysconf("SC_PAGESIZE"))
