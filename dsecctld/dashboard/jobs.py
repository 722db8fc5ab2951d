"""Jobs as the page lists them: a row each, however many tasks they have."""

import heapq
import time
from collections import Counter
from typing import Annotated

from msgspec import Meta
from sqlalchemy import Connection, func

from dsec import __version__, api
from dsec.dsecctld import progress
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.database import STREAMED
from dsec.dsecctld.db.tables import IS_KEPT, jobs
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.jobs import Header, LiveJob
from dsec.dsecctld.listing import reason_of
from dsec.dsecctld.projects.view import View
from dsec.dsecctld.selection import find_job
from dsec.dsecctld.task_info import full_quota
from dsec.scheduler.priority import Priorities
from dsec.scheduler.reasons import Reasons
from dsec.spec import Record
from dsec.states import State

QUEUE_ROWS, ENDED_ROWS = 100, 20
# One request looks through so many jobs of the history, and says where to go on.
_SEARCHED_JOBS = 20_000
_KEPT_TALLIES = 1000


class Search(Record, frozen=True, kw_only=True):
    # A part of a job's name, user or project, in any case.
    text: Annotated[str, Meta(pattern=r"^[^\x00]*$", max_length=200)] = ""
    # Only jobs with a lower id. Zero is any.
    before: api.Id = 0


class Viewer(api.Report, frozen=True, kw_only=True):
    user: str
    version: str


class JobRow(api.Report, frozen=True, kw_only=True):
    id: int
    name: str
    user: str
    project: str
    qos: str
    task_count: int
    states: dict[State, int]
    # How many of its tasks wait, or are paused, for each.
    reasons: dict[str, int]
    submitted_at: float
    ended_at: float | None


class Queue(api.Report, frozen=True, kw_only=True):
    # The first few that match: those with a task on a node, and then in the scheduler's order.
    jobs: list[JobRow]
    matching: int
    # These are of all that the viewer may see.
    job_count: int
    states: dict[State, int]
    nodes_usable: int
    node_count: int
    problem: str


class Ended(api.Report, frozen=True, kw_only=True):
    jobs: list[JobRow]
    # For the next request, or zero at the start of the history.
    before: int


class JobPage(api.Report, frozen=True, kw_only=True):
    row: JobRow
    # In the text form of an `IndexSet`.
    indices: str
    is_array: bool
    kind: str
    partitions: tuple[str, ...]
    cpu_millis: int
    memory_bytes: int
    time_limit_s: int
    throttle: int
    comment: str
    labels: tuple[str, ...]
    full_quota: str


VIEWER = api.Route("GET", "/data/viewer", api.Nothing, Viewer)
QUEUE = api.Route("GET", "/data/queue", Search, Queue)
ENDED = api.Route("GET", "/data/ended", Search, Ended)
JOB = api.Route("GET", "/data/jobs/{job_id}", api.JobRef, JobPage)


async def show_viewer(ctl: Controller, caller: Caller, request: api.Nothing) -> Viewer:
    return Viewer(user=caller.principal.user, version=__version__)


async def show_queue(ctl: Controller, caller: Caller, search: Search) -> Queue:
    view, now, text = View.of(ctl.projects, caller.principal), time.time(), search.text.lower()
    seen = [job for job in ctl.jobs.values() if view.sees(job.header)]
    states = Counter(attempt.state for job in seen for attempt in job.tasks.placed.values())
    states[State.PENDING] += sum(len(place) for job in seen for place in job.tasks.waiting_places)
    found = [job for job in seen if _matches(job.header, text)] if text else seen
    priorities, reasons = Priorities(ctl.cluster, now), Reasons(ctl.cluster, now)
    first = heapq.nsmallest(
        QUEUE_ROWS,
        found,
        key=lambda job: (
            (0, job.header.id) if job.tasks.placed else (1, priorities.order(job.tasks))
        ),
    )
    return Queue(
        jobs=[_live_row(job, reasons) for job in first],
        matching=len(found),
        job_count=len(seen),
        states=dict(states),
        nodes_usable=sum(node.usable for node in ctl.cluster.nodes.values()),
        node_count=len(ctl.cluster.nodes),
        problem="The database can't be written, so no task starts." * bool(ctl.journal.failure),
    )


def _matches(job: Header, text: str) -> bool:
    return any(text in part.lower() for part in (job.name or "", job.user, job.project))


async def list_ended(ctl: Controller, caller: Caller, search: Search) -> Ended:
    view, before = View.of(ctl.projects, caller.principal), search.before or ctl.last_job_id + 1
    lowest = max(before - _SEARCHED_JOBS, 0)
    query = jobs.select().where(IS_KEPT, jobs.c.ended_at.is_not(None)).order_by(jobs.c.id.desc())
    query = query.where(jobs.c.id < before, jobs.c.id >= lowest)
    if view.only_own:
        query = query.where(jobs.c.user_name == caller.principal.user)
    if search.text:
        words = func.coalesce(jobs.c.name, "") + "\n" + jobs.c.user_name + "\n" + jobs.c.project
        query = query.where(words.icontains(search.text, autoescape=True))

    def read(connection: Connection) -> list[tuple[Header, float]]:
        found = []
        with connection.execute(query, execution_options=STREAMED) as rows:
            for row in rows:
                if view.sees(header := Header.from_row(row)):
                    found.append((header, row.ended_at))
                    if len(found) > ENDED_ROWS:
                        break
        return found

    found = await ctl.database.read(read)
    rows = [await _ended_row(ctl, *each) for each in found[:ENDED_ROWS]]
    return Ended(jobs=rows, before=rows[-1].id if len(found) > ENDED_ROWS else lowest)


async def show_job(ctl: Controller, caller: Caller, request: api.JobRef) -> JobPage:
    job = await find_job(ctl, caller.principal, request.job_id)
    if live := ctl.jobs.get(job.id):
        row = _live_row(live, Reasons(ctl.cluster, time.time()))
    else:
        query = jobs.select().with_only_columns(jobs.c.ended_at).where(jobs.c.id == job.id)
        ended_at = await ctl.database.read(lambda connection: connection.scalar(query), brief=True)
        row = await _ended_row(ctl, job, ended_at)
    terms = job.terms
    return JobPage(
        row=row,
        indices=str(job.indices),
        is_array=terms.is_array,
        kind="interactive" if terms.interactive else "sealed" if terms.sealed else "host",
        partitions=terms.partitions,
        cpu_millis=terms.cpu_millis,
        memory_bytes=terms.memory_bytes,
        time_limit_s=terms.time_limit_s,
        throttle=terms.throttle,
        comment=terms.comment,
        labels=terms.labels,
        full_quota=full_quota(ctl, job.id),
    )


def _live_row(job: LiveJob, reasons: Reasons) -> JobRow:
    waits = Counter({reason: len(found) for reason, found in reasons.of_job(job.tasks).items()})
    waits.update(filter(None, map(reason_of, job.tasks.placed.values())))
    return _row(job.header, progress.count_states(job.header, job, job.ended), +waits, None)


async def _ended_row(ctl: Controller, job: Header, ended_at: float | None) -> JobRow:
    tallies, key = ctl.dashboard.tallies, (job.id, ended_at or 0)
    if (states := tallies.get(key)) is None:
        states = (await progress.progress_of(ctl, job)).states
        # It may have been retried meanwhile.
        if all(state.is_final for state in states):
            tallies[key] = states
        if len(tallies) > _KEPT_TALLIES:
            del tallies[next(iter(tallies))]
    return _row(job, states, {}, ended_at)


def _row(
    job: Header, states: dict[State, int], reasons: dict[str, int], ended_at: float | None
) -> JobRow:
    return JobRow(
        id=job.id,
        name=job.name_of(job.indices.first),
        user=job.user,
        project=job.project,
        qos=job.terms.qos,
        task_count=len(job.indices),
        states=states,
        reasons=dict(reasons),
        submitted_at=job.submitted_at,
        ended_at=ended_at,
    )
