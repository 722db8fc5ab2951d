"""Asks the kernel what of a cluster is still there: processes, mounts and cgroups."""

import os
import re
from contextlib import suppress
from pathlib import Path


def is_alive(pid):
    """A zombie is dead: it only waits for its parent."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def recorded_cgroups(home):
    """The cgroups that the nodes say they have made. Ask while they run."""
    found = set()
    for record in home.nodes.glob("*/cgroups"):
        with suppress(FileNotFoundError):
            found |= set(map(Path, re.findall(r'/sys/fs/cgroup/[^"\n]+', record.read_text())))
    return found


def processes(home, cgroups=()):
    """By pid, the command of each process that names `home`, has it open or mounted, or is in
    one of `cgroups`."""
    members = set()
    for cgroup in cgroups:
        for folder, _, _ in os.walk(cgroup):
            with suppress(OSError):
                members |= set(map(int, Path(folder, "cgroup.procs").read_text().split()))
    mention = re.compile(re.escape(os.fsencode(home.path)) + rb"(?![\w.-])")
    # A sealed sandbox shows no path of the host, but its agent listens on a socket in the home.
    sockets = [line.split() for line in Path("/proc/net/unix").read_bytes().splitlines()]
    own = {b"socket:[%s]" % fields[6] for fields in sockets if mention.search(fields[-1])}
    found = {}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
        belongs = pid in members or any(t in own or mention.search(t) for t in _traces(pid))
        if belongs and pid != os.getpid() and is_alive(pid):
            with suppress(OSError):
                found[pid] = Path(f"/proc/{pid}/cmdline").read_text("latin-1").replace("\0", " ")
    return found


def _traces(pid):
    with suppress(OSError):
        yield Path(f"/proc/{pid}/cmdline").read_bytes()
    with suppress(OSError):
        # Were the host's own mounts to count, one stray mount would accuse every process.
        if (table := Path(f"/proc/{pid}/mountinfo").read_bytes()) != _own_mounts():
            # Without Landlock, another cluster's host job covers this one's sockets.
            yield from (line for line in table.splitlines() if line.split()[3] != b"/dev/null")
    with suppress(OSError):
        for link in ("cwd", *(f"fd/{number}" for number in os.listdir(f"/proc/{pid}/fd"))):
            with suppress(OSError):
                yield os.fsencode(os.readlink(f"/proc/{pid}/{link}"))


def _own_mounts():
    return Path("/proc/self/mountinfo").read_bytes()


def leftovers(home, cgroups):
    """A line for each process, mount, cgroup and sandbox folder of the cluster in `home`."""
    mounts = [line for line in os.fsdecode(_own_mounts()).splitlines() if f"{home.path}/" in line]
    return [
        *(f"process {pid}: {command}" for pid, command in processes(home, cgroups).items()),
        *(f"mount {line}" for line in mounts),
        *(f"cgroup {folder}" for cgroup in sorted(cgroups) for folder, _, _ in os.walk(cgroup)),
        *(f"sandbox {path}" for path in home.nodes.glob("*/sandboxes/*")),
    ]
