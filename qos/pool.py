"""What all of a node's sandboxes use together, and the limit that keeps the host alive."""

import os
from contextlib import suppress
from pathlib import Path

from dsec.plan import Plan
from dsec.qos.cgroups import AGENTS, SHARED_GROUPS, CgroupTree, read_counters, read_number


class Pool:
    def __init__(self, tree: CgroupTree) -> None:
        self._is_v2 = tree.version == 2
        self._memory = tree.parents.get("memory")
        self._cpu = tree.parents.get("cpuacct")
        # What `shortages` last returned.
        self.last_shortages = 0
        self._alarm: int | None = None
        if self._memory and not self._is_v2:
            # v1 counts no such event. It signals a descriptor, for this cgroup or one above it.
            self._alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            with open(f"{self._memory}/memory.oom_control") as control:
                request = f"{self._alarm} {control.fileno()}"
                Path(self._memory, "cgroup.event_control").write_text(request)
        self.shortages()

    def close(self) -> None:
        if self._alarm is not None:
            os.close(self._alarm)

    def limit_memory(self, limit_bytes: int) -> None:
        """Blocks while the kernel reclaims. v1 keeps the old limit if it can't reach the new."""
        if self._memory:
            name = "memory.max" if self._is_v2 else "memory.limit_in_bytes"
            with suppress(OSError):
                Path(self._memory, name).write_text(str(limit_bytes))

    def shortages(self) -> int:
        """How often the sandboxes together have run out of memory."""
        if self._alarm is None:
            self.last_shortages = read_counters(self._memory, "memory.events.local").get("oom", 0)
        else:
            with suppress(BlockingIOError):
                self.last_shortages += os.eventfd_read(self._alarm)
        return self.last_shortages

    def enter_as_launcher(self, plan: Plan) -> None:
        """So that the output which agents keep counts against the node's limit too."""
        if folder := self._memory or (self._cpu if self._is_v2 else None):
            plan.write(f"{folder}/{AGENTS}/cgroup.procs", "0")

    def shared_memory_bytes(self) -> int:
        """What can't be taken back from the sandboxes that reserve none, and from agents."""
        groups = (*SHARED_GROUPS, AGENTS) if self._memory else ()
        return sum(self._held_bytes(f"{self._memory}/{group}") for group in groups)

    def held_memory_bytes(self) -> int:
        """The same for all sandboxes."""
        return self._held_bytes(self._memory) if self._memory else 0

    def _held_bytes(self, folder: str) -> int:
        """By subtraction, since the total is exact and memory.stat may be seconds behind."""
        stat = read_counters(folder, "memory.stat")
        if self._is_v2:
            total = read_number(folder, "memory.current") or 0
            spare = sum(stat.get(name, 0) for name in ("inactive_file", "active_file", "slab"))
        else:
            total = read_number(folder, "memory.usage_in_bytes") or 0
            spare = stat.get("total_inactive_file", 0) + stat.get("total_active_file", 0)
            spare += read_number(folder, "memory.kmem.usage_in_bytes") or 0
        return max(total - spare, 0)

    def cpu_seconds(self) -> float:
        if self._is_v2:
            return read_counters(self._cpu, "cpu.stat").get("usage_usec", 0) / 1e6
        return (read_number(self._cpu, "cpuacct.usage") or 0) / 1e9
