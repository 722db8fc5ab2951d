"""Holds a sandbox to its allowance: by cgroups, and by rlimits and affinity where one is missing.

Only commands join the cgroups. The agent stays outside, so that it answers whatever they do.
"""

import errno
import math
import os
import resource
from collections import Counter
from functools import cache

from msgspec import Struct

from dsec.plan import NO_SLOT, Plan
from dsec.qos.cgroups import CgroupTree

# The agent's descriptors for joining cgroups start at this slot.
FIRST_SLOT = 0
SLOTS_USED = 4
# The kernel's default period, which a quota is a share of.
_PERIOD_US = 100_000
_MAX_PIDS = 4_194_304


class Allowance(Struct, frozen=True, kw_only=True):
    cpu_millis: int
    memory_bytes: int
    processes: int


class Usage(Struct, frozen=True, kw_only=True):
    """None where no cgroup counts it."""

    cpu_seconds: float | None = None
    max_memory_bytes: int | None = None
    oom_kills: int = 0
    # Whether memory ran out at the sandbox's own limit, rather than on the node.
    reached_own_limit: bool = False


class Limits(Struct, frozen=True):
    """The limits of one sandbox. They are saved in its handle."""

    allowance: Allowance
    version: int
    cgroups: dict[str, str]
    # The CPUs that stand in for a quota.
    cpus: tuple[int, ...] = ()

    def create(self, plan: Plan) -> None:
        """Steps that make the cgroups, and leave the agent the means to put commands there."""
        for index, folder in enumerate(self._folders()):
            plan.make_folder(folder)
            if self.version == 2:
                plan.chmod(f"{folder}/cgroup.procs", 0o666)
                plan.open(FIRST_SLOT + 1, folder, os.O_RDONLY | os.O_DIRECTORY)
            # On v1 a thread that moves itself through `tasks` takes no global lock.
            members = "cgroup.procs" if self.version == 2 else "tasks"
            plan.open(FIRST_SLOT + index, f"{folder}/{members}", os.O_WRONLY)
        for controller, file, value, harmless in self._settings():
            if controller in self.cgroups:
                plan.write(f"{self.cgroups[controller]}/{file}", str(value), harmless=harmless)

    def _settings(self) -> list[tuple[str, str, int, tuple[int, ...]]]:
        millis, memory_bytes = self.allowance.cpu_millis, self.allowance.memory_bytes
        quota_us = millis * _PERIOD_US // 1000
        pids = ("pids", "pids.max", min(self.allowance.processes, _MAX_PIDS), ())
        # A host that does not count swap has no file for it.
        no_swap = (errno.ENOENT,)
        if self.version == 2:
            return [
                pids,
                ("memory", "memory.max", memory_bytes, ()),
                ("memory", "memory.swap.max", 0, no_swap),
                ("cpu", "cpu.max", quota_us, ()),
                ("cpu", "cpu.weight", min(max(millis // 10, 1), 10_000), ()),
            ]
        return [
            pids,
            ("memory", "memory.limit_in_bytes", memory_bytes, ()),
            ("memory", "memory.memsw.limit_in_bytes", memory_bytes, no_swap),
            # v1 refuses a quota above that of an enclosing cgroup, which then binds instead.
            ("cpu", "cpu.cfs_quota_us", quota_us, (errno.EINVAL,)),
            ("cpu", "cpu.shares", millis * 1024 // 1000, ()),
        ]

    def _folders(self) -> list[str]:
        return list(dict.fromkeys(self.cgroups.values()))

    @property
    def birth_slot(self) -> int:
        """The cgroup that a command can be born in, where the kernel has that."""
        return FIRST_SLOT + 1 if self.version == 2 else NO_SLOT

    @property
    def join_steps(self) -> bytes:
        """A command's steps into the cgroups that `create` opened."""
        return _join_steps(len(self._folders()))

    def restrict(self, plan: Plan) -> None:
        """A command's steps for the limits that no cgroup holds."""
        if "memory" not in self.cgroups:
            plan.lower_rlimit(resource.RLIMIT_DATA, self.allowance.memory_bytes)
        if "pids" not in self.cgroups:
            plan.lower_rlimit(resource.RLIMIT_NPROC, self.allowance.processes)
        if self.cpus:
            plan.affinity(self.cpus)

    def usage(self) -> Usage:
        cpu, memory = self.cgroups.get("cpuacct"), self.cgroups.get("memory")
        if self.version == 2:
            events = _counters(memory, "memory.events")
            cpu_us = _counters(cpu, "cpu.stat").get("usage_usec")
            return Usage(
                cpu_seconds=None if cpu_us is None else cpu_us / 1e6,
                max_memory_bytes=_number(memory, "memory.peak"),
                oom_kills=events.get("oom_kill", 0),
                reached_own_limit=events.get("oom", 0) > 0,
            )
        cpu_ns = _number(cpu, "cpuacct.usage")
        oom_kills = _counters(memory, "memory.oom_control").get("oom_kill", 0)
        failures = ("memory.failcnt", "memory.memsw.failcnt")
        return Usage(
            cpu_seconds=None if cpu_ns is None else cpu_ns / 1e9,
            max_memory_bytes=_number(memory, "memory.max_usage_in_bytes"),
            oom_kills=oom_kills,
            reached_own_limit=oom_kills > 0 and any(_number(memory, file) for file in failures),
        )


@cache
def _join_steps(count: int) -> bytes:
    plan = Plan()
    for index in range(count):
        plan.write("", "0", slot=FIRST_SLOT + index)
    return bytes(plan)


class Limiter:
    """Hands out limits from what this node has."""

    def __init__(self, tree: CgroupTree) -> None:
        self._tree = tree
        self._cpus = sorted(os.sched_getaffinity(0))
        self._pinned: Counter[int] = Counter()

    @property
    def features(self) -> list[str]:
        return [f"cgroup-v{self._tree.version}"] if self._tree.version else []

    @property
    def lacks(self) -> list[str]:
        sentences = {
            "memory": "No memory cgroup: the limit is an rlimit on each process, not on a task's "
            "total. A task past it sees allocations fail, and is never OUT_OF_MEMORY.",
            "cpu": "No CPU cgroup: a task is pinned to whole CPUs, and can undo that.",
            "pids": "No pids cgroup: the limit on processes is an rlimit on each user in a task.",
        }
        return [text for name, text in sentences.items() if name not in self._tree.parents]

    def grant(self, name: str, allowance: Allowance) -> Limits:
        cgroups = {key: f"{parent}/{name}" for key, parent in self._tree.parents.items()}
        cpus: tuple[int, ...] = ()
        if "cpu" not in cgroups:
            least_used = sorted(self._cpus, key=self._pinned.__getitem__)
            cpus = tuple(least_used[: math.ceil(allowance.cpu_millis / 1000)])
        limits = Limits(allowance, self._tree.version, cgroups, cpus)
        self.adopt(limits)
        return limits

    def adopt(self, limits: Limits) -> None:
        if limits.cpus:
            self._pinned.update(limits.cpus)

    def release(self, limits: Limits) -> None:
        if limits.cpus:
            self._pinned.subtract(limits.cpus)


def _read(folder: str | None, file: str) -> list[bytes]:
    """Empty where there is no such cgroup, or the kernel is too old for the file."""
    if folder is None:
        return []
    try:
        descriptor = os.open(f"{folder}/{file}", os.O_RDONLY)
    except FileNotFoundError:
        return []
    try:
        return os.read(descriptor, 4096).split()
    finally:
        os.close(descriptor)


def _number(folder: str | None, file: str) -> int | None:
    words = _read(folder, file)
    return int(words[0]) if words else None


def _counters(folder: str | None, file: str) -> dict[str, int]:
    words = _read(folder, file)
    return {key.decode(): int(value) for key, value in zip(words[::2], words[1::2], strict=True)}
