"""Freezes a sandbox's commands by a cgroup, for as long as one plan runs."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dsec.errors import Conflict
from dsec.machine import own_cgroups
from dsec.plan import ABSENT, Plan
from dsec.qos import cgroups
from dsec.qos.limits import Limits

_PATIENCE_MS = 10_000
_MAX_GATHERING_ROUNDS = 1000


class Freezer:
    """On v1 the freezer is a hierarchy of its own, which a sandbox joins only when it must."""

    def __init__(self, name: str, ledger: Path, on_new_parent: Callable[[str], None]) -> None:
        own = own_cgroups().get("freezer")
        self._top = own / name if own and os.access(own, os.W_OK) else None
        self._ledger = ledger
        self._on_new_parent = on_new_parent
        self._earlier_tops = [top for top in cgroups.noted_tops(ledger) if _is_v1_freezer(top)]

    def can_freeze(self, limits: Limits) -> bool:
        return limits.version == 2 or bool(limits.cgroups and self._top)

    def prepare(self, name: str, limits: Limits) -> Path:
        """The cgroup to freeze. On v1 `gather` must fill it."""
        if limits.version == 2:
            return Path(next(iter(limits.cgroups.values())))
        assert self._top
        if self._top not in cgroups.noted_tops(self._ledger):
            cgroups.note_tops(self._ledger, [self._top])
            self._on_new_parent(f"{self._top}/sandboxes")
        (folder := self._top / "sandboxes" / name).mkdir(parents=True, exist_ok=True)
        return folder

    def thaw(self, name: str, limits: Limits) -> None:
        """A plan thaws by itself, so this is for one that was killed."""
        if limits.version == 2:
            files = {Path(folder, "cgroup.freeze"): "0" for folder in limits.cgroups.values()}
        else:
            tops = filter(None, (self._top, *self._earlier_tops))
            files = {top / "sandboxes" / name / "freezer.state": "THAWED" for top in tops}
        for file, text in files.items():
            with suppress(FileNotFoundError):
                file.write_text(text)


def gather(limits: Limits, freezer: Path) -> None:
    """Move every process of the sandbox into its v1 freezer. It blocks."""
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
    file, frozen, thawed = (
        ("cgroup.freeze", "1", "0") if version == 2 else ("freezer.state", "FROZEN", "THAWED")
    )
    thaw = Plan()
    thaw.write(f"{freezer}/{file}", thawed, harmless=(*ABSENT, errno.ENODEV))
    plan.finally_run(thaw)
    plan.write(f"{freezer}/{file}", frozen)
    report, done = ("cgroup.events", "frozen 1") if version == 2 else (file, frozen)
    plan.await_text(f"{freezer}/{report}", done, _PATIENCE_MS)


def _is_v1_freezer(top: Path) -> bool:
    return (top / "freezer.state").exists()
