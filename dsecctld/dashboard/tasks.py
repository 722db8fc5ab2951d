"""A job's tasks for the page: the map of their states, and one's result, denials and output."""

from collections import defaultdict
from contextlib import suppress
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec
from msgspec import Meta, Raw
from msgspec.structs import replace
from sqlalchemy import Connection, select

from dsec import api
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.tables import tasks
from dsec.dsecctld.history import list_tasks, show_task
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.output import read_output
from dsec.dsecctld.selection import find_job
from dsec.dsecctld.tickets import ticket_for
from dsec.errors import DSecError, NotFound, Unavailable, from_code
from dsec.home import UNIX_SCHEME, socket_address
from dsec.indices import IndexSet
from dsec.states import STARTED, State
from dsec.tls import pinned_context

_Reply = TypeVar("_Reply")

# Ends in one reply. The page asks again at once for more.
_MAP_ENDS = 50_000
# How much of a result a row of a table has, and how much a task's own panel.
_RESULT_IN_ROW, _RESULT_IN_PANEL = 200, 65_536
_NODE_TIMEOUT = aiohttp.ClientTimeout(total=5)


class MapQuery(api.JobRef, frozen=True, kw_only=True):
    after: api.Id = 0


class Map(api.Report, frozen=True, kw_only=True):
    """By state, in the text form of an `IndexSet`. A task that runs again may be in both."""

    unfinished: dict[State, str]
    # Only those since the query's `after`, so a page that follows a job gets each end once.
    ended: dict[State, str]
    after: int
    more: bool


class Some(api.JobRef, frozen=True, kw_only=True):
    indices: Annotated[tuple[api.Id, ...], Meta(min_length=1, max_length=100)]


MAP = api.Route("GET", "/data/jobs/{job_id}/map", MapQuery, Map)
TASKS = api.Route("GET", "/data/jobs/{job_id}/tasks", Some, list[api.TaskInfo])
TASK = api.Route("GET", "/data/jobs/{job_id}/tasks/{index}", api.TaskRef, api.TaskDetail)
OUTPUT = api.Route("GET", f"{TASK.path}/output", api.OutputQuery, api.OutputChunk)


async def show_map(ctl: Controller, caller: Caller, query: MapQuery) -> Map:
    job = await find_job(ctl, caller.principal, query.job_id)
    placed: dict[State, list[int]] = defaultdict(list)
    waiting = IndexSet()
    if live := ctl.cluster.jobs.get(job.id):
        for index, attempt in live.placed.items():
            placed[attempt.state].append(index)
        waiting = live.waiting
    unfinished = {state: str(IndexSet(indices)) for state, indices in placed.items()}
    unfinished[State.PENDING] = str(waiting | IndexSet(placed[State.PENDING]))
    ends = (
        select(tasks.c.task_index, tasks.c.state, tasks.c.sequence)
        .where(tasks.c.job_id == job.id, tasks.c.sequence > query.after)
        .where(tasks.c.state != State.PENDING.value)
        .order_by(tasks.c.sequence)
        .limit(_MAP_ENDS)
    )

    def read(connection: Connection) -> Map:
        rows, ended = connection.execute(ends).all(), defaultdict(list)
        for index, state, _ in rows:
            ended[state].append(index)
        return Map(
            unfinished=unfinished,
            ended={State(state): str(IndexSet(indices)) for state, indices in ended.items()},
            after=rows[-1].sequence if rows else query.after,
            more=len(rows) == _MAP_ENDS,
        )

    # What was missing from memory has then ended on disk.
    await ctl.journal.settle()
    return await ctl.database.read(read)


async def list_some(ctl: Controller, caller: Caller, some: Some) -> list[api.TaskInfo]:
    query, found = api.TaskQuery(ids=(f"{some.job_id}_[{IndexSet(some.indices)}]",)), []
    while True:
        page = await list_tasks(ctl, caller, query)
        found += [_with_result_as_text(task, _RESULT_IN_ROW) for task in page.tasks]
        if not page.cursor:
            return found
        query = replace(query, cursor=page.cursor)


async def show_one(ctl: Controller, caller: Caller, ref: api.TaskRef) -> api.TaskDetail:
    detail = await show_task(ctl, caller, ref)
    attempt = ctl.cluster.placed(ref.job_id, ref.index)
    attempts = detail.attempts
    is_live = attempt and attempt.state in STARTED and attempts and not attempts[-1].ended_at
    if attempt and is_live and (ticket := ticket_for(ctl, caller, attempt)):
        with suppress(DSecError):  # The output's request tells of a node that is away.
            guarding = await _ask_node(ticket, api.GUARDING.path, {}, api.Guarding)
            attempts = [*attempts[:-1], replace(attempts[-1], denials=guarding.denials)]
    task = _with_result_as_text(detail.task, _RESULT_IN_PANEL)
    return replace(detail, task=task, attempts=attempts)


def _with_result_as_text(task: api.TaskInfo, length: int) -> api.TaskInfo:
    """JavaScript would round a long number."""
    if not isinstance(task.result, Raw):
        return task
    data = bytes(task.result)
    if len(data) <= length:
        with suppress(msgspec.DecodeError, RecursionError):
            data = msgspec.json.format(data, indent=0 if length == _RESULT_IN_ROW else 2)
    return replace(task, result=data[:length].decode(errors="ignore") + "…" * (len(data) > length))


async def relay_output(ctl: Controller, caller: Caller, query: api.OutputQuery) -> api.OutputChunk:
    """A browser can reach no node, and gets no ticket, which would let it run commands."""
    chunk = await read_output(ctl, caller, replace(query, wait_s=0))
    if chunk.ticket is None:
        return chunk
    wanted = {"stream": query.stream, "offset": str(query.offset)}
    try:
        return await _ask_node(chunk.ticket, api.LIVE_OUTPUT.path, wanted, api.OutputChunk)
    except NotFound:  # It has just ended, or is an interactive task, which has no script.
        return replace(chunk, ticket=None)


async def _ask_node(
    ticket: api.Ticket, path: str, query: dict[str, str], reply: type[_Reply]
) -> _Reply:
    url, is_local = urlsplit(ticket.url), ticket.url.startswith(UNIX_SCHEME)
    try:
        with socket_address(ticket.url.removeprefix(UNIX_SCHEME) if is_local else "") as address:
            async with (
                aiohttp.ClientSession(
                    "http://node" if is_local else f"{url.scheme}://{url.netloc}",
                    connector=aiohttp.UnixConnector(address) if is_local else None,
                    timeout=_NODE_TIMEOUT,
                ) as session,
                session.get(
                    path,
                    params=query,
                    headers={"Authorization": f"Bearer {ticket.token}"},
                    ssl=pinned_context(url.fragment) if url.scheme == "https" else True,
                    allow_redirects=False,
                ) as response,
            ):
                body = await response.read()
        if response.status == 200:
            return msgspec.json.decode(body, type=reply)
        refusal = msgspec.json.decode(body, type=api.ErrorReply)
    except (aiohttp.ClientError, OSError, msgspec.DecodeError):
        raise Unavailable("the task's node does not answer") from None
    raise from_code(refusal.code, refusal.message)
