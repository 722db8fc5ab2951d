"""What microVMs cost the host."""

import ctypes
import os
import re
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.usage import with_descendants
from dsec.backends.vm.cell import LIVE_MEMORY
from dsec.backends.vm.state import Notes
from dsec.units import KIB

_CACHESTAT = 451
_libc = ctypes.CDLL(None, use_errno=True)
# A mapping's device and inode, and its share of the pages that it has.
_MAPPING = re.compile(r"^\S+-\S+ \S+ \S+ (\w+):(\w+) (\d+).*\n(?:.*\n)+?Pss: +(\d+)", re.M)


class Memory(NamedTuple):
    """In bytes."""

    guests: int
    # Their own, which under emulation is mostly translated code.
    monitors: int
    # Of layers and disks, each page once, whether or not it is mapped.
    page_cache: int


def memory_of(cluster: Cluster) -> Memory:
    guests = monitors = 0
    # By device and inode.
    cached: dict[tuple[int, int], int] = {}
    for pid in _monitors(cluster):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if stat.S_ISREG((status := link.stat()).st_mode) and status.st_size:
                    size_bytes = cached[status.st_dev, status.st_ino] = _cached_bytes(link)
                    guests += size_bytes if os.readlink(link) == LIVE_MEMORY else 0
        smaps = Path(f"/proc/{pid}/smaps").read_text()
        for major, minor, inode, pss_kib in _MAPPING.findall(smaps):
            if (os.makedev(int(major, 16), int(minor, 16)), int(inode)) not in cached:
                monitors += int(pss_kib) * KIB
    return Memory(guests, monitors, sum(cached.values()) - guests)


def _monitors(cluster: Cluster) -> Iterator[int]:
    for folder in cluster.home.node("node1").sandboxes.iterdir():
        if notes := Notes.load(str(folder)):
            yield from with_descendants([notes.state.reader.agent_pid])[1:]


def _cached_bytes(path: Path) -> int:
    answer = ctypes.create_string_buffer(40)
    with path.open("rb") as file:
        if _libc.syscall(_CACHESTAT, file.fileno(), bytes(16), answer, 0):
            raise click.ClickException("counting cached pages takes cachestat, from Linux 6.5")
    return int(struct.unpack_from("Q", answer)[0] * os.sysconf("SC_PAGESIZE"))
