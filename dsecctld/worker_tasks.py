"""Worker tasks: batch tasks that create sandboxes of their own, which end when they do.

Such a task's token is signed, not stored, and holds for as long as its attempt is the current one.
"""

import asyncio
import hmac
import re

from aiohttp import web
from msgspec.structs import replace

from dsec import api
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.identity import WORKER_TOKEN_PREFIX, Principal, Scope
from dsec.errors import PermissionDenied, Unauthenticated
from dsec.ids import AttemptId
from dsec.scheduler.jobs import on_finish
from dsec.spec import POOL_LABEL, InteractiveSpec

# A route that is not listed is closed to them, so a new one opens nothing.
_ROUTES = {
    (route.method, route.path)
    for route in (
        *(api.CREATE, api.SANDBOXES, api.READY, api.STEER, api.SNAPSHOT),
        *(api.JOB, api.TASK, api.TASKS, api.QUEUE),
        *(api.UPLOADED, api.UPLOAD, api.IMAGE, api.NODES),
    )
}
_ATTEMPT = re.compile(rf"{WORKER_TOKEN_PREFIX}(\d{{1,18}})_(\d{{1,9}})\.(\d{{1,9}})\.", re.ASCII)
_LOOK_AGAIN_S = 60
# A digest fits, and the label stays within its limit.
_POOL_NAME_LENGTH = 128


def variables_of(ctl: Controller, attempt: AttemptId) -> dict[str, str]:
    """By which its `DSecClient()` finds the cluster."""
    url = ",".join(ctl.config.controller.urls) or ctl.tcp_url
    trust = {"DSEC_CA": ctl.ca} if ctl.ca else {}
    return {"DSEC_URL": url, "DSEC_TOKEN": _token(ctl, attempt), **trust}


def identify_worker(ctl: Controller, token: str, http: web.Request) -> Principal:
    found = _ATTEMPT.match(token) if token.isascii() else None
    attempt = found and AttemptId(*map(int, found.groups()))
    if not (attempt and hmac.compare_digest(token, _token(ctl, attempt))):
        raise Unauthenticated("this cluster does not know the token; check DSEC_TOKEN")
    if not _is_current(ctl, attempt):
        raise Unauthenticated("the task that this token was given to has ended")
    resource = http.match_info.route.resource
    if not (resource and (http.method, resource.canonical) in _ROUTES):
        raise PermissionDenied("a worker task's token only creates and drives its own sandboxes")
    job = ctl.jobs[attempt.job_id].header
    return Principal(job.user, frozenset([Scope.JOBS]), None, job.project, worker_task=attempt)


def in_own_pools(worker: AttemptId, request: api.Creation) -> api.Creation:
    """Else it could plant a sandbox in a pool of its user's, and be sent that user's calls."""

    def apart(spec: InteractiveSpec) -> InteractiveSpec:
        if (pool := spec.labels.get(POOL_LABEL)) is None:
            return spec
        return replace(spec, labels=spec.labels | {POOL_LABEL: _own_pool(worker, pool)})

    return replace(request, specs=[apart(spec) for spec in request.specs])


def among_own_pools(worker: AttemptId, query: api.SandboxQuery) -> api.SandboxQuery:
    def apart(label: str) -> str:
        key, _, pool = label.partition("=")
        return f"{key}={_own_pool(worker, pool)}" if key == POOL_LABEL else label

    return replace(query, labels=tuple(map(apart, query.labels)))


def _own_pool(worker: AttemptId, pool: str) -> str:
    return f"{pool[:_POOL_NAME_LENGTH]}/{worker}"


async def end_with_their_workers(ctl: Controller) -> None:
    """It goes by how things stand, so an end just before a restart is not missed."""
    followed: dict[AttemptId, set[int]] = {}

    async def follow(worker: AttemptId) -> None:
        def has_ended() -> bool:
            return not _is_current(ctl, worker)

        while not has_ended():
            await ctl.watchers.wait(worker.job_id, has_ended, _LOOK_AGAIN_S)
            followed[worker] = {job_id for job_id in followed[worker] if job_id in ctl.jobs}
        async with ctl.ending:
            for job_id in followed.pop(worker):
                if job := ctl.cluster.jobs.get(job_id):
                    ctl.journal.record(on_finish(ctl.cluster, job, job.indices))

    for job_id, job in ctl.jobs.items():
        if worker := job.header.terms.worker_task:
            ctl.workers_jobs.put_nowait((worker, job_id))
    async with asyncio.TaskGroup() as group:
        while True:
            worker, job_id = await ctl.workers_jobs.get()
            if worker not in followed:
                followed[worker] = set()
                group.create_task(follow(worker))
            followed[worker].add(job_id)


def _is_current(ctl: Controller, attempt: AttemptId) -> bool:
    placed = ctl.cluster.placed(attempt.job_id, attempt.task_index)
    return placed is not None and placed.id == attempt


def _token(ctl: Controller, attempt: AttemptId) -> str:
    claim = f"{WORKER_TOKEN_PREFIX}{attempt}"
    return f"{claim}.{hmac.digest(ctl.secret, claim.encode(), 'sha256').hex()}"
