"""Serves what an ended attempt kept: its output and its files. A live one's is on its node."""

from collections.abc import AsyncIterator
from typing import IO

from aiohttp import web
from msgspec import msgpack
from sqlalchemy import Connection, select

from dsec.api import OutputChunk, OutputQuery, TaskRef
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.database import AnyRow
from dsec.dsecctld.db.tables import attempts, tasks
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.projects.view import View
from dsec.dsecctld.selection import find_task
from dsec.dsecctld.task_info import TASK_ROWS
from dsec.dsecctld.tickets import node_url, ticket_for
from dsec.dsecctld.timers.expired import output_expired
from dsec.errors import NotFound
from dsec.ids import AttemptId
from dsec.link import KeptOutput
from dsec.scheduler.model import NO_TRIES, Attempt
from dsec.states import STARTED, State
from dsec.store.interface import Store
from dsec.store.keys import collected_key, output_key
from dsec.store.threads import off_loop
from dsec.units import MIB

CHUNK_BYTES = MIB


async def read_output(ctl: Controller, caller: Caller, query: OutputQuery) -> OutputChunk:
    job = await find_task(ctl, caller.principal, query)
    View.of(ctl.projects, caller.principal).check_enters(job)
    await ctl.watchers.wait(job.id, lambda: _has_output(ctl, caller, query), query.wait_s)
    if running := _running(ctl, query):
        return OutputChunk(
            attempt=running.id.number,
            offset=query.offset,
            data=b"",
            end=False,
            ticket=ticket_for(ctl, caller, running),
        )

    def read(connection: Connection) -> OutputChunk | tuple[int, KeptOutput]:
        ended = (
            select(attempts.c.number, attempts.c[query.stream])
            .filter_by(job_id=job.id, task_index=query.index)
            .where(attempts.c.ended_at.is_not(None))
            .order_by(attempts.c.number.desc())
            .limit(1)
        )
        if query.attempt:
            ended = ended.where(attempts.c.number == query.attempt)
        if row := connection.execute(ended).first():
            if row[1] is None:
                raise output_expired(job.id_of(query.index))
            return row.number, msgpack.decode(row[1], type=KeptOutput)
        task = _task_row(connection, query)
        final = task is not None and task.state != State.PENDING
        if final and query.attempt:
            raise NotFound(f"task {job.id_of(query.index)} has no attempt {query.attempt}")
        return OutputChunk(attempt=0, offset=query.offset, data=b"", end=final)

    await ctl.journal.settle()
    found = await ctl.database.read(read)
    return found if isinstance(found, OutputChunk) else await _chunk(ctl.store, query, *found)


async def read_collected(ctl: Controller, caller: Caller, task: TaskRef) -> web.StreamResponse:
    job = await find_task(ctl, caller.principal, task)
    View.of(ctl.projects, caller.principal).check_enters(job)

    def find_archive(connection: Connection) -> str:
        row = _task_row(connection, task)
        if row is None or not row.collected_files:
            raise NotFound(f"task {job.id_of(task.index)} has no collected files")
        kept = select(attempts.c.stdout.is_not(None)).filter_by(
            job_id=job.id, task_index=task.index, number=row.attempts
        )
        if not connection.scalar(kept):
            raise output_expired(job.id_of(task.index))
        return collected_key(AttemptId(job.id, task.index, row.attempts))

    await ctl.journal.settle()
    key = await ctl.database.read(find_archive)
    return stream_file(await off_loop(lambda: ctl.store.open(key)), "application/x-tar")


def stream_file(file: IO[bytes], content_type: str) -> web.Response:
    async def pieces() -> AsyncIterator[bytes]:
        with file:
            while piece := await off_loop(lambda: file.read(CHUNK_BYTES)):
                yield piece

    return web.Response(body=pieces(), content_type=content_type)


def _task_row(connection: Connection, task: TaskRef) -> AnyRow | None:
    query = TASK_ROWS.where(tasks.c.job_id == task.job_id, tasks.c.task_index == task.index)
    return connection.execute(query).first()


def _running(ctl: Controller, query: OutputQuery) -> Attempt | None:
    attempt = ctl.cluster.placed(query.job_id, query.index)
    if attempt and attempt.state in STARTED and query.attempt in (0, attempt.id.number):
        return attempt
    return None


def _has_output(ctl: Controller, caller: Caller, query: OutputQuery) -> bool:
    """False while waiting would bring an answer with more in it."""
    if running := _running(ctl, query):
        # A caller who can't reach the node gets the output when the attempt ends.
        return bool(node_url(ctl, caller, running))
    job, index = ctl.cluster.jobs.get(query.job_id), query.index
    if job is None or not (index in job.placed or job.waits(index)):
        return not ctl.journal.failure or query.job_id not in ctl.jobs
    return 0 < query.attempt <= job.tries.get(index, NO_TRIES).attempts


async def _chunk(store: Store, query: OutputQuery, number: int, kept: KeptOutput) -> OutputChunk:
    """A chunk never spans the bytes that were dropped."""
    dropped = kept.total_bytes - kept.kept_bytes
    if dropped and query.offset < kept.head_bytes:
        offset, start, stop = query.offset, query.offset, kept.head_bytes
    else:
        offset = max(query.offset, kept.head_bytes + dropped) if dropped else query.offset
        start, stop = offset - dropped, kept.kept_bytes
    size_bytes = max(min(stop - start, CHUNK_BYTES), 0)
    if len(kept.inline) >= kept.kept_bytes or not size_bytes:
        data = kept.inline[start : start + size_bytes]
    else:
        key = output_key(AttemptId(query.job_id, query.index, number), query.stream)
        data = await off_loop(lambda: store.read(key, start, size_bytes))
        if len(data) < size_bytes:
            raise NotFound(f"{key} in the store is shorter than what was kept")
    end = offset + len(data) >= kept.total_bytes
    return OutputChunk(attempt=number, offset=offset, data=data, end=end)
