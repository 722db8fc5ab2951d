"""Which jobs and tasks a request means, among those that its caller may touch."""

import re
from collections.abc import Collection, Generator
from dataclasses import dataclass
from typing import Self

from sqlalchemy import ColumnElement, Connection

from dsec.api import TaskFilter, TaskRef
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.database import STREAMED, chunks
from dsec.dsecctld.db.tables import IS_KEPT, jobs
from dsec.dsecctld.identity import Principal
from dsec.dsecctld.jobs import Header, LiveJob
from dsec.dsecctld.projects.tree import lineage
from dsec.dsecctld.projects.view import View
from dsec.dsecctld.timers.expired import no_such_job
from dsec.errors import InvalidRequest, LimitExceeded, NotFound
from dsec.ids import parse_selectors, task_id
from dsec.indices import IndexSet
from dsec.states import State

# In one field of a filter, but for its ids.
_MAX_VALUES = 1000
_CURSOR = re.compile(r"(\d{1,18})_(\d{1,9})", re.ASCII)


@dataclass(frozen=True, slots=True)
class Selection:
    view: View
    # None is any. In `ids`, it stands for all the tasks of that job.
    ids: dict[int, IndexSet | None] | None
    users: frozenset[str] | None
    names: frozenset[str]
    labels: frozenset[str]
    states: frozenset[State]
    # Each with all below it.
    projects: frozenset[str]
    partitions: frozenset[str]
    qos: frozenset[str]

    @classmethod
    async def of(
        cls, ctl: Controller, principal: Principal, wanted: TaskFilter, *, own: bool = False
    ) -> Self:
        """A job that is named by its id must exist, and be the caller's to touch.

        With `own`, even an admin or a manager means only their own jobs, unless they name ids,
        users or projects.
        """
        for field in ("users", "names", "labels", "projects", "partitions", "qos"):
            if len(getattr(wanted, field)) > _MAX_VALUES:
                raise LimitExceeded(f"a filter takes {_MAX_VALUES} {field} at most")
        for label in wanted.labels:
            if "=" not in label:
                raise InvalidRequest(f"the label {label!r} is not KEY=VALUE")
        ids = _parse_ids(wanted.ids)
        await find_jobs(ctl, principal, ids)
        view, users = View.of(ctl.projects, principal), frozenset(wanted.users) or None
        if view.only_own or (own and not (ids or users or wanted.projects)):
            users = frozenset(wanted.users or [principal.user]) & {principal.user}
        return cls(
            view,
            ids or None,
            users,
            frozenset(wanted.names),
            frozenset(wanted.labels),
            frozenset(wanted.states),
            frozenset(wanted.projects),
            frozenset(wanted.partitions),
            frozenset(wanted.qos),
        )

    def allows(self, state: State) -> bool:
        return not self.states or state in self.states

    def live_jobs(self, ctl: Controller) -> list[tuple[LiveJob, IndexSet]]:
        """Each with its selected indices, whatever their state."""
        ids = ctl.jobs if self.ids is None else sorted(self.ids.keys() & ctl.jobs.keys())
        found = ((ctl.jobs[job_id], self.indices_of(ctl.jobs[job_id].header)) for job_id in ids)
        return [(job, indices) for job, indices in found if indices]

    def stored_jobs(
        self, connection: Connection, *conditions: ColumnElement[bool]
    ) -> Generator[tuple[Header, IndexSet], None, None]:
        """The same from the database, ended jobs too, in order of id."""
        query = jobs.select().where(*conditions).order_by(jobs.c.id)
        if self.users is not None:
            query = query.where(jobs.c.user_name.in_(self.users))
        if self.names:
            query = query.where(jobs.c.name.in_(self.names) | jobs.c.name.is_(None))
        parts = [query.where(jobs.c.id.in_(ids)) for ids in chunks(sorted(self.ids or ()))]
        for part in parts or [query]:
            with connection.execute(part, execution_options=STREAMED) as rows:
                for header in map(Header.from_row, rows):
                    if indices := self.indices_of(header):
                        yield header, indices

    def indices_of(self, job: Header) -> IndexSet | None:
        if (
            (self.users is not None and job.user not in self.users)
            or not self.view.sees(job)
            or (self.projects and self.projects.isdisjoint(lineage(job.project)))
            or (self.qos and job.terms.qos not in self.qos)
            or (self.partitions and self.partitions.isdisjoint(job.terms.partitions))
        ):
            return None
        chosen = self.ids[job.id] if self.ids else None
        indices = job.indices if chosen is None else job.indices & chosen
        if not (self.names or self.labels):
            return indices
        if job.terms.task_variants:
            return IndexSet(index for index in indices if self._matches(job, index))
        return indices if self._matches(job, 0) else None

    def _matches(self, job: Header, index: int) -> bool:
        named = not self.names or job.name_of(index) in self.names
        return named and self.labels.issubset(job.labels_of(index))


async def find_jobs(
    ctl: Controller, principal: Principal, ids: Collection[int]
) -> dict[int, Header]:
    """Each must exist, and be one that the caller sees."""

    def read(connection: Connection) -> dict[int, Header]:
        return {
            row.id: Header.from_row(row)
            for chunk in chunks(ended)
            for row in connection.execute(jobs.select().where(jobs.c.id.in_(chunk), IS_KEPT))
        }

    found = {job_id: ctl.jobs[job_id].header for job_id in ids if job_id in ctl.jobs}
    if ended := [job_id for job_id in ids if job_id not in found]:
        found |= await ctl.database.read(read)
    view = View.of(ctl.projects, principal)
    for job_id in ids:
        if job_id not in found:
            raise no_such_job(ctl, job_id)
        view.check_sees(found[job_id])
    return found


async def find_job(ctl: Controller, principal: Principal, job_id: int) -> Header:
    return (await find_jobs(ctl, principal, [job_id]))[job_id]


async def find_task(ctl: Controller, principal: Principal, task: TaskRef) -> Header:
    job = await find_job(ctl, principal, task.job_id)
    if task.index not in job.indices:
        raise NotFound(f"there is no task {task_id(task.job_id, task.index)}")
    return job


def parse_cursor(cursor: str) -> tuple[int, int]:
    """The job and the index at which a page starts."""
    match = _CURSOR.fullmatch(cursor or "0_0")
    if not match:
        raise InvalidRequest(f"{cursor!r} is not a cursor that this cluster gave")
    return int(match[1]), int(match[2])


def _parse_ids(texts: tuple[str, ...]) -> dict[int, IndexSet | None]:
    parts: dict[int, list[IndexSet | None]] = {}
    for text in texts:
        for job_id, indices in parse_selectors(text):
            parts.setdefault(job_id, []).append(indices)
    return {
        job_id: None if None in sets else _union([indices for indices in sets if indices])
        for job_id, sets in parts.items()
    }


def _union(sets: list[IndexSet]) -> IndexSet:
    """By halves, since one at a time would take quadratic time for a long list of task ids."""
    if all(len(indices) == 1 for indices in sets):
        return IndexSet(indices.first for indices in sets)
    half = len(sets) // 2
    return _union(sets[:half]) | _union(sets[half:]) if half else sets[0]
