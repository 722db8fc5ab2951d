"""What one cluster holds of its host, by the kernel's count, whatever else runs there."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from benchmarks.soak.restarts import NODE
from dsec import pidfile
from dsec.home import Home
from dsec.qos.cgroups import noted_tops, read_counters, read_number
from dsec.units import KIB
from tests.support.leftovers import processes

# Each is named "QUANTITY: OWNER".
Gauges = dict[str, float]
_MB = 1e6


def read_gauges(home: Home) -> Gauges:
    tops = noted_tops(home.node(NODE).cgroups)
    owners = _owners(home, tops)
    gauges: Counter[str] = Counter()
    namespaces = set()
    for pid, owner in owners.items():
        with suppress(OSError):  # It is exiting, or is a sandbox's and this is not root.
            gauges.update({f"{name}: {owner}": n for name, n in _process(pid).items()})
            if (namespace := os.readlink(f"/proc/{pid}/ns/mnt")) not in namespaces:
                namespaces.add(namespace)
                gauges.update(_mounts(home, pid, owner))
    return {**gauges, **_cgroups(tops), **_folders(home)}


def _process(pid: int) -> Gauges:
    status = _status(pid)
    # Without mapped files, whose pages the kernel takes and gives back as it likes.
    own_kib = sum(int(status.get(name, ["0"])[0]) for name in ("RssAnon", "RssShmem", "VmSwap"))
    return {
        "memory": own_kib * KIB / _MB,
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": int(status["Threads"][0]),
        "processes": 1,
    }


def _owners(home: Home, tops: list[Path]) -> dict[int, str]:
    """Every process of the cluster, orphans too, with the part that it counts for."""
    node = home.node(NODE)
    pid_files = {
        "dsecctld": home.pid_file,
        "dsecslurmd": node.pid_file,
        "layer server": node.layer_server_pid_file,
        "gateway": node.gateway_pid_file,
    }
    named = {pid: name for name, path in pid_files.items() if (pid := pidfile.holder(path))}
    owners = {os.getpid(): "client", **named}
    for pid in processes(home, tops).keys() - named.keys():
        with suppress(FileNotFoundError, ProcessLookupError):
            status = _status(pid)
            if len(status["NSpid"]) > len(_status(os.getpid())["NSpid"]):
                owners[pid] = "sandboxes"
            else:
                parent = named.get(int(status["PPid"][0]), "others")
                owners[pid] = "launcher" if parent == "dsecslurmd" else parent
    return owners


def _status(pid: int) -> dict[str, list[str]]:
    lines = Path(f"/proc/{pid}/status").read_text("latin-1").split("\n")
    return {name: text.split() for name, _, text in (line.partition(":") for line in lines)}


def _mounts(home: Home, pid: int, owner: str) -> Gauges:
    lines = Path(f"/proc/{pid}/mountinfo").read_text("latin-1").splitlines()
    if owner in ("client", "launcher"):  # These also have the host's own, which others change.
        lines = [line for line in lines if f"{home.path}/" in line]
    return {f"mounts: {'host' if owner == 'client' else owner}": len(lines)}


def _cgroups(tops: list[Path]) -> Gauges:
    gauges: Gauges = {"cgroups: live": sum(1 for top in tops for _ in os.walk(top))}
    for top in map(str, tops):
        if counters := read_counters(top, "cgroup.stat"):
            gauges["dying cgroups: node"] = counters["nr_dying_descendants"]
        # v1 counts no dying cgroup by its parent, but charges that for what one holds.
        if (kernel_bytes := read_number(top, "memory.kmem.usage_in_bytes")) is not None:
            gauges["kernel memory: sandboxes, live and ended"] = kernel_bytes / _MB
            gauges["anyone's dying cgroups: host"] = _dying_memory_cgroups(Path(top))
    return gauges


def _dying_memory_cgroups(member: Path) -> int:
    """Of v1's whole hierarchy: those that the kernel counts, less those that have a folder."""
    root = [folder for folder in member.parents if (folder / "cgroup.procs").exists()][-1]
    count = int(Path("/proc/cgroups").read_text().partition("\nmemory\t")[2].split()[1])
    return count - sum(1 for _ in os.walk(root))


def _folders(home: Home) -> Gauges:
    node = home.node(NODE)
    files = _files(node.path)
    caches = f"{node.layers}/", f"{node.layer_server}/chunks-"
    return {
        "files: node, without its cache": sum(not path.startswith(caches) for path in files),
        "disk: node": sum(files.values()) / _MB,
        "history: database": sum(_files(home.database.parent).values()) / _MB,
        "history: store": sum(_files(home.store).values()) / _MB,
    }


def _files(top: Path) -> dict[str, int]:
    """The bytes that each file and folder takes on the disk."""
    found = {}
    for folder, folders, files in os.walk(top):
        for name in folders + files:
            with suppress(FileNotFoundError):
                found[f"{folder}/{name}"] = 512 * os.lstat(f"{folder}/{name}").st_blocks
    return found
