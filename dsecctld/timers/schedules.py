"""Adds, lists and removes schedules."""

import asyncio
import time
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace
from sqlalchemy import ColumnElement, Connection, func, select

from dsec.api import Nothing, ScheduleInfo, ScheduleRef, Scheduling, Submission
from dsec.cron import Cron
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.changes import Changes
from dsec.dsecctld.db.database import AnyRow, chunks
from dsec.dsecctld.db.tables import schedule_uploads, scheduled_submissions, schedules
from dsec.dsecctld.idempotency import Receipt, no_receipt
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.images.spaces import Space
from dsec.dsecctld.images.uploads import find_uploads, no_such_upload
from dsec.dsecctld.listing import moment
from dsec.dsecctld.submit import submit
from dsec.dsecctld.timers.firing import arm, disarm
from dsec.errors import InvalidRequest, LimitExceeded, NotFound
from dsec.spec import JobSpec, Row
from dsec.stacks import FOLDER_PREFIX


async def add_schedule(
    ctl: Controller, caller: Caller, request: Scheduling, receipt: Receipt
) -> ScheduleInfo:
    principal, spec = caller.principal, request.submission.spec
    cron = Cron(request.cron, request.time_zone)
    _check_repeatable(spec)
    # Fixed now, so that a change of the user's default project does not move it.
    project = ctl.projects.choose(principal, spec.project)
    # Logins are never stored, so it is checked without them too.
    kept = Submission(spec=replace(spec, project=project), rows=request.submission.rows)
    checked = await submit(ctl, caller, replace(kept, test_only=True), no_receipt)
    now = time.time()
    due_at = cron.next_after(now)
    info = ScheduleInfo(
        schedule_id=None,
        name=spec.name,
        user=principal.user,
        project=project,
        cron=cron.text,
        time_zone=cron.time_zone,
        task_count=checked.task_count,
        created_at=datetime.fromtimestamp(now, UTC),
        next_run_at=datetime.fromtimestamp(due_at, UTC),
    )
    if request.submission.test_only:
        return info
    encoded, folders = await asyncio.to_thread(lambda: (msgspec.json.encode(kept), _folders(kept)))

    def write(connection: Connection) -> int:
        _check_room(connection, principal.user, ctl.config.limits.schedules)
        sent = find_uploads(connection, Space(project, principal.user), folders)
        if missing := folders - sent.keys():
            raise no_such_upload(min(missing))
        schedule_id = _insert(connection, caller, info, encoded, folders)
        Changes(receipts=receipt(replace(info, schedule_id=schedule_id))).write(connection)
        return schedule_id

    async with ctl.catalog.lock:
        ctl.projects.choose(principal, project)  # It may have been removed meanwhile.
        ctl.journal.check_writable()
        schedule_id = await ctl.database.write(write)
    arm(ctl, schedule_id, due_at)
    return replace(info, schedule_id=schedule_id)


async def list_schedules(ctl: Controller, caller: Caller, request: Nothing) -> list[ScheduleInfo]:
    query = schedules.select().order_by(schedules.c.id)
    rows = await ctl.database.read(lambda connection: connection.execute(query).all())
    return [_info(row) for row in rows if _may_touch(ctl, caller, row)]


async def remove_schedule(
    ctl: Controller, caller: Caller, request: ScheduleRef, receipt: Receipt
) -> Nothing:
    schedule_id = request.schedule_id
    query = schedules.select().filter_by(id=schedule_id)
    row = await ctl.database.read(lambda connection: connection.execute(query).first())
    if row is None or not _may_touch(ctl, caller, row):
        raise NotFound(f"you have no schedule {schedule_id}; dctl schedule list shows yours")

    def write(connection: Connection) -> None:
        delete_schedules(connection, schedules.c.id == schedule_id)
        Changes(receipts=receipt(Nothing())).write(connection)

    ctl.journal.check_writable()
    await ctl.database.write(write)
    disarm(ctl, schedule_id)
    return Nothing()


def delete_schedules(connection: Connection, which: ColumnElement[bool]) -> None:
    """An alarm that is left set finds nothing, and is not set again."""
    ids = select(schedules.c.id).where(which)
    for table in (schedule_uploads, scheduled_submissions):
        connection.execute(table.delete().where(table.c.schedule_id.in_(ids)))
    connection.execute(schedules.delete().where(which))


def _check_repeatable(spec: JobSpec) -> None:
    if spec.foreground:
        raise InvalidRequest("a foreground job needs its client, so it can't have a schedule")
    if spec.begin_at is not None:
        raise InvalidRequest("a schedule says when its jobs begin, so --cron takes no --begin")
    if any(dependency.kind != "singleton" for dependency in spec.dependencies.on):
        raise InvalidRequest(
            "a schedule outlasts any one job, so the only --dependency that --cron takes is"
            " singleton"
        )


def _check_room(connection: Connection, user: str, limit: int) -> None:
    count = select(func.count()).where(schedules.c.user_name == user)
    if connection.execute(count).scalar_one() >= limit:
        raise LimitExceeded(
            f"{user} has {limit} schedules, the limit (limits.schedules);"
            " remove some with dctl schedule remove"
        )


def _folders(submission: Submission) -> set[str]:
    """The digests of the uploads that its tasks use."""
    parts: list[JobSpec | Row] = [submission.spec, *submission.rows]
    names = {
        name for part in parts for name in (part.image, part.workspace, *(part.toolkits or ()))
    }
    return {n.removeprefix(FOLDER_PREFIX) for n in names if n and n.startswith(FOLDER_PREFIX)}


def _insert(
    connection: Connection, caller: Caller, info: ScheduleInfo, encoded: bytes, folders: set[str]
) -> int:
    added = schedules.insert().values(
        user_name=info.user,
        token_sha256=caller.token_sha256,
        account=msgspec.msgpack.encode(caller.principal.account),
        project=info.project,
        name=info.name,
        cron=info.cron,
        time_zone=info.time_zone,
        task_count=info.task_count,
        created_at=info.created_at.timestamp(),
        due_at=info.next_run_at.timestamp(),
        error="",
    )
    schedule_id: int = connection.execute(added.returning(schedules.c.id)).scalar_one()
    connection.execute(
        scheduled_submissions.insert(), {"schedule_id": schedule_id, "submission": encoded}
    )
    for chunk in chunks({"schedule_id": schedule_id, "digest": digest} for digest in folders):
        connection.execute(schedule_uploads.insert(), chunk)
    return schedule_id


def _may_touch(ctl: Controller, caller: Caller, row: AnyRow) -> bool:
    return ctl.projects.may_steer(caller.principal, row.user_name, row.project)


def _info(row: AnyRow) -> ScheduleInfo:
    return ScheduleInfo(
        schedule_id=row.id,
        name=row.name,
        user=row.user_name,
        project=row.project,
        cron=row.cron,
        time_zone=row.time_zone,
        task_count=row.task_count,
        created_at=datetime.fromtimestamp(row.created_at, UTC),
        next_run_at=datetime.fromtimestamp(row.due_at, UTC),
        last_job_id=row.last_job_id,
        last_run_at=moment(row.last_run_at),
        error=row.error,
    )
