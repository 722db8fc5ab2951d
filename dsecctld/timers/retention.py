"""Deletes the output, and then the history, of jobs that ended long enough ago.

All other commits wait for each of its transactions, so those are small. A kill between two leaves
work that the next pass finds.
"""

import logging
import time
from collections.abc import AsyncIterator
from functools import partial

from sqlalchemy import ColumnElement, Connection, Table, exists, select, text, tuple_

from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.changes import attempt_key
from dsec.dsecctld.db.database import AnyRow
from dsec.dsecctld.db.tables import attempts, jobs, metadata, sandbox_keys
from dsec.dsecctld.timers.chores import done_until, mark_done
from dsec.errors import Unavailable
from dsec.ids import AttemptId
from dsec.store.interface import Store
from dsec.store.keys import collected_key, job_area, output_key
from dsec.store.threads import off_loop

# Each takes the writer some 5 to 20 ms.
BATCH_JOBS = 200
BATCH_ROWS = 1000
RETRY_S = 60
_MAX_PAUSE_S = 3600
_OUTPUT = "output"

_ATTEMPT = tuple(attempts.c["job_id", "task_index", "number"])
# A key finds its sandbox even after that has ended, which keeps a rollout from running twice.
_HAS_NO_KEY = ~exists().where(sandbox_keys.c.job_id == jobs.c.id)
_EXPIRE = text(
    "UPDATE attempts SET stdout = NULL, stderr = NULL"
    " WHERE job_id = :job AND task_index = :task AND number = :attempt"
)
_OF_JOBS = [
    table
    for table in reversed(metadata.sorted_tables)
    if any(key.references(jobs) for key in table.foreign_keys)
]

log = logging.getLogger(__name__)


async def apply_retention(ctl: Controller) -> float:
    """Returns the time of the next pass."""
    history_s, output_s = ctl.config.retention.history_s, ctl.config.retention.output_s
    now = time.time()
    # The output of a job that a key keeps goes no later than its history would have.
    shortest_s = min(filter(None, (history_s, output_s)))
    try:
        if history_s:
            await _delete_history(ctl, now - history_s)
        await _delete_output(ctl, now - shortest_s)
    except Unavailable as error:
        log.warning("retention is put off: %s", error)
        return time.time() + RETRY_S
    return time.time() + min(shortest_s, _MAX_PAUSE_S)


async def _ended_jobs(
    ctl: Controller, since: float, until: float, *conditions: ColumnElement[bool]
) -> AsyncIterator[list[AnyRow]]:
    """Batches of them, in the order that they ended."""
    order = jobs.c.ended_at, jobs.c.id
    query = select(*order).where(jobs.c.ended_at <= until, *conditions).order_by(*order)

    def read(after: tuple[float, int], connection: Connection) -> list[AnyRow]:
        return list(connection.execute(query.where(tuple_(*order) > after).limit(BATCH_JOBS)))

    after = since, 0
    while batch := await ctl.database.read(partial(read, after)):
        yield batch
        after = batch[-1].ended_at, batch[-1].id


async def _delete_history(ctl: Controller, until: float) -> None:
    count = 0
    async for batch in _ended_jobs(ctl, 0, until, _HAS_NO_KEY):
        async with ctl.ending:  # So that none is being retried, or given a dependent.
            awaited = ctl.cluster.targets
            idle = [job.id for job in batch if job.id not in ctl.jobs and job.id not in awaited]
            ids = await ctl.database.write(partial(_hide, idle, until))
        await off_loop(partial(_delete_areas, ctl.store, ids), None)
        while not await ctl.database.write(partial(_delete_some_rows, ids)):
            pass
        count += len(ids)
    if count:
        log.info("deleted the history of %d jobs", count)


def _hide(ids: list[int], until: float, connection: Connection) -> list[int]:
    """No request finds a job without indices, so none sees one that is half deleted."""
    hidden = jobs.update().where(jobs.c.id.in_(ids), jobs.c.ended_at <= until).values(indices="")
    return list(connection.scalars(hidden.returning(jobs.c.id)))


def _delete_areas(store: Store, ids: list[int]) -> None:
    for job_id in ids:
        store.delete_folder(job_area(job_id))


def _delete_some_rows(ids: list[int], connection: Connection) -> bool:
    """True once the jobs are gone."""
    allowed = BATCH_ROWS
    for table in _OF_JOBS:
        if not (allowed := allowed - _delete_from(table, ids, allowed, connection)):
            return False
    connection.execute(jobs.delete().where(jobs.c.id.in_(ids)))
    return True


def _delete_from(table: Table, ids: list[int], most: int, connection: Connection) -> int:
    key = table.primary_key.columns
    some = select(*key).where(table.c.job_id.in_(ids)).limit(most)
    return connection.execute(table.delete().where(tuple_(*key).in_(some))).rowcount


async def _delete_output(ctl: Controller, until: float) -> None:
    since = min(await done_until(ctl, _OUTPUT) or 0, until)
    async for batch in _ended_jobs(ctl, since, until):
        ids = [job.id for job in batch]
        after = AttemptId(0, 0, 0)
        while found := await ctl.database.read(partial(_attempts_with_output, ids, after, until)):
            await off_loop(partial(_delete_files, ctl.store, found), None)
            await ctl.database.write(partial(_mark_expired, found))
            after = found[-1]
        await mark_done(ctl, _OUTPUT, batch[-1].ended_at)


def _attempts_with_output(
    ids: list[int], after: AttemptId, until: float, connection: Connection
) -> list[AttemptId]:
    # One that has been retried since is left for when it has ended again.
    still = select(jobs.c.id).where(jobs.c.id.in_(ids), jobs.c.ended_at <= until)
    found: list[AttemptId] = []
    query = select(*_ATTEMPT).where(attempts.c.stdout.is_not(None)).order_by(*_ATTEMPT)
    for job_id in connection.scalars(still.where(jobs.c.id >= after.job_id).order_by(jobs.c.id)):
        rest = query.where(attempts.c.job_id == job_id).limit(BATCH_ROWS - len(found))
        if job_id == after.job_id:
            rest = rest.where(attempts.c.task_index >= after.task_index)
        found += (AttemptId(*row) for row in connection.execute(rest))
        if len(found) == BATCH_ROWS:
            break
    return found


def _delete_files(store: Store, found: list[AttemptId]) -> None:
    keys = [collected_key(attempt) for attempt in found]
    for attempt in found:
        keys += output_key(attempt, "stdout"), output_key(attempt, "stderr")
    store.delete(*keys)


def _mark_expired(found: list[AttemptId], connection: Connection) -> None:
    connection.execute(_EXPIRE, [attempt_key(attempt) for attempt in found])
