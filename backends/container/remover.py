"""Removes what ended sandboxes leave, many to a plan."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from dsec.plan import Plan, RunPlan
from dsec.qos.freezer import Freezer, thaw_in

# Sandboxes that end within this time share one fork of the launcher. Removing many in a row also
# costs the kernel less than removing each among the starts of others.
_GATHER_S = 0.1
# A cgroup is busy until its last process has finished dying.
_CGROUP_PATIENCE_MS = 10_000


@dataclass
class _Batch:
    names: list[str] = field(default_factory=list)
    # The last of several has come. A lone one waits all the same, since another may soon start.
    is_whole: asyncio.Event = field(default_factory=asyncio.Event)
    was_tried: asyncio.Event = field(default_factory=asyncio.Event)
    is_removed: bool = False


class Remover:
    def __init__(
        self, run: RunPlan, cgroup_parents: list[str], freezer: Freezer, folder: str
    ) -> None:
        self._freezer = freezer
        self._run = run
        self._cgroup_parents = cgroup_parents
        self._folder = folder
        self._known: dict[str, list[str]] = {}
        self._gathering: _Batch | None = None

    def expect(self, name: str, cgroups: list[str]) -> None:
        """Spares a search for these in every place where an earlier daemon may have put one."""
        self._known[name] = cgroups

    async def remove(self, name: str) -> None:
        """The first caller runs the plan for all who come while it waits."""
        batch = self._gathering = self._gathering or _Batch()
        batch.names.append(name)
        if len(batch.names) == 1:
            await self._lead(batch)
        else:
            if len(batch.names) == len(self._known):
                batch.is_whole.set()
            await batch.was_tried.wait()
        if not batch.is_removed:
            # Alone, so that one that can't be removed keeps no other, and its error is its own.
            await self._run(self._plan([name]))

    async def _lead(self, batch: _Batch) -> None:
        try:
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_GATHER_S):
                        await batch.is_whole.wait()
            finally:
                self._gathering = None
            with suppress(OSError):
                await self._run(self._plan(batch.names))
                batch.is_removed = True
        finally:
            batch.was_tried.set()

    def _plan(self, names: list[str]) -> Plan:
        plan, by_parent = Plan(), defaultdict(list)
        for name in names:
            for freezer in self._freezer.v1_cgroups(name):
                # What is frozen there has outlived even its agent's death.
                thaw_in(plan, freezer, version=1)
                plan.remove_cgroup(freezer, _CGROUP_PATIENCE_MS)
            if known := self._known.pop(name, None):
                for cgroup in known:
                    by_parent[cgroup.removesuffix(name)].append(name)
            else:
                for parent in self._cgroup_parents:
                    plan.remove_cgroup(f"{parent}/{name}", _CGROUP_PATIENCE_MS)
        # The kernel is slow to follow a path among cgroups.
        for parent, children in by_parent.items():
            plan.chdir(parent)
            for name in children:
                plan.remove_cgroup(name, _CGROUP_PATIENCE_MS)
        # Last, since the folder is what tells a later daemon that something is left.
        for name in names:
            plan.remove_tree(f"{self._folder}/{name}")
        return plan
