"""`dctl`: shows and steers jobs, tasks and nodes, like `scontrol`."""

import re
from collections.abc import Callable, Iterable
from typing import Literal, TypeVar

import click

from dsec import api
from dsec.commands import details, selection
from dsec.commands.display import print_json, print_json_list
from dsec.commands.entry import complain, group
from dsec.errors import InvalidRequest, NotFound
from dsec.ids import parse_selectors
from dsec.states import State
from libdsec.transport.blocking import Connection

_Item = TypeVar("_Item")

_ids_argument = click.argument("ids", nargs=-1, required=True)
_nodes_argument = click.argument("nodes", nargs=-1, required=True)


@group("dctl")
def main() -> None:
    """Show and steer jobs, tasks and nodes. IDS are like 12, 12_3 or 12_[3-9].

    \b
    Examples:
      dctl show 12_3
      dctl retry 12 --state TIMEOUT
      dctl drain n1 --reason 'new disk'
    """


@main.command()
@click.argument("words", nargs=-1, required=True, metavar="[job|node] ID|NODE")
@selection.json_option
def show(words: tuple[str, ...], as_json: bool) -> None:
    """Show a job, a task with its attempts, or a node.

    \b
    Examples:
      dctl show 12
      dctl show job 12_3
      dctl show node n1
    """
    kind = {"job": "job", "task": "job", "node": "node"}.get(words[0].lower().removesuffix("s"))
    names = words[1:] if kind else words
    kind = kind or ("job" if re.match(r"\d+($|[_,])", names[0]) else "node")
    if kind == "job" and not names:
        raise click.UsageError("name a job or a task; dq and dacct list them")
    with Connection() as connection:
        if kind == "job":
            _show_ids(connection, " ".join(names), as_json)
        else:
            _show_nodes(connection, names, as_json)


def _show_ids(connection: Connection, text: str, as_json: bool) -> None:
    if text.isascii() and text.isdecimal():
        _show_job(connection, parse_selectors(text)[0].job_id, as_json)
        return
    tasks = (
        connection.call(api.TASK, selection.task_ref(task))
        for task in selection.named_tasks(connection, text)
    )
    if not as_json:
        _print_each(details.print_task, tasks)
    elif re.fullmatch(r"\d+_\d+", text):
        print_json(details.task_as_json(next(tasks)))
    else:
        print_json_list(map(details.task_as_json, tasks))


def _show_job(connection: Connection, job_id: int, as_json: bool) -> None:
    job = connection.call(api.JOB, api.JobRef(job_id=job_id))
    # Without an array, the job's id is its task's too.
    task = None
    if job.spec.array is None:
        task = connection.call(api.TASK, api.TaskRef(job_id=job_id, index=0))
    if as_json:
        print_json((details.task_as_json(task) if task else {}) | details.job_as_json(job))
        return
    details.print_job(job)
    if task:
        print()
        details.print_task(task)


def _show_nodes(connection: Connection, texts: tuple[str, ...], as_json: bool) -> None:
    known = {node.name: node for node in connection.call(api.NODES, api.Nothing())}
    names = _node_names(texts) if texts else tuple(known)
    for name in names:
        if name not in known:
            raise NotFound(f"there is no node {name!r}; dinfo lists them")
    nodes = [known[name] for name in names]
    if not as_json:
        _print_each(details.print_node, nodes)
    elif len(texts) == 1 and texts == names:
        print_json(nodes[0])
    else:
        print_json_list(nodes)


def _print_each(print_one: Callable[[_Item], None], items: Iterable[_Item]) -> None:
    for place, item in enumerate(items):
        if place:
            print()
        print_one(item)


@main.command()
@_ids_argument
def hold(ids: tuple[str, ...]) -> None:
    """Keep pending tasks from starting. Those that run go on.

    Example: dctl hold '12_[100-999]'
    """
    _steer("hold", ids, done="held", eligible="pending")
    query = api.TaskFilter(ids=selection.parse_ids(ids), states=(State.CONFIGURING, State.RUNNING))
    with Connection() as connection:
        if count := sum(entry.task_count for entry in connection.call(api.QUEUE, query)):
            complain("dctl", f"running tasks go on ({count} now); dcancel stops them")


@main.command()
@_ids_argument
def release(ids: tuple[str, ...]) -> None:
    """Let held tasks start.

    Example: dctl release 12
    """
    _steer("release", ids, done="released", eligible="held")


@main.command()
@_ids_argument
def requeue(ids: tuple[str, ...]) -> None:
    """Run tasks again from the start, stopping those that run.

    Example: dctl requeue 12_3
    """
    _steer("requeue", ids, done="requeued", eligible="started")


@main.command()
@_ids_argument
@selection.list_option(
    "--state",
    "states",
    parse=selection.parse_states,
    metavar="STATES",
    help="Only the tasks that ended in these states.",
)
def retry(ids: tuple[str, ...], states: tuple[State, ...]) -> None:
    """Run again the tasks that ended and did not complete.

    Example: dctl retry 12 --state NODE_FAIL,BOOT_FAIL
    """
    eligible = " or ".join(states) or "failed or cancelled"
    _steer("retry", ids, states, done="queued again", eligible=eligible)


def _steer(
    action: Literal["hold", "release", "requeue", "retry"],
    ids: tuple[str, ...],
    states: tuple[State, ...] = (),
    *,
    done: str,
    eligible: str,
) -> None:
    steering = api.Steering(action=action, ids=selection.parse_ids(ids), states=states)
    with Connection() as connection:
        count = connection.call(api.STEER, steering).task_count
    if count:
        print(f"{count} task{'s' * (count > 1)} {done}")
    else:
        complain("dctl", f"nothing to {action}: no {eligible} task matches")


@main.command()
@_nodes_argument
@click.option("--reason", default="", help="Why; dinfo shows it.")
def drain(nodes: tuple[str, ...], reason: str) -> None:
    """Start no more tasks on these nodes. Those that run go on.

    Example: dctl drain 'n[1-4]' --reason 'new kernel'
    """
    with Connection() as connection:
        connection.call(api.DRAIN, api.Drain(nodes=_node_names(nodes), drain=True, reason=reason))


@main.command()
@_nodes_argument
def undrain(nodes: tuple[str, ...]) -> None:
    """Let drained nodes take tasks again.

    Example: dctl undrain n1
    """
    with Connection() as connection:
        connection.call(api.DRAIN, api.Drain(nodes=_node_names(nodes), drain=False))


def _node_names(texts: Iterable[str]) -> tuple[str, ...]:
    from hostlist import BadHostlist, expand_hostlist

    text = ",".join(texts)
    try:
        if names := tuple(expand_hostlist(text)):
            return names
        cause = "it is empty"
    except BadHostlist as error:
        cause = str(error)
    raise InvalidRequest(f"{text!r} is not a list of nodes such as n1,n[3-5]: {cause}")
