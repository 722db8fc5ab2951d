"""The node's own part of the cgroup tree, on v2 or v1. It makes cgroups only below its own.

sandboxes/              the node's limit on memory; against the host it has an ordinary weight
    agents/             outside each sandbox's limits
    commands/           so that agents are weighed against all commands, not against `be`
        be/, ls/        the classes: a cgroup for each sandbox, and
            shared/     the parent of those that reserve no memory
        ending/         best-effort processes that are being killed
"""

import errno
import logging
import os
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from dsec.files import read_start
from dsec.machine import own_cgroups
from dsec.plan import NO_READINGS, Readings

V2_CONTROLLERS = ("cpu", "memory", "pids")
V1_CONTROLLERS = ("cpu", "cpuacct", "memory", "pids")
AGENTS = "agents"
COMMANDS = "commands"
BEST_EFFORT, SENSITIVE, ENDING = (f"{COMMANDS}/{name}" for name in ("be", "ls", "ending"))
SHARED = "shared"
SHARED_GROUPS = (f"{BEST_EFFORT}/{SHARED}", f"{SENSITIVE}/{SHARED}")
# Every parent of sandboxes' own cgroups, each after its own parent.
GROUPS = (BEST_EFFORT, SENSITIVE, *SHARED_GROUPS)
_DYING_S = 5

log = logging.getLogger(__name__)


class CgroupTree(Struct, frozen=True):
    # 0 where no cgroup can be used.
    version: int = 0
    # For each controller in use, the folder `sandboxes`.
    parents: dict[str, str] = {}
    # The same for cpusets, if the node has them. Only the classes have one, not each sandbox.
    cpusets: str = ""


def claim_tree(name: str, ledger: Path, with_cpusets: bool) -> CgroupTree:
    """Make the node's cgroups, each noted in `ledger` first so that a crash leaves none unknown."""
    own = own_cgroups()
    wanted = (*V2_CONTROLLERS, "cpuset") if with_cpusets else V2_CONTROLLERS
    if "" in own and (controllers := _usable_v2_controllers(own[""], wanted)):
        for top in _scopes_to_rejoin(own[""], ledger):
            with suppress(OSError):
                return _claim_v2(top, controllers)
        note_tops(ledger, [own[""] / name])
        try:
            return _claim_v2(own[""] / name, controllers)
        except OSError as error:
            log.warning("can't use the cgroup %s: %s", own[""], error)
    tops = {c: own[c] / name for c in V1_CONTROLLERS if c in own and os.access(own[c], os.W_OK)}
    note_tops(ledger, list(tops.values()))
    for top in tops.values():
        for group in (*GROUPS, ENDING):
            (top / "sandboxes" / group).mkdir(parents=True, exist_ok=True)
    if "memory" in tops:
        (tops["memory"] / "sandboxes" / AGENTS).mkdir(exist_ok=True)
    if "cpu" in tops and not (tops["cpu"] / "cpu.cfs_quota_us").exists():
        del tops["cpu"]
    if "cpu" in tops:
        _keep_quotas_on(tops["cpu"], "cpu.cfs_quota_us")
    cpusets = ""
    if with_cpusets and "cpu" in tops and "cpuset" in own and os.access(own["cpuset"], os.W_OK):
        note_tops(ledger, [own["cpuset"] / name])
        cpusets = _claim_v1_cpusets(own["cpuset"] / name)
    parents = {controller: str(top / "sandboxes") for controller, top in tops.items()}
    return CgroupTree(1 if tops else 0, parents, cpusets)


def _claim_v1_cpusets(top: Path) -> str:
    """A new one has no CPUs and no memory, and takes no process until it has both."""
    sandboxes = top / "sandboxes"
    for folder in (top, sandboxes, *(sandboxes / g for g in (COMMANDS, BEST_EFFORT, SENSITIVE))):
        folder.mkdir(exist_ok=True)
        for file in ("cpuset.cpus", "cpuset.mems"):
            if not (folder / file).read_text().strip():
                (folder / file).write_text((folder.parent / file).read_text())
    return str(sandboxes)


def _scopes_to_rejoin(own: Path, ledger: Path) -> list[Path]:
    """systemd gives each daemon a new scope. Classes and limits hold only within one tree."""
    return [
        top
        for top in noted_tops(ledger)
        if own.suffix == top.parent.suffix == ".scope" and top.parent.parent == own.parent
    ]


def _usable_v2_controllers(own: Path, wanted: tuple[str, ...]) -> list[str]:
    """A cgroup other than the root can hand controllers down only while it holds no process."""
    if not os.access(own / "cgroup.subtree_control", os.W_OK):
        return []
    is_root = not (own / "cgroup.type").exists()
    if not is_root and (own / "cgroup.procs").read_text().split() != [str(os.getpid())]:
        return []
    return [c for c in (own / "cgroup.controllers").read_text().split() if c in wanted]


def _claim_v2(top: Path, controllers: list[str]) -> CgroupTree:
    top.mkdir(mode=0o700, exist_ok=True)
    sandboxes = top / "sandboxes"
    for folder in (top / "daemon", *(sandboxes / group for group in (AGENTS, ENDING, *GROUPS))):
        folder.mkdir(parents=True, exist_ok=True)
    (top / "daemon" / "cgroup.procs").write_text("0")
    own = [controller for controller in controllers if controller != "cpuset"]
    for folder in _handing_down(top):
        given = own if folder.parent.is_relative_to(sandboxes / COMMANDS) else controllers
        (folder / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in given))
    # An agent needs this to start commands in their cgroup. The mode of `top` keeps others out.
    (sandboxes / "cgroup.procs").chmod(0o666)
    if "cpu" in own and not (top / "cpu.max").exists():
        own.remove("cpu")
    if "cpu" in own:
        _keep_quotas_on(top, "cpu.max")
        # They hold time limits, so no crowd of sandboxes may keep them waiting.
        (sandboxes / AGENTS / "cpu.weight").write_text("10000")
    cpusets = str(sandboxes) if "cpuset" in controllers else ""
    return CgroupTree(2, dict.fromkeys([*own, "cpuacct"], str(sandboxes)), cpusets)


def _handing_down(top: Path) -> list[Path]:
    return [top.parent, top, *(top / "sandboxes" / group for group in ("", COMMANDS, *GROUPS))]


def _keep_quotas_on(top: Path, quota_file: str) -> None:
    """The kernel patches its own code when the first CPU quota appears and when the last goes.

    An empty cgroup with a quota spares each short task that cost.
    """
    (top / "anchor").mkdir(exist_ok=True)
    (top / "anchor" / quota_file).write_text("1000")


def note_tops(ledger: Path, tops: list[Path]) -> None:
    if new := [top for top in tops if top not in noted_tops(ledger)]:
        with ledger.open("a") as file:
            file.writelines(f"{top}\n" for top in dict.fromkeys(new))


def noted_tops(ledger: Path) -> list[Path]:
    """The top cgroups of this daemon, and of earlier ones that ran in other cgroups."""
    return [Path(line) for line in ledger.read_text().splitlines()] if ledger.exists() else []


def parents_in_use(ledger: Path) -> list[str]:
    """Each folder in which a sandbox of this daemon, or of an earlier one, may have a cgroup."""
    folders = (f"{top}/sandboxes/{group}" for top in noted_tops(ledger) for group in GROUPS)
    return list(filter(os.path.exists, folders))


def release_trees(ledger: Path) -> None:
    """Remove the node's cgroups. Call it once no sandbox and no launcher is left."""
    deadline = time.monotonic() + _DYING_S
    for top in noted_tops(ledger):
        if own_cgroups().get("") == top / "daemon":
            _leave_v2(top)
        for folder, _, _ in os.walk(top, topdown=False):
            with suppress(OSError):  # The ledger stays, for next time.
                _remove(folder, deadline if Path(folder).is_relative_to(top / "sandboxes") else 0)
    if not any(top.exists() for top in noted_tops(ledger)):
        ledger.unlink(missing_ok=True)


def _remove(folder: str, deadline: float) -> None:
    """An agent closes its socket before its mounts go, which takes a while on a busy disk."""
    while True:
        try:
            return os.rmdir(folder)
        except OSError as error:
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise
        time.sleep(0.01)


def _leave_v2(top: Path) -> None:
    is_below_root = not (top.parent / "cgroup.type").exists()
    with suppress(OSError):  # Then it goes with the systemd scope around it.
        for folder in () if is_below_root else reversed(_handing_down(top)):
            control = folder / "cgroup.subtree_control"
            control.write_text(" ".join(f"-{name}" for name in control.read_text().split()))
        (top.parent / "cgroup.procs").write_text("0")


def _read(folder: str | None, file: str, taken: Readings) -> list[bytes]:
    """Empty where there is no such cgroup, or the kernel is too old for the file."""
    if file in taken:
        return taken[file].split()
    if folder is None:
        return []
    try:
        return read_start(f"{folder}/{file}", 16384).split()
    except FileNotFoundError:
        return []


def read_number(folder: str | None, file: str, taken: Readings = NO_READINGS) -> int | None:
    words = _read(folder, file, taken)
    return int(words[0]) if words else None


def read_counters(folder: str | None, file: str, taken: Readings = NO_READINGS) -> dict[str, int]:
    words = _read(folder, file, taken)
    return {key.decode(): int(value) for key, value in zip(words[::2], words[1::2], strict=True)}
