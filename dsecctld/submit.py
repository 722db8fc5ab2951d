"""Takes a submission. The job is on disk before it is in the queue or acknowledged."""

import asyncio
import time
from collections.abc import Callable
from contextlib import nullcontext

from msgspec import msgpack
from msgspec.structs import replace
from sqlalchemy import Connection

from dsec.api import Submission, Submitted
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db import tables
from dsec.dsecctld.db.changes import Changes
from dsec.dsecctld.db.database import chunks
from dsec.dsecctld.dependencies import check_dependencies, find_targets
from dsec.dsecctld.idempotency import Receipt
from dsec.dsecctld.identity import Caller, Principal, check_still_valid
from dsec.dsecctld.images.pinning import pinning
from dsec.dsecctld.images.pins import Pin
from dsec.dsecctld.images.snapshots import check_task_snapshots
from dsec.dsecctld.images.spaces import Space
from dsec.dsecctld.images.waiting import admit
from dsec.dsecctld.jobs import Header, LiveJob
from dsec.dsecctld.room import check_could_run, check_queue_has_room
from dsec.dsecctld.vetting import Vetted, vet
from dsec.errors import DSecError, StorageFailed
from dsec.indices import IndexSet
from dsec.scheduler.jobs import on_submitted
from dsec.spec import Row

_ADD_ROWS = tables.manifest_rows.insert()
_ADD_SNAPSHOTS = tables.task_snapshots.insert()

# Writes more in the transaction that holds the job with this id.
Also = Callable[[Connection, int], None]


async def submit(
    ctl: Controller,
    caller: Caller,
    submission: Submission,
    receipt: Receipt,
    *,
    also: Also | None = None,
) -> Submitted:
    project = ctl.projects.choose(caller.principal, submission.spec.project)
    qos = ctl.projects.choose_qos(project, submission.spec.qos, ctl.config)
    submission = replace(submission, spec=replace(submission.spec, project=project, qos=qos))
    vetted = await asyncio.to_thread(vet, submission, caller.principal, ctl.config, ctl.home.path)
    task_count = len(vetted.indices)
    check_could_run(ctl, project, vetted.terms, vetted.row_limits)
    if dependencies := vetted.spec.dependencies.on:
        await check_dependencies(ctl, caller.principal, vetted.spec.dependencies)
    check_queue_has_room(ctl, jobs=1, tasks=task_count)
    user, test_only = caller.principal.user, submission.test_only
    if vetted.snapshots:
        await check_task_snapshots(ctl, Space(project, user), vetted.snapshots)
    async with pinning(
        ctl, user, {project: vetted.stacks}, submission.credentials, test_only=test_only
    ) as found:
        pins = _pins([found[project][names] for names in vetted.stacks])
        if test_only:
            return Submitted(job_id=None, task_count=task_count)
        async with ctl.ending if dependencies else nullcontext():
            return await _enqueue(ctl, caller, vetted, pins, submission.rows, receipt, also)


def _pins(found: list[Pin | DSecError]) -> list[Pin]:
    """A stack that can't be had ends only its own tasks, unless no task would be left."""
    errors = [pin for pin in found if isinstance(pin, DSecError)]
    if errors and len(errors) == len(found):
        raise errors[0]
    return [pin if isinstance(pin, Pin) else Pin(error=str(pin)) for pin in found]


async def _enqueue(
    ctl: Controller,
    caller: Caller,
    vetted: Vetted,
    pins: list[Pin],
    rows: list[Row],
    receipt: Receipt,
    also: Also | None,
) -> Submitted:
    task_count = len(vetted.indices)
    targets = await find_targets(ctl, [vetted.spec.dependencies])
    # Pinning may have taken long.
    check_queue_has_room(ctl, jobs=1, tasks=task_count)
    check_still_valid(ctl.tokens, caller)
    project = ctl.projects.choose(caller.principal, vetted.spec.project)
    ctl.journal.check_writable()
    ctl.last_job_id += 1
    header = Header(
        id=ctl.last_job_id,
        user=caller.principal.user,
        project=project,
        name=vetted.spec.name,
        submitted_at=time.time(),
        indices=vetted.indices,
        terms=vetted.terms,
    )

    def write(connection: Connection) -> LiveJob:
        _insert(connection, header, caller.principal, vetted, pins, rows)
        reply = Submitted(job_id=header.id, task_count=task_count)
        Changes(receipts=receipt(reply)).write(connection)
        if also:
            also(connection, header.id)
        job = LiveJob.without_tasks(header, vetted.row_limits, ctl.config)
        job.note_pins(dict(enumerate(pins)))
        return job

    ctl.arriving.append(task_count)
    try:
        job = await ctl.database.write(write)
    except StorageFailed:
        if ctl.last_job_id == header.id:
            ctl.last_job_id -= 1
        raise
    finally:
        ctl.arriving.remove(task_count)
    if vetted.spec.hold:
        job.tasks.held = vetted.indices | IndexSet()
    else:
        job.tasks.ready = vetted.indices | IndexSet()
    ctl.jobs[job.header.id] = job
    on_submitted(ctl.cluster, job.tasks, ended=targets)
    admit(ctl, job, dict(enumerate(pins)), vetted.indices)
    ctl.journal.record()
    return Submitted(job_id=job.header.id, task_count=task_count)


def _insert(
    connection: Connection,
    header: Header,
    owner: Principal,
    job: Vetted,
    pins: list[Pin],
    rows: list[Row],
) -> None:
    changes = header.rows(job.spec, owner.account, pins)
    changes.definitions[0].update(
        row_limits=msgpack.encode(job.row_limits) if job.row_limits else None,
        manifest_columns=msgpack.encode(job.manifest_columns),
    )
    changes.write(connection)
    for chunk in chunks(zip(job.indices, rows, strict=False)):
        connection.execute(
            _ADD_ROWS,
            [
                {"job_id": header.id, "task_index": index, "data": memoryview(row.data)}
                for index, row in chunk
            ],
        )
    for named in chunks(zip(job.indices, job.snapshots, strict=False)):
        connection.execute(
            _ADD_SNAPSHOTS,
            [{"job_id": header.id, "task_index": index, "name": name} for index, name in named],
        )
