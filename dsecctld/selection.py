"""Which jobs and tasks a request means, among those that its caller may touch."""

import re
from collections.abc import Generator
from dataclasses import dataclass
from typing import Self

from sqlalchemy import ColumnElement, Connection, select

from dsec.api import TaskFilter, TaskRef
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.database import chunks
from dsec.dsecctld.db.tables import jobs
from dsec.dsecctld.identity import Principal
from dsec.dsecctld.jobs import Header, LiveJob
from dsec.dsecctld.timers.expired import IS_KEPT, no_such_job
from dsec.errors import InvalidRequest, LimitExceeded, NotFound, PermissionDenied
from dsec.ids import parse_selectors, task_id
from dsec.indices import IndexSet
from dsec.states import State

# In one field of a filter, but for its ids.
_MAX_VALUES = 1000
_CURSOR = re.compile(r"(\d{1,18})_(\d{1,9})", re.ASCII)


@dataclass(frozen=True, slots=True)
class Selection:
    # None is any. In `ids`, it stands for all the tasks of that job.
    ids: dict[int, IndexSet | None] | None
    users: frozenset[str] | None
    names: frozenset[str]
    labels: frozenset[str]
    states: frozenset[State]
    projects: frozenset[str]
    partitions: frozenset[str]
    qos: frozenset[str]

    @classmethod
    async def of(
        cls, ctl: Controller, principal: Principal, wanted: TaskFilter, *, own: bool = False
    ) -> Self:
        """A job that is named by its id must exist, and be the caller's to touch.

        With `own`, even an admin means only their own jobs, unless they name ids or users.
        """
        for field in ("users", "names", "labels", "projects", "partitions", "qos"):
            if len(getattr(wanted, field)) > _MAX_VALUES:
                raise LimitExceeded(f"a filter takes {_MAX_VALUES} {field} at most")
        for label in wanted.labels:
            if "=" not in label:
                raise InvalidRequest(f"the label {label!r} is not KEY=VALUE")
        ids = _parse_ids(wanted.ids)
        owners = {job_id: ctl.jobs[job_id].header.user for job_id in ids if job_id in ctl.jobs}
        if ended := [job_id for job_id in ids if job_id not in owners]:
            owners |= await ctl.database.read(lambda connection: _owners(connection, ended))
        for job_id in ids:
            _check_access(ctl, principal, job_id, owners.get(job_id))
        users = frozenset(wanted.users) or None
        if not principal.is_admin or (own and not (ids or users)):
            users = frozenset(wanted.users or [principal.user]) & {principal.user}
        return cls(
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
        if self.projects:
            query = query.where(jobs.c.project.in_(self.projects))
        if self.names:
            query = query.where(jobs.c.name.in_(self.names) | jobs.c.name.is_(None))
        parts = [query.where(jobs.c.id.in_(ids)) for ids in chunks(sorted(self.ids or ()))]
        for part in parts or [query]:
            with connection.execute(part) as rows:
                for header in map(Header.from_row, rows):
                    if indices := self.indices_of(header):
                        yield header, indices

    def indices_of(self, job: Header) -> IndexSet | None:
        if (
            (self.users is not None and job.user not in self.users)
            or (self.projects and job.project not in self.projects)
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


async def find_job(ctl: Controller, principal: Principal, job_id: int) -> Header:
    def read(connection: Connection) -> Header | None:
        row = connection.execute(jobs.select().where(jobs.c.id == job_id, IS_KEPT)).first()
        return Header.from_row(row) if row else None

    live = ctl.jobs.get(job_id)
    header = live.header if live else await ctl.database.read(read)
    _check_access(ctl, principal, job_id, header.user if header else None)
    assert header
    return header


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


def _check_access(ctl: Controller, principal: Principal, job_id: int, owner: str | None) -> None:
    if owner is None:
        raise no_such_job(ctl, job_id)
    if not principal.may_touch(owner):
        raise PermissionDenied(f"job {job_id} belongs to another user")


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


def _owners(connection: Connection, ids: list[int]) -> dict[int, str]:
    query = select(jobs.c.id, jobs.c.user_name).where(IS_KEPT)
    return {
        row.id: row.user_name
        for chunk in chunks(ids)
        for row in connection.execute(query.where(jobs.c.id.in_(chunk)))
    }
