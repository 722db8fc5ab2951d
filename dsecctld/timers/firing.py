"""Submits a schedule's job when it is due, with the rights that its user has then.

The job and the schedule's next time are one transaction, so no kill doubles or loses a firing.
"""

import asyncio
import logging
import time
from functools import partial

import msgspec
from sqlalchemy import Connection, select

from dsec.api import Submission
from dsec.cron import Cron
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.database import AnyRow
from dsec.dsecctld.db.tables import scheduled_submissions, schedules
from dsec.dsecctld.idempotency import no_receipt
from dsec.dsecctld.identity import Caller, Principal, holder, listed_account, unix_principal
from dsec.dsecctld.submit import submit
from dsec.errors import DSecError, PermissionDenied, StorageFailed, Unauthenticated, Unavailable
from dsec.spec import Account

log = logging.getLogger(__name__)


class _Superseded(Exception):
    """The schedule was removed, or has fired, since it was read."""


def arm(ctl: Controller, schedule_id: int, due_at: float) -> None:
    ctl.clock.set(_alarm(schedule_id), due_at, partial(_fire, ctl, schedule_id))


def disarm(ctl: Controller, schedule_id: int) -> None:
    ctl.clock.cancel(_alarm(schedule_id))


def _alarm(schedule_id: int) -> str:
    return f"schedule {schedule_id}"


async def _fire(ctl: Controller, schedule_id: int) -> float | None:
    async with ctl.clock.firing:
        query = select(schedules, scheduled_submissions.c.submission).join(scheduled_submissions)
        query = query.where(schedules.c.id == schedule_id)
        row = await ctl.database.read(lambda connection: connection.execute(query).first())
        if row is None:
            return None
        if row.due_at > (now := time.time()):  # The clock has just been set back.
            return float(row.due_at)
        # From now, so that however many firings were missed, this one makes up for all.
        due_at = Cron(row.cron, row.time_zone).next_after(now)
        try:
            await _submit_or_skip(ctl, row, due_at)
        except _Superseded:
            return None
        return due_at


async def _submit_or_skip(ctl: Controller, row: AnyRow, due_at: float) -> None:
    def advance(connection: Connection, **outcome: object) -> None:
        unchanged = schedules.update().filter_by(id=row.id, due_at=row.due_at)
        if not connection.execute(unchanged.values(due_at=due_at, **outcome)).rowcount:
            raise _Superseded

    def record(connection: Connection, job_id: int) -> None:
        advance(connection, last_job_id=job_id, last_run_at=time.time(), error="")

    if row.last_job_id in ctl.jobs:
        why = f"skipped, since job {row.last_job_id} had not ended"
    else:
        try:
            principal = await _principal(ctl, row)
            submission = await asyncio.to_thread(
                msgspec.json.decode, row.submission, type=Submission
            )
            caller = Caller(principal, False, "", False, row.token_sha256)
            submitted = await submit(ctl, caller, submission, no_receipt, also=record)
        except StorageFailed:
            raise  # It stays due.
        except Unavailable as error:  # So does this, since a registry or the store may come back.
            noted = schedules.update().filter_by(id=row.id).values(error=str(error))
            await ctl.database.write(lambda connection: connection.execute(noted))
            raise
        except DSecError as error:
            why = str(error)
        else:
            log.info("schedule %d submitted job %s", row.id, submitted.job_id)
            return
    log.info("schedule %d submitted nothing: %r", row.id, why)
    await ctl.database.write(partial(advance, error=why))


async def _principal(ctl: Controller, row: AnyRow) -> Principal:
    if row.token_sha256:
        try:
            return holder(ctl.tokens, row.token_sha256)
        except Unauthenticated:
            raise Unauthenticated(
                "the token that it was added with has expired or been revoked;"
                " remove it, and add it again"
            ) from None
    then = msgspec.msgpack.decode(row.account, type=Account)
    # A uid that the host never listed has no groups but those that it came with.
    principal = unix_principal(then.uid, await asyncio.to_thread(listed_account, then.uid) or then)
    if principal.user != row.user_name:
        raise PermissionDenied(f"{row.user_name} no longer has the Unix account {then.uid}")
    return principal
