"""Clears a project of the tasks that may not stay: all of them, or those of some users."""

from collections.abc import AsyncIterator, Set
from contextlib import asynccontextmanager

from dsec.dsecctld.controller import Controller
from dsec.errors import Conflict
from dsec.scheduler.jobs import on_cancel
from dsec.scheduler.model import Attempt

# A project and a user, or None for every user.
Place = tuple[str, str | None]


@asynccontextmanager
async def vacated(
    ctl: Controller, places: Set[Place], *, force: bool
) -> AsyncIterator[list[Attempt]]:
    """Nothing is submitted there meanwhile. Yields the attempts that have yet to stop.

    The tasks are cancelled on disk before the block begins, so no kill leaves one without a place.
    """
    leaving = set(places) - ctl.projects.leaving
    ctl.projects.leaving |= leaving
    try:
        # Submissions that are being written are in the queue once this has had its turn.
        await ctl.database.write(lambda connection: None)
        async with ctl.ending:
            ctl.journal.check_writable()
            jobs = [
                live
                for live in (ctl.jobs.values() if places else ())
                if live.header.id in ctl.cluster.jobs
                and any((live.header.project, user) in places for user in (None, live.header.user))
            ]
            if jobs and not force:
                first, more = jobs[0].header, f", and {len(jobs) - 1:,} more" * (len(jobs) > 1)
                raise Conflict(
                    f"{first.user} has the unfinished job {first.id} in {first.project}{more};"
                    " wait, or have them cancelled with --force"
                )
            for live in jobs:
                ctl.journal.record(on_cancel(ctl.cluster, live.tasks, live.header.indices))
        await ctl.journal.commit([])
        yield [attempt for live in jobs for attempt in live.tasks.placed.values()]
    finally:
        ctl.projects.leaving -= leaving
