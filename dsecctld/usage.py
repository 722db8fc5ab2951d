"""Keeps on disk what each user has used, so that a restart does not even out fair share."""

import asyncio
import time
from contextlib import suppress

from sqlalchemy import Connection

from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.database import chunks
from dsec.dsecctld.db.tables import usage
from dsec.errors import StorageFailed
from dsec.scheduler.accounts import Used
from dsec.scheduler.cluster import Cluster

# A kill forgets what was used since the last save: this long, and 1% of a half-life at most.
_INTERVAL_S = 60


def restore_usage(connection: Connection, cluster: Cluster) -> None:
    if rows := connection.execute(usage.select()).all():
        used = [Used(row.project, row.user_name, row.cpu_s) for row in rows]
        cluster.accounts.restore(used, rows[0].saved_at)


async def keep_usage(ctl: Controller) -> None:
    interval_s = min(_INTERVAL_S, ctl.config.priority.half_life_s / 100)
    try:
        while True:
            await asyncio.sleep(interval_s)
            await _save(ctl)
    finally:
        await _save(ctl)


async def _save(ctl: Controller) -> None:
    now = time.time()
    rows = [
        {"project": used.project, "user_name": used.user, "cpu_s": used.cpu_s, "saved_at": now}
        for used in ctl.cluster.accounts.saved(now)
    ]

    def write(connection: Connection) -> None:
        connection.execute(usage.delete())
        for chunk in chunks(rows):
            connection.execute(usage.insert(), chunk)

    with suppress(StorageFailed):  # The journal reports a full disk, and the next save has it all.
        await ctl.database.write(write)
