"""Which nodes a cluster has and what each offers, remembered from one `dsec up` to the next."""

from collections.abc import Collection
from pathlib import Path

import msgspec
from msgspec import Struct

from dsec.cluster.editing import write_whole
from dsec.errors import InvalidRequest
from dsec.home import Home
from dsec.machine import offered_memory_bytes, usable_cpu_millis
from dsec.units import KIB, MIB, format_size

# Each node is a Python process; far fewer than this are of any use on one machine.
MAX_NODES = 64
MIN_CPUS = 0.01
MIN_MEMORY_BYTES = 4 * MIB


class Size(Struct, frozen=True, omit_defaults=True):
    """What a node offers. None stands for its share of the machine."""

    cpus: float | None = None
    memory_bytes: int | None = None

    def check(self) -> None:
        if self.cpus is not None and not MIN_CPUS <= self.cpus <= 1_000_000:
            raise InvalidRequest(f"a node offers {MIN_CPUS} to 1000000 CPUs, not {self.cpus:g}")
        if self.memory_bytes is not None and self.memory_bytes < MIN_MEMORY_BYTES:
            raise InvalidRequest(
                f"a node offers at least {format_size(MIN_MEMORY_BYTES)} of memory, "
                f"not {format_size(self.memory_bytes)}"
            )

    def over(self, other: "Size") -> "Size":
        return Size(self.cpus or other.cpus, self.memory_bytes or other.memory_bytes)


Layout = dict[str, Size]


def _path(home: Home) -> Path:
    return home.path / "nodes.json"


def remembered(home: Home) -> Layout:
    try:
        return msgspec.json.decode(_path(home).read_bytes(), type=Layout)
    except FileNotFoundError:
        return {}
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"{_path(home)}: {error}; remove it to start afresh") from None


def wants_no_nodes(home: Home) -> bool:
    """As on a controller whose nodes are all on other hosts."""
    return _path(home).exists() and not remembered(home)


def remember(home: Home, layout: Layout) -> None:
    write_whole(_path(home), f"{msgspec.json.encode(layout).decode()}\n")


def node_names(count: int) -> list[str]:
    if not 0 <= count <= MAX_NODES:
        raise InvalidRequest(f"one machine runs 0 to {MAX_NODES} nodes, not {count}")
    return [f"node{number}" for number in range(1, count + 1)]


def plan(
    before: Layout, count: int | None, asked: Size, running: Collection[str], busy: Collection[str]
) -> Layout:
    """What is not asked for stays as it was, and a new node is like the first.

    A node that runs keeps its size, and one that runs or is `busy` with sandboxes its place.
    """
    first = next(iter(before.values()), Size())
    names = node_names(count) if count is not None else list(before) or node_names(1)
    names += [name for name in before if name not in names and (name in running or name in busy)]
    return {
        name: before.get(name, Size()) if name in running else asked.over(before.get(name, first))
        for name in names
    }


def daemon_flags(size: Size, node_count: int) -> list[str]:
    """A node that is alone and is given no size measures the machine itself."""
    if node_count > 1:
        size = size.over(_share_of_machine(node_count))
    flags = ["--cpus", f"{size.cpus:.3f}"] if size.cpus else []
    return flags + (["--mem", f"{size.memory_bytes // KIB}K"] if size.memory_bytes else [])


def _share_of_machine(node_count: int) -> Size:
    return Size(
        # With less than one CPU, a node could run no task of the default size.
        cpus=max(1, usable_cpu_millis() // 1000 // node_count),
        memory_bytes=offered_memory_bytes(node_count),
    )
