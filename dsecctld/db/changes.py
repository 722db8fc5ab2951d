"""The changes to rows that one commit makes, gathered so that each kind is one statement."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import msgpack
from sqlalchemy import Connection, Executable, bindparam, select, text

from dsec.dsecctld.db import tables
from dsec.dsecctld.db.bulk import bulk_update, bulk_upsert, upsert
from dsec.dsecctld.db.database import Values, chunks
from dsec.dsecctld.images.spaces import Space
from dsec.ids import AttemptId
from dsec.indices import IndexSet
from dsec.spec import Stack
from dsec.stacks import Kind, Packed
from dsec.states import State

# A retry comes within minutes. At 1,000 requests a second, a receipt lasts for a quarter hour.
KEPT_RECEIPTS = 1_000_000


class WaitingEnd(NamedTuple):
    """Tasks that end with no attempt under way."""

    job_id: int
    indices: IndexSet
    state: State
    reason: str | None
    first_sequence: int
    at: float


class TaskSnapshot(NamedTuple):
    """Of a task that has completed."""

    attempt: AttemptId
    space: Space
    task: str
    packed: Packed

    def name_row(self, connection: Connection) -> Values:
        name = connection.execute(_SNAPSHOT_NAME, attempt_key(self.attempt)).scalar_one()
        return snapshot_row(self.space, name, "image", self.task, self.packed)


_ATTEMPT = (
    (tables.attempts.c.job_id == bindparam("job"))
    & (tables.attempts.c.task_index == bindparam("task"))
    & (tables.attempts.c.number == bindparam("attempt"))
)
_ADD_JOB = tables.jobs.insert()
_ADD_DEFINITION = tables.definitions.insert()
_ADD_SPEC = tables.interactive_specs.insert()
_SET_KEY = bulk_upsert(
    tables.sandbox_keys,
    "user_name project key job_id task_index task_id",
    updated="job_id task_index task_id",
)
_OPEN = "node incarnation partition_name time_limit_s stopping started_at"
_PLACE = bulk_upsert(tables.attempts, f"job_id task_index number {_OPEN}", updated=_OPEN)
_PROGRESS = bulk_update(tables.attempts, "stopping started_at")
_WITHDRAW = tables.attempts.delete().where(_ATTEMPT)
_CONCLUDE = bulk_update(
    tables.attempts,
    "state reason exit_code started_at ended_at cpu_seconds max_memory_bytes collected_files"
    " result stdout stderr denials",
)
_TASK = "state sequence final_attempt exit_code ended_at attempts failures losses"
_SET_TASK = bulk_upsert(tables.tasks, f"job_id task_index {_TASK}", updated=_TASK)
# The database makes the rows of a whole run, since all other commits wait meanwhile.
_END_WAITING = text(
    "INSERT INTO tasks"
    " (job_id, task_index, state, reason, sequence, ended_at, attempts, failures, losses)"
    " WITH RECURSIVE run (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM run WHERE n + 1 < :count)"
    " SELECT :job, :start + n, :state, :reason, :sequence + n, :at, 0, 0, 0 FROM run"
    " WHERE true ON CONFLICT (job_id, task_index) DO UPDATE"
    " SET state = excluded.state, reason = excluded.reason,"
    " sequence = excluded.sequence, ended_at = excluded.ended_at"
)
_REVIVE = text(
    f"UPDATE tasks SET state = '{State.PENDING}', failures = 0, losses = 0,"
    " final_attempt = NULL, reason = NULL, exit_code = NULL, ended_at = NULL"
    " WHERE job_id = :job AND task_index >= :start AND task_index < :stop"
)
_SET_JOB = tables.jobs.update().where(tables.jobs.c.id == bindparam("job"))
_SET_DEFINITION = tables.definitions.update().where(tables.definitions.c.job_id == bindparam("job"))
_NODE = "offer unix_url tcp_url drain_reason"
_SET_NODE = upsert(tables.nodes, f"name {_NODE}", updated=_NODE)
SET_PIN = upsert(tables.job_stacks, "job_id number ready pin", updated="ready pin")
_SNAPSHOT_NAME = select(tables.task_snapshots.c.name).filter_by(
    job_id=bindparam("job"), task_index=bindparam("task")
)
_NAME = "user_name shared_from kind source stack created_at task by_itself dropped expires_at"
_SET_NAME = upsert(tables.names, f"name project owner {_NAME}", updated=_NAME)
_DROP_IMPORT = text(
    "DELETE FROM imports WHERE name = :name AND project = :project"
    " AND (owner = :owner OR user_name = :user_name)"
)
_DROP_PRIVATE_NAME = text(
    "DELETE FROM names WHERE name = :name AND project = :project"
    " AND owner = :user_name AND owner != :owner"
)
_ADD_RECEIPT = tables.receipts.insert()
_DROP_OLD_RECEIPTS = text("DELETE FROM receipts WHERE id <= (SELECT max(id) FROM receipts) - :kept")


@dataclass(slots=True)
class Changes:
    """Written in the order of the fields, which is the only order in which one task meets them.

    For that, tasks are revived only once their ends have been committed.
    """

    jobs: list[Values] = field(default_factory=list)
    definitions: list[Values] = field(default_factory=list)
    specs: list[Values] = field(default_factory=list)
    pins: list[Values] = field(default_factory=list)
    keys: list[Values] = field(default_factory=list)
    updated_jobs: list[Values] = field(default_factory=list)
    updated_definitions: list[Values] = field(default_factory=list)
    revived: list[tuple[int, IndexSet]] = field(default_factory=list)
    # Of attempts that an earlier commit has placed.
    progress: dict[AttemptId, Values] = field(default_factory=dict)
    # None for one that was withdrawn.
    attempts: dict[AttemptId, Values | None] = field(default_factory=dict)
    outcomes: list[Values] = field(default_factory=list)
    tasks: list[Values] = field(default_factory=list)
    snapshots: list[TaskSnapshot] = field(default_factory=list)
    waiting_ends: list[WaitingEnd] = field(default_factory=list)
    holds: dict[int, Values] = field(default_factory=dict)
    # None for a job that is unfinished again.
    job_ends: dict[int, float | None] = field(default_factory=dict)
    nodes: dict[str, Values] = field(default_factory=dict)
    receipts: list[Values] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(getattr(self, name) for name in self.__slots__)

    def write(self, connection: Connection) -> None:
        def execute(statement: Executable, rows: Iterable[Values]) -> None:
            for chunk in chunks(rows):
                connection.execute(statement, chunk)

        execute(_ADD_JOB, self.jobs)
        execute(_ADD_DEFINITION, self.definitions)
        execute(_ADD_SPEC, self.specs)
        execute(SET_PIN, self.pins)
        _SET_KEY.write(connection, self.keys)
        execute(_SET_JOB, self.updated_jobs)
        execute(_SET_DEFINITION, self.updated_definitions)
        execute(_REVIVE, self._revived_runs())
        _PROGRESS.write(connection, list(self.progress.values()))
        _PLACE.write(connection, list(filter(None, self.attempts.values())))
        execute(_WITHDRAW, (attempt_key(key) for key, row in self.attempts.items() if not row))
        _CONCLUDE.write(connection, self.outcomes)
        _SET_TASK.write(connection, self.tasks)
        set_names(connection, [snapshot.name_row(connection) for snapshot in self.snapshots])
        execute(_END_WAITING, self._ended_runs())
        execute(_SET_JOB, ({"job": job, **holds} for job, holds in self.holds.items()))
        execute(_SET_JOB, ({"job": job, "ended_at": at} for job, at in self.job_ends.items()))
        execute(_SET_NODE, self.nodes.values())
        if self.receipts:
            execute(_ADD_RECEIPT, self.receipts)
            connection.execute(_DROP_OLD_RECEIPTS, {"kept": KEPT_RECEIPTS})

    def _revived_runs(self) -> Iterator[Values]:
        for job_id, indices in self.revived:
            for run in indices.runs():
                yield {"job": job_id, "start": run.start, "stop": run.stop}

    def _ended_runs(self) -> Iterator[Values]:
        for job_id, indices, state, reason, sequence, at in self.waiting_ends:
            for run in indices.runs():
                yield {
                    "job": job_id,
                    "start": run.start,
                    "count": len(run),
                    "state": state.value,
                    "reason": reason,
                    "sequence": sequence,
                    "at": at,
                }
                sequence += len(run)


def attempt_key(attempt: AttemptId) -> Values:
    return {"job": attempt.job_id, "task": attempt.task_index, "attempt": attempt.number}


def name_row(space: Space, name: str, kind: Kind, source: str, stack: Stack) -> Values:
    return {
        "name": name,
        **space.key,
        "user_name": space.user,
        "shared_from": None,
        "kind": kind,
        "source": source,
        "stack": msgpack.encode(stack),
        "created_at": time.time(),
        "task": None,
        "by_itself": False,
        "dropped": None,
        "expires_at": None,
    }


def snapshot_row(space: Space, name: str, kind: Kind, task: str, packed: Packed) -> Values:
    row = name_row(space, name, kind, "snapshot", packed.stack)
    return row | {"task": task, "dropped": msgpack.encode(packed.dropped)}


def set_names(connection: Connection, rows: list[Values]) -> None:
    """An import that was asked for earlier no longer gives these names when it ends.

    A public name replaces its giver's private one, which would hide it from them.
    """
    for chunk in chunks(rows):
        connection.execute(_SET_NAME, chunk)
        connection.execute(_DROP_IMPORT, chunk)
        connection.execute(_DROP_PRIVATE_NAME, chunk)
