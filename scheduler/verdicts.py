"""Whether a dependency is met, given how its target stands now."""

from enum import Enum, auto

from dsec.indices import IndexSet
from dsec.scheduler.model import Job
from dsec.spec import Dependency

# Up to this many, going through indices one by one beats combining whole sets.
FEW = 256


class Verdict(Enum):
    MET = auto()
    WAITING = auto()
    # Unless the target is run again.
    NEVER = auto()


def of_end(dependency: Dependency, target: Job) -> Verdict:
    """For every kind but "after". As in Slurm, an array is judged once all of it has ended."""
    index = dependency.index
    if target.unfinished if index is None else index in target.placed or target.waits(index):
        return Verdict.WAITING
    failed = bool(target.failed) if index is None else index in target.failed
    if dependency.kind == "afterany" or failed == (dependency.kind == "afternotok"):
        return Verdict.MET
    return Verdict.NEVER


def begun_at(target: Job, index: int | None) -> float | None:
    """By when the task, or every task, had started or ended. None if one has yet to."""
    if index is None:
        unstarted = any(target.waiting_places) or any(
            attempt.started_at is None for attempt in reversed(target.placed.values())
        )
        return None if unstarted else target.begun_at
    if index in target.placed:
        return target.placed[index].started_at
    return None if target.waits(index) else target.begun_at


def corresponding(target: Job, among: IndexSet, whole: Verdict) -> tuple[IndexSet, IndexSet]:
    """Those for which "aftercorr" is met, and never will be. `whole` is for those with no match."""
    ended = part_of(target.indices, among)
    unmatched = among - ended
    for waiting in target.waiting_places:
        ended -= part_of(waiting, among)
    ended -= IndexSet(
        (index for index in among if index in target.placed) if len(among) <= FEW else target.placed
    )
    failed = part_of(target.failed, among)
    return (
        (ended - failed) | (unmatched if whole is Verdict.MET else IndexSet()),
        failed | (unmatched if whole is Verdict.NEVER else IndexSet()),
    )


def part_of(indices: IndexSet, among: IndexSet) -> IndexSet:
    if len(among) <= FEW:
        return IndexSet(index for index in among if index in indices)
    return indices & among
