"""Changes a job that has not ended, for `dctl update`: in all that is asked, or in nothing."""

import asyncio
from dataclasses import replace as replace_fields
from typing import Any

from msgspec import msgpack
from msgspec.structs import asdict, replace
from sqlalchemy import bindparam, select

from dsec import constraints, link
from dsec.api import JobUpdate, Nothing
from dsec.dsecctld import standing
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.tables import definitions
from dsec.dsecctld.dependencies import check_dependencies, find_targets
from dsec.dsecctld.idempotency import Receipt
from dsec.dsecctld.identity import Caller, Principal, check_still_valid
from dsec.dsecctld.jobs import Header, LiveJob, RowLimits
from dsec.dsecctld.projects.view import View
from dsec.dsecctld.room import check_could_run, check_groups_could_run
from dsec.dsecctld.selection import find_job
from dsec.errors import Conflict, InvalidRequest
from dsec.scheduler import cycles
from dsec.scheduler.jobs import on_updated
from dsec.spec import JobSpec
from dsec.states import State

_DEFINITION = select(definitions.c.spec, definitions.c.row_limits).filter_by(
    job_id=bindparam("job")
)
# These decide where a task may run, and with the next two they mean nothing to one that does.
_OF_PLACE = frozenset({"partitions", "constraint", "time_limit_s"})
_OF_START = _OF_PLACE | {"begin_at", "dependencies"}
# The rest is each sandbox's own, or is for its client to decide.
_OF_INTERACTIVE = frozenset({"comment", "qos", "nice", "partitions", "constraint"})


async def update(ctl: Controller, caller: Caller, request: JobUpdate, receipt: Receipt) -> Nothing:
    header = await find_job(ctl, caller.principal, request.job_id)
    changes = _vet(ctl, caller.principal, header, request)
    if request.dependencies:
        await check_dependencies(ctl, caller.principal, request.dependencies)
    # With the lock held and the journal settled, the job stays, and no other update is missed.
    async with ctl.ending:
        await ctl.journal.settle()
        ctl.journal.check_writable()
        if header.id not in ctl.cluster.jobs:
            raise Conflict(f"job {header.id} has ended")
        live = ctl.jobs[header.id]
        row = await ctl.database.read(lambda c: c.execute(_DEFINITION, {"job": header.id}).one())

        def changed() -> tuple[LiveJob, RowLimits | None, bytes]:
            limits = msgpack.decode(row.row_limits, type=RowLimits) if row.row_limits else None
            if limits and request.time_limit_s is not None:
                limits = replace(limits, time_limit_s=[])
            spec = replace(msgpack.decode(row.spec, type=JobSpec), **changes)
            wanted = LiveJob.without_tasks(_changed(live.header, changes), limits, ctl.config)
            return wanted, limits, msgpack.encode(spec)

        wanted, limits, spec = await asyncio.to_thread(changed)
        targets = await find_targets(ctl, [wanted.tasks.dependencies])
        check_still_valid(ctl.tokens, caller)
        ctl.journal.check_writable()
        _check_has_effect(live, changes)
        if not _OF_PLACE.isdisjoint(changes):
            _check_could_run(ctl, wanted.header, limits)
        cycles.check(ctl.cluster, live.tasks, wanted.tasks)
        live.header = wanted.header
        ctl.journal.record_update(live.header, spec, limits)
        _redefine(ctl, header.id)
        ctl.journal.record(on_updated(ctl.cluster, live.tasks, wanted.tasks, targets))
    await ctl.journal.commit(receipt(Nothing()))
    return Nothing()


def _vet(ctl: Controller, principal: Principal, job: Header, request: JobUpdate) -> dict[str, Any]:
    """The new values, by the name that they have in `JobSpec`."""
    changes = {name: value for name, value in asdict(request).items() if value is not None}
    del changes["job_id"]
    if not changes:
        raise InvalidRequest(f"say what to change in job {job.id}")
    if job.terms.interactive and (fixed := changes.keys() - _OF_INTERACTIVE):
        raise InvalidRequest(f"job {job.id} is interactive, so its {_word(min(fixed))} is fixed")
    ctl.projects.choose(principal, job.project)
    if request.name is not None:
        # The name may be part of the path of an output file.
        View.of(ctl.projects, principal).check_enters(job)
        if not request.name:
            raise InvalidRequest("a job's name can't be empty")
    if request.qos is not None:
        changes["qos"] = ctl.projects.choose_qos(job.project, request.qos, ctl.config)
    if request.partitions is not None:
        changes["partitions"] = standing.vet_partitions(request.partitions, ctl.config)
    standing.check_nice(request.nice or 0, principal)
    constraints.check(request.constraint or "")
    return changes


def _changed(job: Header, changes: dict[str, Any]) -> Header:
    terms = replace(job.terms, **{key: value for key, value in changes.items() if key != "name"})
    return replace_fields(job, name=changes.get("name", job.name), terms=terms)


def _check_has_effect(job: LiveJob, changes: dict[str, Any]) -> None:
    placed = job.tasks.placed.values()
    waits = job.tasks.waiting or any(attempt.state is State.PENDING for attempt in placed)
    if not waits and (late := changes.keys() & _OF_START):
        raise Conflict(
            f"no task of job {job.header.id} waits, and one that has started keeps its"
            f" {_word(min(late))}"
        )


def _check_could_run(ctl: Controller, job: Header, limits: RowLimits | None) -> None:
    terms = job.terms
    check_could_run(ctl, job.project, terms, limits)
    if terms.group_size > 1:
        tasks = [terms.variants[terms.variant_of(index)] for index in job.indices]
        check_groups_could_run(ctl, job.project, terms, tasks)


def _word(field: str) -> str:
    return {"time_limit_s": "time limit", "begin_at": "begin time"}.get(field, field)


def _redefine(ctl: Controller, job_id: int) -> None:
    """Each node gets the new definition with its next start."""
    ctl.recent.pop(job_id, None)
    for node in ctl.peers:
        ctl.journal.send(node, link.UndefineJob(job_id=job_id))
