"""Checks what a job depends on, and finds those jobs for the scheduler even if they have ended."""

from collections.abc import Iterable

from dsec.dsecctld.controller import Controller
from dsec.dsecctld.identity import Principal
from dsec.dsecctld.selection import find_jobs
from dsec.dsecctld.stored import load_jobs_by_id, target_ids
from dsec.errors import InvalidRequest, NotFound, PermissionDenied
from dsec.ids import task_id
from dsec.scheduler.model import Job
from dsec.spec import Dependencies


async def check_dependencies(
    ctl: Controller, principal: Principal, dependencies: Dependencies
) -> None:
    for each in dependencies.on:
        if each.kind == "singleton" and (each.job_id or each.index is not None):
            raise InvalidRequest("the dependency singleton names no job")
        if each.delay_s and each.kind != "after":
            raise InvalidRequest(f"only the dependency `after` takes a delay, not {each.kind}")
    try:
        found = await find_jobs(ctl, principal, target_ids([dependencies]))
    except (NotFound, PermissionDenied) as error:
        raise type(error)(f"the dependency can't be met: {error}") from None
    for each in dependencies.on:
        if each.index is not None and each.index not in found[each.job_id].indices:
            task = task_id(each.job_id, each.index)
            raise NotFound(f"the dependency can't be met: there is no task {task}")


async def find_targets(ctl: Controller, dependencies: Iterable[Dependencies]) -> list[Job]:
    """Hold `ctl.ending` until the scheduler has them, so that none ends or is retried unseen."""
    ids = target_ids(dependencies)
    found = [ctl.jobs[job_id] for job_id in ids if job_id in ctl.jobs]
    if ended := [job_id for job_id in ids if job_id not in ctl.jobs]:
        loaded = await ctl.database.read(lambda c: load_jobs_by_id(c, ended, ctl.config))
        found += loaded.values()
    return [job.tasks for job in found]
