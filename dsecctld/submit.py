"""Takes a submission. The job is on disk before it is in the queue or acknowledged."""

import asyncio
import time
from collections.abc import Mapping

from msgspec import msgpack
from sqlalchemy import Connection

from dsec.api import Submission, Submitted
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db import tables
from dsec.dsecctld.db.changes import Changes
from dsec.dsecctld.db.database import chunks
from dsec.dsecctld.idempotency import Receipt
from dsec.dsecctld.identity import Caller, Principal
from dsec.dsecctld.jobs import Header, LiveJob
from dsec.dsecctld.vetting import Vetted, vet
from dsec.errors import InvalidRequest, LimitExceeded
from dsec.indices import IndexSet
from dsec.scheduler.jobs import on_submitted
from dsec.scheduler.model import Needs, Node
from dsec.spec import DEFAULT_PROJECT, Row
from dsec.units import format_size

_ADD_JOB = tables.jobs.insert().returning(tables.jobs.c.id)
_ADD_DEFINITION = tables.definitions.insert()
_ADD_ROWS = tables.manifest_rows.insert()


async def submit(
    ctl: Controller, caller: Caller, submission: Submission, receipt: Receipt
) -> Submitted:
    vetted = await asyncio.to_thread(vet, submission, caller.principal, ctl.config, ctl.home.path)
    task_count = len(vetted.indices)
    needs = vetted.terms.needs._replace(memory_bytes=vetted.most_memory_bytes)
    _check_some_node_could(ctl.cluster.nodes, needs)
    check_queue_has_room(ctl, jobs=1, tasks=task_count)
    if submission.test_only:
        return Submitted(job_id=None, task_count=task_count)
    ctl.journal.check_writable()

    def write(connection: Connection) -> LiveJob:
        header = _insert(connection, caller.principal, vetted, submission.rows)
        reply = Submitted(job_id=header.id, task_count=task_count)
        Changes(receipts=receipt(reply)).write(connection)
        return LiveJob.without_tasks(header, vetted.row_limits)

    ctl.arriving.append(task_count)
    try:
        job = await ctl.database.write(write)
    finally:
        ctl.arriving.remove(task_count)
    if vetted.spec.hold:
        job.tasks.held = vetted.indices | IndexSet()
    else:
        job.tasks.ready = vetted.indices | IndexSet()
    ctl.jobs[job.header.id] = job
    on_submitted(ctl.cluster, job.tasks)
    ctl.journal.record()
    return Submitted(job_id=job.header.id, task_count=task_count)


def check_queue_has_room(ctl: Controller, *, jobs: int, tasks: int) -> None:
    limits = ctl.config.limits
    for what, queued, more, limit in (
        ("jobs", len(ctl.cluster.jobs) + len(ctl.arriving), jobs, limits.queued_jobs),
        ("tasks", ctl.cluster.unfinished + sum(ctl.arriving), tasks, limits.queued_tasks),
    ):
        if more and queued + more > limit:
            raise LimitExceeded(
                f"the queue holds {queued:,} {what}, and {more:,} more would pass its limit of"
                f" {limit:,} (limits.queued_{what}); wait for some to end"
            )


def _check_some_node_could(nodes: Mapping[str, Node], needs: Needs) -> None:
    """Nodes that are down or drained count, since they may return. So may a cluster's first."""
    if unknown := (needs.nodelist | needs.exclude) - nodes.keys():
        raise InvalidRequest(f"there is no node {min(unknown)!r}; dinfo lists them")
    if not nodes:
        return
    offers = [node.offer for name, node in nodes.items() if needs.allows(name, node.offer)]
    if any(map(needs.fits, offers)):
        return
    if offers:
        best = max(
            offers,
            key=lambda offer: (
                min(offer.cpu_millis / needs.cpu_millis, offer.memory_bytes / needs.memory_bytes),
                offer.cpu_millis,
                offer.memory_bytes,
            ),
        )
        raise InvalidRequest(
            f"no node could ever run a task of {_size(needs.cpu_millis, needs.memory_bytes)};"
            f" the largest that would fit is {_size(best.cpu_millis, best.memory_bytes)}"
        )
    anyone = needs._replace(host_uid=None)
    if any(anyone.allows(name, node.offer) for name, node in nodes.items()):
        raise InvalidRequest(
            f"no node could ever touch the host's files as uid {needs.host_uid}, since they run as"
            " another user; submit a sealed job without binds or output files"
        )
    raise InvalidRequest(
        f"no node could ever run this: none that it may use has the {needs.backend} backend"
        if needs.nodelist - needs.exclude or (not needs.nodelist and nodes.keys() - needs.exclude)
        else "no node could ever run this: it excludes every node that it could use"
    )


def _size(cpu_millis: int, memory_bytes: int) -> str:
    cpus = "1 CPU" if cpu_millis == 1000 else f"{cpu_millis / 1000:g} CPUs"
    return f"{cpus} and {format_size(memory_bytes)} of memory"


def _insert(connection: Connection, owner: Principal, job: Vetted, rows: list[Row]) -> Header:
    now, indices = time.time(), str(job.indices)
    job_id = connection.execute(
        _ADD_JOB,
        {
            "user_name": owner.user,
            "project": DEFAULT_PROJECT,
            "name": job.spec.name,
            "submitted_at": now,
            "indices": indices,
            "held": indices if job.spec.hold else "",
            "terms": msgpack.encode(job.terms),
        },
    ).scalar_one()
    connection.execute(
        _ADD_DEFINITION,
        {
            "job_id": job_id,
            "row_limits": msgpack.encode(job.row_limits) if job.row_limits else None,
            "manifest_columns": msgpack.encode(job.manifest_columns),
            "account": msgpack.encode(owner.account),
            "stack": msgpack.encode(job.stack),
            "spec": msgpack.encode(job.spec),
        },
    )
    for chunk in chunks(zip(job.indices, rows, strict=False)):
        connection.execute(
            _ADD_ROWS,
            [{"job_id": job_id, "task_index": i, "data": memoryview(row.data)} for i, row in chunk],
        )
    return Header(job_id, owner.user, DEFAULT_PROJECT, job.spec.name, now, job.indices, job.terms)
