"""What the commands ask the controller: one thing, each page of a list, or the tasks meant."""

from collections.abc import Iterator
from typing import TypeVar

from msgspec.structs import replace

from dsec import api
from dsec.commands.selection import parse_ids
from dsec.errors import Conflict, InvalidRequest, NotFound
from dsec.states import State
from libdsec.transport.blocking import Connection

_Page = TypeVar("_Page", api.TaskPage, api.SandboxPage, api.ImagePage)


def ask(route: api.Route[api.Request, api.Reply], request: api.Request) -> api.Reply:
    """On a connection of its own."""
    with Connection() as connection:
        return connection.call(route, request)


def pages(
    connection: Connection, route: api.Route[api.Request, _Page], query: api.Request
) -> Iterator[_Page]:
    while True:
        yield (page := connection.call(route, query))
        if not page.cursor:
            return
        query = replace(query, cursor=page.cursor)


def find_tasks(connection: Connection, query: api.TaskQuery) -> Iterator[api.TaskInfo]:
    return (task for page in pages(connection, api.TASKS, query) for task in page.tasks)


def named_tasks(connection: Connection, text: str) -> Iterator[api.TaskInfo]:
    """The tasks that the ids in `text` name. It is an error if there is none."""
    found = False
    for task in find_tasks(connection, api.TaskQuery(ids=parse_ids([text]))):
        found = True
        yield task
    if not found:
        raise NotFound(f"there is no task {text}")


def live_task(connection: Connection, text: str) -> api.SandboxInfo:
    """The one task that `text` names, which has a sandbox or is about to."""
    found = connection.call(api.SANDBOXES, api.SandboxQuery(ids=parse_ids([text]))).sandboxes
    if not found:
        raise NotFound(f"there is no task {text}")
    task, *others = found
    if others:
        raise InvalidRequest(f"{text} is several tasks; name one, such as {task.id}")
    if task.state is State.PENDING or task.state.is_final:
        why = f" ({task.reason})" if task.reason else ""
        raise Conflict(f"task {task.id} has no sandbox: it is {task.state}{why}")
    return task


def wait_notice(task: api.SandboxInfo) -> str | None:
    """What to tell a user whose call will not be answered at once."""
    if task.state is State.PAUSED and task.reason in ("Preempted", "Waking"):
        return f"task {task.id} is paused ({task.reason}); waiting until there is room for it"
    return None


def task_ref(task: api.TaskInfo) -> api.TaskRef:
    return api.TaskRef(job_id=task.job_id, index=task.index or 0)
