"""Sets every alarm when the controller starts."""

import logging
import time
from functools import partial

from sqlalchemy import select

from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.tables import schedules
from dsec.dsecctld.images.gc import collect
from dsec.dsecctld.timers.chores import done_until, mark_done
from dsec.dsecctld.timers.firing import arm
from dsec.dsecctld.timers.retention import apply_retention
from dsec.units import format_size

_GC = "gc"

log = logging.getLogger(__name__)


async def run_timers(ctl: Controller) -> None:
    query = select(schedules.c.id, schedules.c.due_at)
    for schedule_id, due_at in await ctl.database.read(lambda c: c.execute(query).all()):
        arm(ctl, schedule_id, due_at)
    retention = ctl.config.retention
    if retention.history_s or retention.output_s:
        ctl.clock.set("retention", time.time(), partial(apply_retention, ctl))
    if retention.gc_interval_s:
        ctl.clock.set(_GC, time.time(), partial(_collect_when_due, ctl))
    await ctl.clock.run()


async def _collect_when_due(ctl: Controller) -> float:
    interval_s, now = ctl.config.retention.gc_interval_s, time.time()
    last = await done_until(ctl, _GC)
    if last is not None and 0 <= now - last < interval_s:
        return last + interval_s
    # First, so that a sweep that fails is not tried every minute.
    await mark_done(ctl, _GC, now)
    if last is not None and (freed := await collect(ctl)).freed_bytes:
        log.info("gc freed %s of the store", format_size(freed.freed_bytes))
    return now + interval_s
