"""Which of a job's tasks its dependencies let through."""

from collections import Counter
from dataclasses import dataclass, field

from dsec.indices import IndexSet
from dsec.scheduler.model import Job
from dsec.scheduler.verdicts import FEW, Verdict, corresponding
from dsec.spec import Dependency


@dataclass(slots=True, eq=False)
class Watch:
    """One dependency, judged once for all the jobs that have it."""

    dependency: Dependency
    verdict: Verdict = Verdict.WAITING
    jobs: dict[Job, None] = field(default_factory=dict)
    # None for "singleton", and where the job is unknown.
    target: Job | None = None
    # For "after": when the target was first seen to have begun.
    begun_at: float | None = None

    @property
    def by_task(self) -> bool:
        return self.dependency.kind == "aftercorr"


@dataclass(slots=True, eq=False)
class Gate:
    # By the dependency as the job has it.
    watches: dict[Dependency, Watch] = field(default_factory=dict)
    # Those that differ from task to task, and how many of the rest have each verdict.
    by_task: list[Watch] = field(default_factory=list)
    tally: Counter[Verdict] = field(default_factory=Counter)
    # Of all the job's tasks, whether they wait or not. The second is a part of the first.
    unmet: IndexSet = field(default_factory=IndexSet)
    never: IndexSet = field(default_factory=IndexSet)

    def verdict(self, any_one: bool) -> Verdict:
        """Of the dependencies that are the same for every task."""
        decisive, last = (Verdict.MET, Verdict.NEVER) if any_one else (Verdict.NEVER, Verdict.MET)
        if self.tally[decisive]:
            return decisive
        return Verdict.WAITING if self.tally[Verdict.WAITING] else last


def judge(job: Job, gate: Gate, among: IndexSet) -> tuple[IndexSet, IndexSet]:
    """Those of the tasks that may not start, and those that never may."""
    any_one = job.dependencies.any_one
    verdict = gate.verdict(any_one)
    met = among if verdict is Verdict.MET else IndexSet()
    never = among if verdict is Verdict.NEVER else IndexSet()
    for watch in gate.by_task:
        yes, no = IndexSet(), among
        if watch.target and watch.target.is_array:
            yes, no = corresponding(watch.target, among, watch.verdict)
        elif watch.verdict is not Verdict.NEVER:
            yes, no = among if watch.verdict is Verdict.MET else yes, IndexSet()
        met, never = (met | yes, never & no) if any_one else (met & yes, never | no)
    return among - met, never


def review(job: Job, gate: Gate, among: IndexSet) -> None:
    """Judge these tasks afresh, and move those that wait to where they now belong."""
    unmet, never = judge(job, gate, among)
    if len(among) > FEW:
        gate.unmet, gate.never = (gate.unmet - among) | unmet, (gate.never - among) | never
        job.put(job.take(among - job.held))
        return
    for index in among:
        (gate.unmet.add if index in unmet else gate.unmet.discard)(index)
        (gate.never.add if index in never else gate.never.discard)(index)
        source, place = (job.ready, job.blocked) if index in unmet else (job.blocked, job.ready)
        if index in source:
            source.discard(index)
            place.add(index)
