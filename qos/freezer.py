"""Freezes a sandbox's commands by a cgroup: for a pause, or for as long as one plan runs."""

import errno
import os
from contextlib import suppress
from pathlib import Path

from dsec.errors import Conflict
from dsec.machine import own_cgroups
from dsec.plan import ABSENT, SLOT_COUNT, Plan
from dsec.qos import cgroups
from dsec.qos.limits import Limits

_FREEZER_SLOT = SLOT_COUNT - 2
_PATIENCE_MS = 10_000
_MAX_GATHERING_ROUNDS = 1000
# By version: the file, and what freezes and thaws.
_SWITCHES = {1: ("freezer.state", "FROZEN", "THAWED"), 2: ("cgroup.freeze", "1", "0")}


class Freezer:
    """On v1 the freezer is a hierarchy of its own, which a sandbox joins only when it must."""

    def __init__(self, name: str, ledger: Path) -> None:
        own = own_cgroups().get("freezer")
        self._top = own / name if own and os.access(own, os.W_OK) else None
        self._ledger = ledger
        self._used_tops = [top for top in cgroups.noted_tops(ledger) if _is_v1_freezer(top)]

    def can_freeze(self, limits: Limits) -> bool:
        return limits.version == 2 or bool(limits.cgroups and self._top)

    def prepare(self, name: str, limits: Limits) -> Path:
        """The cgroup to freeze. On v1 `freeze` or `gather` must make and fill it."""
        if limits.version == 2:
            return Path(next(iter(limits.cgroups.values())))
        assert self._top
        if self._top not in self._used_tops:
            cgroups.note_tops(self._ledger, [self._top])
            self._used_tops.append(self._top)
        return self._top / "sandboxes" / name

    def v1_cgroups(self, name: str) -> list[str]:
        """Wherever the sandbox may have been gathered."""
        return [f"{top}/sandboxes/{name}" for top in self._used_tops]

    def thaw(self, name: str, limits: Limits) -> None:
        """It may block."""
        if self.can_freeze(limits):
            file, _, thawed = _SWITCHES[limits.version]
            is_v2 = limits.version == 2
            for folder in set(limits.cgroups.values()) if is_v2 else self.v1_cgroups(name):
                with suppress(FileNotFoundError):
                    Path(folder, file).write_text(thawed)


def freeze(limits: Limits, freezer: Path) -> None:
    """It blocks, but not until each process has stopped: none runs its own code from here on."""
    file, frozen, _ = _SWITCHES[limits.version]
    freezer.mkdir(parents=True, exist_ok=True)
    (freezer / file).write_text(frozen)
    if limits.version == 1:
        gather(limits, freezer)


def gather(limits: Limits, freezer: Path) -> None:
    """Move every process of the sandbox into its v1 freezer. It blocks."""
    freezer.mkdir(parents=True, exist_ok=True)
    source, target = Path(next(iter(limits.cgroups.values()))), freezer / "cgroup.procs"
    for _ in range(_MAX_GATHERING_ROUNDS):
        # Before and after, since a member may be born or end between two reads.
        members = set(target.read_text().split())
        outside = set((source / "cgroup.procs").read_text().split()) - members
        if not (outside := outside - set(target.read_text().split())):
            return
        for pid in outside:
            with suppress(ProcessLookupError):
                target.write_text(pid)
    raise Conflict("the sandbox starts processes too fast to be frozen")


def freeze_for_the_rest(plan: Plan, freezer: Path, version: int) -> None:
    """The plan itself thaws the cgroup, so that happens even if the daemon dies meanwhile."""
    last, (file, _, thawed) = Plan(), _SWITCHES[version]
    # By a descriptor, since the plan may have entered other mounts by then.
    plan.open(_FREEZER_SLOT, str(freezer), os.O_PATH)
    last.write(file, thawed, _FREEZER_SLOT, harmless=(*ABSENT, errno.ENODEV))
    plan.finally_run(last)
    freeze_in(plan, freezer, version)


def thaw_in(plan: Plan, freezer: str, version: int) -> None:
    file, _, thawed = _SWITCHES[version]
    plan.write(f"{freezer}/{file}", thawed, harmless=(*ABSENT, errno.ENODEV))


def freeze_in(plan: Plan, freezer: Path, version: int) -> None:
    """The plan goes on once every process has stopped."""
    file, frozen, _ = _SWITCHES[version]
    plan.write(f"{freezer}/{file}", frozen)
    report, done = ("cgroup.events", "frozen 1") if version == 2 else (file, frozen)
    plan.await_text(f"{freezer}/{report}", done, _PATIENCE_MS)


def _is_v1_freezer(top: Path) -> bool:
    return (top / "freezer.state").exists()
