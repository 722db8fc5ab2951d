"""Latency classes: a best-effort sandbox gets the CPU time that latency-sensitive ones leave.

SCHED_IDLE counts only within one cgroup, so the parent of all best-effort sandboxes is idle too.
That holds among its siblings alone: against the daemons and the host, sandboxes weigh as ever.
"""

import os
import resource
from functools import cache
from pathlib import Path

from dsec.errors import Unsupported
from dsec.plan import NO_SLOT, SLOT_COUNT, Plan
from dsec.qos.cgroups import BEST_EFFORT, ENDING, SENSITIVE, CgroupTree
from dsec.qos.siblings import Cores, Cpusets
from dsec.spec import LatencyClass

# The last few, since binds take theirs from the front.
FIRST_CLASS_SLOT = SLOT_COUNT - 3
_CPUSET, _ENDING_MEMBERS, _SENSITIVE_COUNT = range(FIRST_CLASS_SLOT, SLOT_COUNT)

# An ordinary process weighs 100. What is being killed gets about a fifth of a contested CPU.
_ENDING_WEIGHT = 25
_MAX_WEIGHT = 10_000

# Without a cgroup, SCHED_IDLE is cancelled by autogroups, or else yields to all the host's work.
_NO_CLASSES = "No latency classes: they take a CPU cgroup, on Linux 5.15 or later"
_SHARED_SIBLINGS = (
    "No core scheduling and no cpusets: a best-effort task can slow a latency-sensitive one from "
    "another thread of the same core."
)


class Classes:
    def __init__(self, tree: CgroupTree, cores: Cores, has_cookies: bool) -> None:
        self._tree = tree
        self._has_cookies = has_cookies
        self._has_siblings = any(len(core) > 1 for core in cores)
        folder = tree.parents.get("cpu")
        self._in_force = bool(folder) and os.path.exists(f"{folder}/{BEST_EFFORT}/cpu.idle")
        self.cpusets = Cpusets(tree.cpusets, cores) if self._in_force and tree.cpusets else None
        self._joins_cpuset = bool(self.cpusets) and tree.version == 1
        if self._in_force:
            Path(f"{folder}/{BEST_EFFORT}/cpu.idle").write_text("1")
            # A weight is spread over all the CPUs that the cgroup keeps busy.
            self._weigh(SENSITIVE, min(100 * sum(map(len, cores)), _MAX_WEIGHT))
            self._weigh(ENDING, _ENDING_WEIGHT)

    def _weigh(self, group: str, weight: int) -> None:
        is_v2 = self._tree.version == 2
        file = Path(self._tree.parents["cpu"], group, "cpu.weight" if is_v2 else "cpu.shares")
        file.write_text(str(weight if is_v2 else weight * 1024 // 100))

    @property
    def summary(self) -> str:
        """Empty where there are no classes."""
        if not self._in_force:
            return ""
        if self._has_cookies or self.cpusets:
            return "idle+cookies" if self._has_cookies else "idle+cpusets"
        return "idle, siblings shared" if self._has_siblings else "idle"

    @property
    def lacks(self) -> list[str]:
        if not self._in_force:
            return [f"{_NO_CLASSES}. A latency-sensitive task can't run."]
        is_exposed = self._has_siblings and not (self._has_cookies or self.cpusets)
        return [_SHARED_SIBLINGS] if is_exposed else []

    def runs_idle(self, latency_class: LatencyClass) -> bool:
        return self._in_force and latency_class == "be"

    def prepare_launcher(self, plan: Plan) -> None:
        """Steps for the launcher, whose descriptors all agents then share."""
        if self._in_force:
            parents = self._tree.parents
            plan.open(_ENDING_MEMBERS, f"{parents['cpu']}/{ENDING}/cgroup.procs", os.O_WRONLY)
            if pids := parents.get("pids"):
                plan.open(_SENSITIVE_COUNT, f"{pids}/{SENSITIVE}/pids.current", os.O_RDONLY)
            plan.hasten_ends(_ENDING_MEMBERS, _SENSITIVE_COUNT)

    def prepare_agent(self, plan: Plan, latency_class: LatencyClass) -> None:
        if latency_class == "ls":
            if not self._in_force:
                raise Unsupported(
                    f"a latency-sensitive task can't be protected here. {_NO_CLASSES}"
                )
            plan.hasten_ends(NO_SLOT, NO_SLOT)
            if self._has_cookies:
                plan.new_cookie()
        if self._joins_cpuset:
            group = SENSITIVE if latency_class == "ls" else BEST_EFFORT
            plan.open(_CPUSET, f"{self._tree.cpusets}/{group}/tasks", os.O_WRONLY)

    def command_steps(self, latency_class: LatencyClass) -> bytes:
        """For a fork of the agent that has joined its other cgroups."""
        return _command_steps(self._joins_cpuset, self.runs_idle(latency_class))


@cache
def _command_steps(joins_cpuset: bool, runs_idle: bool) -> bytes:
    plan = Plan()
    if joins_cpuset:
        plan.write("", "0", slot=_CPUSET)
    if runs_idle:
        # To leave the policy then takes a capability on the host, which no sandbox has.
        plan.lower_rlimit(resource.RLIMIT_NICE, 0)
        plan.lower_rlimit(resource.RLIMIT_RTPRIO, 0)
        plan.policy(os.SCHED_IDLE)
    return bytes(plan)
