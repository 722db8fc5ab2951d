"""Brings ended tasks back into the queue, for `retry` and `requeue`.

Hold the catalog's lock and `ctl.ending` from `find_ended` to `revive`.
"""

from collections import Counter
from dataclasses import dataclass, field

from sqlalchemy import Connection, bindparam, select

from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.database import chunks
from dsec.dsecctld.db.tables import tasks
from dsec.dsecctld.dependencies import find_targets
from dsec.dsecctld.images.pins import Pin
from dsec.dsecctld.images.waiting import admit, pin_again
from dsec.dsecctld.jobs import Header, LiveJob, Tally
from dsec.dsecctld.room import check_queue_has_room
from dsec.dsecctld.selection import Selection
from dsec.dsecctld.stored import load_jobs_by_id
from dsec.errors import Conflict
from dsec.indices import IndexSet
from dsec.scheduler.jobs import on_revive
from dsec.scheduler.model import Job
from dsec.states import State

_ENDED = select(
    tasks.c.job_id, tasks.c.task_index, tasks.c.attempts, tasks.c.state, tasks.c.exit_code
).where(
    tasks.c.job_id.in_(bindparam("jobs", expanding=True)),
    tasks.c.state.in_(bindparam("states", expanding=True)),
)


@dataclass(slots=True)
class Revival:
    # How many attempts each task has had, by index.
    attempts: dict[int, int] = field(default_factory=dict)
    ends: Tally = field(default_factory=Counter)
    pins: dict[int, Pin] = field(default_factory=dict)
    # The jobs that it depends on.
    targets: list[Job] = field(default_factory=list)


def may_run_again(job: Header, selection: Selection) -> bool:
    """A job that may not is passed over, or refused if it was named by its id."""
    if job.terms.runs_once and selection.ids:
        kind = "is interactive" if job.terms.interactive else "is a foreground job"
        raise Conflict(f"job {job.id} {kind}, and such a task never runs again; start a new one")
    # A manager must not run a member's script in that member's Unix account.
    if job.terms.host_uid is not None and not selection.view.enters(job):
        if selection.ids:
            selection.view.check_enters(job)
        return False
    return not job.terms.runs_once


async def find_ended(
    ctl: Controller, selection: Selection, states: set[State]
) -> list[tuple[LiveJob, Revival]]:
    if not states:
        return []
    await ctl.journal.settle()
    ctl.journal.check_writable()

    def read(connection: Connection) -> dict[int, Revival]:
        found: dict[int, Revival] = {}
        for chunk in chunks(selection.stored_jobs(connection)):
            wanted = {job.id: indices for job, indices in chunk if may_run_again(job, selection)}
            rows = connection.execute(_ENDED, {"jobs": list(wanted), "states": list(states)})
            for job_id, index, attempts, state, exit_code in rows:
                if index in wanted[job_id]:
                    revival = found.get(job_id) or found.setdefault(job_id, Revival())
                    revival.attempts[index] = attempts
                    revival.ends[State(state), exit_code] += 1
        return found

    found = await ctl.database.read(read)
    ended_jobs = [job_id for job_id in found if job_id not in ctl.jobs]
    loaded = await ctl.database.read(lambda c: load_jobs_by_id(c, ended_jobs, ctl.config))
    task_count = sum(len(revival.attempts) for revival in found.values())
    check_queue_has_room(ctl, jobs=len(ended_jobs), tasks=task_count)
    revivals = [(loaded.get(job_id) or ctl.jobs[job_id], found[job_id]) for job_id in found]
    for job, revival in revivals:
        revival.targets = await find_targets(ctl, [job.tasks.dependencies])
    pins = await pin_again(ctl, [(job, revival.attempts) for job, revival in revivals])
    for job, _ in revivals:
        _check_still_allowed(ctl, job.header)
    for job_id in pins:
        found[job_id].pins = pins[job_id]
    return revivals


def _check_still_allowed(ctl: Controller, job: Header) -> None:
    """Or a job that has ended would keep for ever what its project had at its submission."""
    ctl.projects.check_may_run(job.user, job.project, submitted_at=job.submitted_at)
    if job.terms.qos not in ctl.projects.allowed_qos(job.project, ctl.config):
        raise Conflict(
            f"the project {job.project} may no longer use the QoS {job.terms.qos!r} of job"
            f" {job.id}; submit the job anew"
        )


def revive(ctl: Controller, revivals: list[tuple[LiveJob, Revival]]) -> None:
    for job, revival in revivals:
        ctl.jobs[job.header.id] = job
        job.ended -= revival.ends
        job.note_pins(revival.pins)
        ctl.journal.record(on_revive(ctl.cluster, job.tasks, revival.attempts, revival.targets))
        admit(ctl, job, revival.pins, IndexSet(revival.attempts))
