"""Deletes the layers and uploads that nothing needs.

It forgets them in the database first and sweeps the store after, so a kill in between leaves only
more to sweep next time.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from msgspec import msgpack
from sqlalchemy import Connection, bindparam, select

from dsec.api import UNNAMED_KEPT_S, Freed, Nothing
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.database import chunks
from dsec.dsecctld.db.tables import (
    build_users,
    builds,
    job_stacks,
    jobs,
    names,
    schedule_uploads,
    uploads,
)
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.images.names import upload_of
from dsec.dsecctld.images.pins import decode_pin
from dsec.errors import DSecError, StorageFailed, Unavailable
from dsec.spec import Stack
from dsec.stacks import Diff, Export
from dsec.store.claims import lift_notices
from dsec.store.ownership import adopt, has_adopted
from dsec.store.sharing import forget_outlines
from dsec.store.sweep import sweep
from dsec.store.threads import off_loop

# A node's clock says when an attempt started, and may be this much ahead.
_CLOCK_SKEW_S = 60
_RETRY_S = 2
# Then a controller that is restarted goes on without its store.
_START_PATIENCE_S = 5

_decode_stack = msgpack.Decoder(Stack).decode
log = logging.getLogger(__name__)


@dataclass
class _Needed:
    # And all that has been written to the store since.
    since: float
    layers: set[str] = field(default_factory=set)
    uploads: set[str] = field(default_factory=set)
    # Their stacks, though they may have ended.
    job_ids: set[int] = field(default_factory=set)


async def adopt_store(ctl: Controller) -> None:
    """At the start. A cluster that has had its store goes on while that is away."""
    adopting = partial(adopt, ctl.home, ctl.store)
    if not has_adopted(ctl.home, ctl.store):
        await off_loop(adopting)
        return
    try:
        await off_loop(adopting, _START_PATIENCE_S)
    except (Unavailable, StorageFailed) as error:
        log.warning("%s", error)


async def clear_up_after_sweeps(ctl: Controller) -> None:
    """Builds wait for a sweep that was cut off, by an error or with the last controller."""
    while True:
        try:
            async with ctl.catalog.sweeping:
                await off_loop(partial(adopt, ctl.home, ctl.store))
                await off_loop(partial(lift_notices, ctl.store), None)
                ctl.catalog.sweep_failed.clear()
        except DSecError:
            await asyncio.sleep(_RETRY_S)
        else:
            await ctl.catalog.sweep_failed.wait()


async def collect_garbage(ctl: Controller, caller: Caller, request: Nothing) -> Freed:
    return await collect(ctl)


async def collect(ctl: Controller) -> Freed:
    await off_loop(partial(adopt, ctl.home, ctl.store))
    async with ctl.catalog.sweeping:
        store_now_ns = await off_loop(ctl.store.now_ns)
        async with ctl.catalog.lock:
            now = time.time()
            needed = _under_way(ctl, now)
            # Whatever was no longer under way is on disk after this.
            await ctl.journal.settle()
            ctl.journal.check_writable()
            await ctl.database.read(partial(_add_stored_needs, needed, now))
            await ctl.database.write(partial(_forget_the_rest, needed, now))
        for layer in ctl.catalog.layer_sizes.keys() - needed.layers:
            del ctl.catalog.layer_sizes[layer]
        forget_outlines(kept=needed.layers)
        idle_s = now - needed.since
        work = partial(sweep, ctl.store, needed.layers, needed.uploads, idle_s, store_now_ns)
        try:
            # With no timeout, since the next sweep must not start beside this one.
            # Its thread outlasts this epoch, and the next one's controller lifts its notices.
            swept = await off_loop(partial(work, ctl.database.is_held), None)
        except Exception:
            ctl.catalog.sweep_failed.set()
            raise
    return Freed(layers=swept.layers, uploads=swept.uploads, freed_bytes=swept.freed_bytes)


def _under_way(ctl: Controller, now: float) -> _Needed:
    holds, live = ctl.catalog.holds, ctl.catalog.builds.values()
    starts = [*(h.since for h in holds), *(b.started_at for b in live), *_packing_since(ctl)]
    needed = _Needed(min([now, *filter(None, starts)]))
    needed.job_ids.update(hold.job_id for hold in holds if hold.job_id)
    needed.uploads.update(hold.upload for hold in holds if hold.upload)
    for build in live:
        if isinstance(build.work, Diff):
            needed.layers.update(build.work.before, build.work.after)
        elif isinstance(build.work, Export):
            needed.layers.update(build.work.stack.layers)
        elif digest := upload_of(build.work):
            needed.uploads.add(digest)
    return needed


def _packing_since(ctl: Controller) -> Iterator[float]:
    """A task with `--snapshot` is packed before the controller hears of its end."""
    for job in ctl.jobs.values():
        if job.header.terms.snapshot:
            for attempt in job.tasks.placed.values():
                yield max((attempt.started_at or 0) - _CLOCK_SKEW_S, job.header.submitted_at)


def _add_stored_needs(needed: _Needed, now: float, connection: Connection) -> None:
    current = names.c.expires_at.is_(None) | (names.c.expires_at > now)
    for stack in connection.scalars(select(names.c.stack).where(current)):
        needed.layers.update(_decode_stack(stack).stored)
    unfinished = select(jobs.c.id).where(jobs.c.ended_at.is_(None))
    job_id = job_stacks.c.job_id
    for which in (job_id.in_(unfinished), *map(job_id.in_, chunks(needed.job_ids))):
        for pin in connection.scalars(select(job_stacks.c.pin).where(which)):
            needed.layers.update(decode_pin(pin).stored)
    files = select(builds.c.file).where(
        builds.c.file.is_not(None), builds.c.ended_at > now - UNNAMED_KEPT_S
    )
    fresh = select(uploads.c.digest).where(uploads.c.fresh_until > now)
    needed.uploads.update(connection.scalars(files), connection.scalars(fresh))
    needed.uploads.update(connection.scalars(select(schedule_uploads.c.digest)))


def _forget_the_rest(needed: _Needed, now: float, connection: Connection) -> None:
    """After this, no request can come to need what the sweep may delete."""
    connection.execute(names.delete().where(names.c.expires_at <= now))
    ended = select(builds.c.id, builds.c.stack, builds.c.ended_at).where(
        builds.c.ended_at.is_not(None)
    )
    stale = [
        build_id
        for build_id, stack, ended_at in connection.execute(ended)
        if (
            not needed.layers.issuperset(_decode_stack(stack).layers)
            if stack
            else ended_at <= now - UNNAMED_KEPT_S
        )
    ]
    for ids in chunks(stale):
        connection.execute(build_users.delete().where(build_users.c.build_id.in_(ids)))
        connection.execute(builds.delete().where(builds.c.id.in_(ids)))
    unneeded = set(connection.scalars(select(uploads.c.digest))) - needed.uploads
    gone = uploads.delete().where(uploads.c.digest.in_(bindparam("digests", expanding=True)))
    for digests in chunks(unneeded):
        connection.execute(gone, {"digests": digests})
