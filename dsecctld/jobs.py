"""A job as the controller holds it: what its row says, and what is in memory while it runs."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

from msgspec import msgpack

from dsec.dsecctld.db.database import AnyRow
from dsec.indices import IndexSet
from dsec.scheduler.model import Job, Needs, PerTask
from dsec.spec import Record
from dsec.states import State

# How many tasks have ended in each state with each exit code.
Tally = Counter[tuple[State, int | None]]


class Terms(Record, frozen=True, kw_only=True):
    """The part of a spec that scheduling and listings need. The rest stays on disk."""

    is_array: bool
    cpu_millis: int
    memory_bytes: int
    time_limit_s: int
    backend: str
    nodelist: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    host_uid: int | None = None
    nice: int = 0
    throttle: int = 0
    retries: int = 0
    requeue: bool = True
    comment: str = ""
    # Each is KEY=VALUE.
    labels: tuple[str, ...] = ()
    # Zero where there is no manifest.
    largest_row_bytes: int = 0

    @property
    def needs(self) -> Needs:
        where = frozenset(self.nodelist), frozenset(self.exclude)
        return _shared(
            Needs(self.cpu_millis, self.memory_bytes, self.backend, *where, self.host_uid)
        )


class RowLimits(Record, frozen=True, kw_only=True):
    """A value for each task in order, or none where no row sets that limit."""

    memory_bytes: list[int] = []
    time_limit_s: list[int] = []


_decode_terms = msgpack.Decoder(Terms).decode


@lru_cache(maxsize=1024)
def _shared(needs: Needs) -> Needs:
    """Most jobs ask for the same, and 100,000 copies of that would be 50 MB."""
    return needs


@dataclass(slots=True, frozen=True)
class Header:
    """What never changes about a job."""

    id: int
    user: str
    project: str
    name: str
    submitted_at: float
    indices: IndexSet
    terms: Terms

    @classmethod
    def from_row(cls, row: AnyRow) -> Self:
        return cls(
            row.id,
            sys.intern(row.user_name),
            sys.intern(row.project),
            row.name,
            row.submitted_at,
            IndexSet.parse(row.indices),
            _decode_terms(row.terms),
        )


@dataclass(slots=True, eq=False)
class LiveJob:
    """Kept until the end of the job's last task has been committed."""

    header: Header
    tasks: Job
    task_time_limit_s: PerTask | None
    # Counts only what has been committed.
    ended: Tally = field(default_factory=Counter)
    # The last number that was given to the end of a task, and the last one that was committed.
    sequence: int = 0
    committed_sequence: int = 0

    @classmethod
    def without_tasks(cls, header: Header, limits: RowLimits | None) -> Self:
        def per_task(values: list[int] | None) -> PerTask | None:
            return PerTask(header.indices, values) if values else None

        terms = header.terms
        tasks = Job(
            id=header.id,
            needs=terms.needs,
            task_memory_bytes=per_task(limits.memory_bytes if limits else None),
            nice=terms.nice,
            throttle=terms.throttle,
            retries=terms.retries,
            requeue=terms.requeue,
        )
        return cls(header, tasks, per_task(limits.time_limit_s if limits else None))

    def time_limit_s(self, index: int) -> int:
        if self.task_time_limit_s is None:
            return self.header.terms.time_limit_s
        return self.task_time_limit_s[index]
