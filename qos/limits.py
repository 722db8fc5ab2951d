"""Holds a sandbox to its allowance: by cgroups, and by rlimits and affinity where one is missing.

Only commands join the cgroups. The agent stays outside, so that it answers whatever they do.
"""

import errno
import math
import os
import resource
from collections import Counter
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from dsec.plan import ABSENT, NO_READINGS, NO_SLOT, Plan, Readings
from dsec.qos.cgroups import BEST_EFFORT, SENSITIVE, SHARED, CgroupTree, read_counters, read_number
from dsec.qos.pool import Pool
from dsec.spec import LatencyClass

# The agent's descriptors for joining cgroups start at this slot.
FIRST_SLOT = 0
SLOTS_USED = 4
# The kernel's default period, which a quota is a share of.
_PERIOD_US = 100_000
_MAX_PIDS = 4_194_304
# The kernel kills for no more than 8 pages, and a limit is rounded down to a page.
_LARGEST_CHARGE_BYTES = 9 * resource.getpagesize()
_DEFAULTS = {("cpu.weight", 100), ("cpu.shares", 1024)}


class _Gauges(NamedTuple):
    """The files that say what a sandbox has used."""

    cpu: str
    peak: str
    kills: str


_V1_GAUGES = _Gauges("cpuacct.usage", "memory.max_usage_in_bytes", "memory.oom_control")
_V2_GAUGES = _Gauges("cpu.stat", "memory.peak", "memory.events")


class Allowance(Struct, frozen=True, kw_only=True):
    cpu_millis: int
    memory_bytes: int
    processes: int
    # No memory is reserved for it, so it is the first to go when the node runs short.
    shared: bool = False
    latency_class: LatencyClass = "be"


class Usage(Struct, frozen=True, kw_only=True):
    """None where no cgroup counts it."""

    cpu_seconds: float | None = None
    max_memory_bytes: int | None = None


class OomKills(NamedTuple):
    """How many processes the kernel has killed for want of memory, by whose limit it was."""

    own: int = 0
    node: int = 0


class Limits(Struct, frozen=True):
    """The limits of one sandbox. They are saved in its handle."""

    allowance: Allowance
    version: int
    cgroups: dict[str, str]
    # The CPUs that stand in for a quota.
    cpus: tuple[int, ...] = ()

    def create(self, plan: Plan, is_gauged: bool = False) -> None:
        """Steps that make the cgroups, and leave the agent the means to put commands there.

        They change the current folder.
        """
        # When memory runs out the kernel then takes shared sandboxes first, and the daemons last.
        plan.extend(_oom_steps(1000 if self.allowance.shared else 100))
        if not self.cgroups:
            return
        # Only the name differs among sandboxes, so all the other steps are written once.
        name = next(iter(self.cgroups.values())).rpartition("/")[2]
        enter = Plan()
        enter.enter_new_folder(name)
        parents = tuple((key, folder[: -len(name)]) for key, folder in self.cgroups.items())
        steps = _setup_steps(self.allowance, self.version, parents, is_gauged)
        plan.extend(bytes(enter).join(steps))

    @property
    def folders(self) -> list[str]:
        return list(dict.fromkeys(self.cgroups.values()))

    @property
    def birth_slot(self) -> int:
        """The cgroup that a command can be born in, where the kernel has that."""
        return FIRST_SLOT + 1 if self.version == 2 else NO_SLOT

    @property
    def join_steps(self) -> bytes:
        """A command's steps into the cgroups that `create` opened."""
        return _join_steps(len(self.folders))

    def restrict(self, plan: Plan) -> None:
        """A command's steps for the limits that no cgroup holds."""
        if "memory" not in self.cgroups:
            plan.lower_rlimit(resource.RLIMIT_DATA, self.allowance.memory_bytes)
        if "pids" not in self.cgroups:
            plan.lower_rlimit(resource.RLIMIT_NPROC, self.allowance.processes)
        if self.cpus:
            plan.affinity(self.cpus)

    def usage(self, taken: Readings = NO_READINGS) -> Usage:
        folder, gauges = self.cgroups.get("cpuacct"), _gauges(self.version)
        if self.version == 2:
            used, per_second = read_counters(folder, gauges.cpu, taken).get("usage_usec"), 1e6
        else:
            used, per_second = read_number(folder, gauges.cpu, taken), 1e9
        return Usage(
            cpu_seconds=None if used is None else used / per_second,
            max_memory_bytes=read_number(self.cgroups.get("memory"), gauges.peak, taken),
        )

    def oom_kill_count(self, taken: Readings = NO_READINGS) -> int:
        events = _gauges(self.version).kills
        return read_counters(self.cgroups.get("memory"), events, taken).get("oom_kill", 0)

    def limit_hits(self) -> int:
        """On v1 this also counts the times that dropping cached files was enough."""
        folder = self.cgroups.get("memory")
        if self.version == 2:
            return read_counters(folder, "memory.events").get("oom", 0)
        return sum(read_number(folder, f"memory.{kind}failcnt") or 0 for kind in ("", "memsw."))

    def take_peak(self) -> bool:
        """On v1, whether it has been at its limit since the last call.

        Linux 6.15, and some later releases, count no hit of the limit on memory with swap.
        """
        folder, file = self.cgroups.get("memory"), "memory.memsw.max_usage_in_bytes"
        if self.version == 2 or (peak_bytes := read_number(folder, file)) is None:
            return False
        with suppress(OSError):
            Path(f"{folder}/{file}").write_text("0")
        return peak_bytes > self.allowance.memory_bytes - _LARGEST_CHARGE_BYTES


class OomWatch:
    """Tells whose limit each kill in a sandbox was for. The kernel counts them all alike."""

    def __init__(self, limits: Limits, pool: Pool) -> None:
        self._limits = limits
        self._pool = pool
        self._kills = OomKills()
        self._hits = 0
        self._shortages = pool.last_shortages

    def kills(self, count: int) -> OomKills:
        """Ask after each shortage on the node too, so that it is not held against later kills."""
        new = count - sum(self._kills)
        if new > 0 or self._pool.last_shortages != self._shortages:
            hits, shortages = self._limits.limit_hits(), self._pool.shortages()
            was_full = self._limits.take_peak() or hits > self._hits
            # Where both ran out, the task has the benefit of the doubt.
            is_own = was_full and shortages == self._shortages
            own, node = self._kills
            self._kills = OomKills(own + new, node) if is_own else OomKills(own, node + new)
            self._hits, self._shortages = hits, shortages
        return self._kills


def _gauges(version: int) -> _Gauges:
    return _V2_GAUGES if version == 2 else _V1_GAUGES


@cache
def _oom_steps(score: int) -> bytes:
    plan = Plan()
    plan.write("/proc/self/oom_score_adj", str(score), NO_SLOT, ABSENT)
    return bytes(plan)


@lru_cache(maxsize=64)
def _setup_steps(
    allowance: Allowance, version: int, parents: tuple[tuple[str, str], ...], is_gauged: bool
) -> list[bytes]:
    """Between each two of these, a sandbox's cgroup is made and entered."""
    plans = [Plan()]
    for index, parent in enumerate(dict.fromkeys(folder for _, folder in parents)):
        plans[-1].chdir(parent)
        plans.append(plan := Plan())
        if version == 2:
            plan.chmod("cgroup.procs", 0o666)
            plan.open(FIRST_SLOT + 1, ".", os.O_RDONLY | os.O_DIRECTORY)
        # On v1 a thread that moves itself through `tasks` takes no global lock.
        plan.open(FIRST_SLOT + index, "cgroup.procs" if version == 2 else "tasks", os.O_WRONLY)
        for controller, file, value, harmless in _settings(allowance, version):
            if (controller, parent) in parents and (file, value) not in _DEFAULTS:
                plan.write(file, str(value), harmless=harmless)
        for controller, file in zip(("cpuacct", "memory", "memory"), _gauges(version), strict=True):
            if is_gauged and (controller, parent) in parents:
                plan.gauge(file)
    return [bytes(plan) for plan in plans]


def _settings(allowance: Allowance, version: int) -> list[tuple[str, str, int, tuple[int, ...]]]:
    millis, memory_bytes = allowance.cpu_millis, allowance.memory_bytes
    quota_us = millis * _PERIOD_US // 1000
    pids = ("pids", "pids.max", min(allowance.processes, _MAX_PIDS), ())
    # A host that does not count swap has no file for it.
    no_swap = (errno.ENOENT,)
    if version == 2:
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
        self.pool = Pool(tree)
        self._cpus = sorted(os.sched_getaffinity(0))
        self._pinned: Counter[int] = Counter()

    @property
    def features(self) -> list[str]:
        return [f"cgroup-v{self._tree.version}"] if self._tree.version else []

    @property
    def lacks(self) -> list[str]:
        sentences = {
            "memory": "No memory cgroup: the limit is an rlimit on each process, not on a task's "
            "total or the node's. A task past it sees allocations fail, and is never "
            "OUT_OF_MEMORY.",
            "cpu": "No CPU cgroup: a task is pinned to whole CPUs, and can undo that.",
            "pids": "No pids cgroup: the limit on processes is an rlimit on each user in a task.",
        }
        return [text for name, text in sentences.items() if name not in self._tree.parents]

    def grant(self, name: str, allowance: Allowance) -> Limits:
        name = f"{SHARED}/{name}" if allowance.shared else name
        group = SENSITIVE if allowance.latency_class == "ls" else BEST_EFFORT
        cgroups = {key: f"{parent}/{group}/{name}" for key, parent in self._tree.parents.items()}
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
