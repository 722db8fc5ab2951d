"""Removes what ended sandboxes leave, many to a plan."""

import asyncio

from dsec.plan import Plan, RunPlan
from dsec.qos.freezer import Freezer, thaw_in

# Sandboxes that end within this time of each other share one fork of the launcher. Removing many in
# a row also costs the kernel less than removing each among the starts of others.
_GATHER_S, _LONGEST_S, _LOOK_S = 0.06, 0.3, 0.01
# A cgroup is busy until its last process has finished dying.
_CGROUP_PATIENCE_MS = 10_000


class Remover:
    def __init__(
        self, run: RunPlan, cgroup_parents: list[str], freezer: Freezer, folder: str
    ) -> None:
        self._freezer = freezer
        self._run = run
        self._cgroup_parents = cgroup_parents
        self._folder = folder
        self._known: dict[str, list[str]] = {}
        self._gathering: tuple[list[str], asyncio.Future[bool]] | None = None

    def expect(self, name: str, cgroups: list[str]) -> None:
        """Spares a search for these in every place where an earlier daemon may have put one."""
        self._known[name] = cgroups

    async def remove(self, name: str) -> None:
        """The first caller runs the plan for all who come while it waits."""
        if self._gathering:
            names, removed = self._gathering
            names.append(name)
            if await asyncio.shield(removed):
                return
        elif await self._lead(name):
            return
        # Alone, so that one sandbox that can't be removed keeps no other, and its error is its own.
        await self._run(self._plan([name]))

    async def _lead(self, name: str) -> bool:
        names, removed = self._gathering = [name], asyncio.get_running_loop().create_future()
        succeeded = False
        try:
            try:
                await self._gather(names)
            finally:
                self._gathering = None
            await self._run(self._plan(names))
            succeeded = True
        except OSError:
            pass
        finally:
            removed.set_result(succeeded)
        return succeeded

    async def _gather(self, names: list[str]) -> None:
        """For as long as more keep coming, and until the last of several has."""
        count, quiet_s = 1, 0.0
        for _ in range(round(_LONGEST_S / _LOOK_S)):
            await asyncio.sleep(_LOOK_S)
            count, quiet_s = len(names), quiet_s + _LOOK_S if len(names) == count else 0
            if quiet_s >= _GATHER_S or count >= max(len(self._known), 2):
                return

    def _plan(self, names: list[str]) -> Plan:
        plan = Plan()
        for name in names:
            for freezer in self._freezer.v1_cgroups(name):
                # What is frozen there has outlived even its agent's death.
                thaw_in(plan, freezer, version=1)
                plan.remove_cgroup(freezer, _CGROUP_PATIENCE_MS)
            known = self._known.pop(name, None)
            for cgroup in known or (f"{parent}/{name}" for parent in self._cgroup_parents):
                plan.remove_cgroup(cgroup, _CGROUP_PATIENCE_MS)
            # Last, since the folder is what tells a later daemon that something is left.
            plan.remove_tree(f"{self._folder}/{name}")
        return plan
