"""Keeps the verdicts on dependencies up to date, at the cost of what changes and not of what waits.

Events only say which tasks they touched. The next pass judges what depends on those, before it
places anything.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from dsec.indices import IndexSet
from dsec.scheduler import verdicts
from dsec.scheduler.alarms import Alarms
from dsec.scheduler.gates import Gate, Watch, review
from dsec.scheduler.lanes import Lanes
from dsec.scheduler.model import Job
from dsec.scheduler.namesakes import Name, Namesakes, name_of
from dsec.scheduler.verdicts import Verdict
from dsec.spec import Dependency


@dataclass(slots=True, eq=False)
class Target:
    """A job that others depend on. It is kept after its end."""

    job: Job | None
    # By the task that they are about, or None for the whole job.
    watches: dict[int | None, dict[Dependency, Watch]] = field(default_factory=dict)
    touched: IndexSet = field(default_factory=IndexSet)


class Watches:
    def __init__(self, jobs: Mapping[int, Job], lanes: Lanes) -> None:
        self._jobs = jobs
        self._lanes = lanes
        self.targets: dict[int, Target] = {}
        self.namesakes = Namesakes()
        # Of "after" with a delay.
        self.delays: Alarms[Watch] = Alarms()
        self._touched: dict[Job, None] = {}
        self._touched_names: dict[Name, None] = {}
        # For each name, the "singleton" that is met.
        self._turns: dict[Name, Watch] = {}

    @property
    def is_settled(self) -> bool:
        return not self._touched and not self._touched_names

    def touch(self, job: Job, index: int | None = None) -> None:
        self._touched[job] = None
        if index is not None and job.id in self.targets:
            self.targets[job.id].touched.add(index)

    def touch_many(self, job: Job, indices: IndexSet) -> None:
        self._touched[job] = None
        if job.id in self.targets:
            self.targets[job.id].touched |= indices

    def targets_of(self, job: Job) -> list[Job]:
        watches = job.gate.watches.values() if job.gate else ()
        return [watch.target for watch in watches if watch.target]

    def enter(self, job: Job, ended: Iterable[Job], now: float) -> None:
        self.namesakes.enter(job)
        if job.id in self.targets:
            self.targets[job.id].job = job
        self.touch_many(job, job.indices)
        if not job.dependencies.on:
            return
        known = {other.id: other for other in ended}
        gate = job.gate = Gate()
        for dependency in job.dependencies.on:
            watch = gate.watches[dependency] = self._watch(job, dependency, known, now)
            if job not in watch.jobs:
                watch.jobs[job] = None
                if watch.by_task:
                    gate.by_task.append(watch)
                else:
                    gate.tally[watch.verdict] += 1
        review(job, gate, job.indices)

    def leave(self, job: Job) -> None:
        self.namesakes.leave(job)
        self._touched_names[name_of(job)] = None
        if job.gate is None:
            return
        watches, job.gate = job.gate.watches, None
        job.put(job.take(job.blocked))
        for watch in dict.fromkeys(watches.values()):
            del watch.jobs[job]
            if not watch.jobs and watch.dependency.kind != "singleton":
                self._drop(watch)

    def _watch(self, job: Job, dependency: Dependency, ended: dict[int, Job], now: float) -> Watch:
        if dependency.kind == "singleton":
            return _singleton_of(job) or Watch(dependency)
        if dependency.kind == "aftercorr" and not (job.is_array and dependency.index is None):
            dependency = replace(dependency, kind="afterok")
        target = self.targets.setdefault(dependency.job_id, Target(None))
        if target.job is None:
            target.job = self._jobs.get(dependency.job_id) or ended.get(dependency.job_id)
            if target.job and target.watches:
                self.touch_many(target.job, target.job.indices)
        watches = target.watches.setdefault(dependency.index, {})
        if dependency not in watches:
            watches[dependency] = Watch(dependency)
            self._judge(watches[dependency], now)
        return watches[dependency]

    def _drop(self, watch: Watch) -> None:
        dependency = watch.dependency
        self.delays.clear(watch)
        watches = self.targets[dependency.job_id].watches
        del watches[dependency.index][dependency]
        if not watches[dependency.index]:
            del watches[dependency.index]
        if not watches:
            del self.targets[dependency.job_id]

    def settle(self, now: float) -> None:
        for job in self._touched:
            if job.begun_at == math.inf:
                job.begun_at = now
            if self._jobs.get(job.id) is job:
                self.namesakes.set_running(job, bool(job.placed))
                self._touched_names[name_of(job)] = None
            if job.id in self.targets:
                self._settle_target(self.targets[job.id], now)
        for name in self._touched_names:
            self._settle_name(name)
        for watch in self.delays.pop_due(now):
            self._judge(watch, now)
        self._touched.clear()
        self._touched_names.clear()

    def _settle_target(self, target: Target, now: float) -> None:
        touched, target.touched = target.touched, IndexSet()
        if not touched:
            return
        indices: Iterable[int | None] = [None, *touched] if len(touched) <= verdicts.FEW else ()
        for index in indices or target.watches:
            for watch in target.watches.get(index, {}).values():
                self._judge(watch, now)
                for job in watch.jobs if watch.by_task else ():
                    self._review(job, verdicts.part_of(job.indices, touched))

    def _settle_name(self, name: Name) -> None:
        job_id = self.namesakes.turn(name)
        watch = None if job_id is None else _singleton_of(self._jobs[job_id])
        if (before := self._turns.pop(name, None)) and before is not watch:
            self._set(before, Verdict.WAITING)
        if watch:
            self._turns[name] = watch
            self._set(watch, Verdict.MET)

    def _judge(self, watch: Watch, now: float) -> None:
        dependency = watch.dependency
        target = watch.target = self.targets[dependency.job_id].job
        if target is None:
            self._set(watch, Verdict.NEVER)
        elif dependency.kind != "after":
            self._set(watch, verdicts.of_end(dependency, target))
        else:
            self._set(watch, self._after(watch, target, now))

    def _after(self, watch: Watch, target: Job, now: float) -> Verdict:
        at = verdicts.begun_at(target, watch.dependency.index)
        if at is None or at == math.inf:
            watch.begun_at = None
            self.delays.clear(watch)
            return Verdict.WAITING
        watch.begun_at = watch.begun_at or at
        due = watch.begun_at + watch.dependency.delay_s
        if not watch.dependency.delay_s or due <= now:
            return Verdict.MET
        self.delays.set(watch, due)
        return Verdict.WAITING

    def _set(self, watch: Watch, verdict: Verdict) -> None:
        before, watch.verdict = watch.verdict, verdict
        if before is verdict:
            return
        for job in watch.jobs:
            assert job.gate is not None
            overall = job.gate.verdict(job.dependencies.any_one)
            if not watch.by_task:
                job.gate.tally[before] -= 1
                job.gate.tally[verdict] += 1
            if watch.by_task or overall is not job.gate.verdict(job.dependencies.any_one):
                self._review(job, job.indices)

    def _review(self, job: Job, among: IndexSet) -> None:
        assert job.gate is not None
        review(job, job.gate, among)
        self._lanes.update(job)


def _singleton_of(job: Job) -> Watch | None:
    watches = job.gate.watches.values() if job.gate else ()
    return next((watch for watch in watches if watch.dependency.kind == "singleton"), None)
