"""`dctl`: shows and steers jobs, tasks and nodes, like `scontrol`."""

import re
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import click
from msgspec.structs import replace

from dsec import api
from dsec.commands import details, selection
from dsec.commands.asking import ask, named_tasks, task_ref
from dsec.commands.display import print_json, print_json_list
from dsec.commands.entry import complain, group
from dsec.commands.guarding import live_guarding, network
from dsec.commands.schedules import schedule
from dsec.commands.updating import update
from dsec.errors import NotFound
from dsec.ids import parse_selectors
from dsec.states import State
from libdsec.transport.blocking import Connection

_Action = Literal["hold", "release", "requeue", "retry", "pause", "resume"]
_Item = TypeVar("_Item")
_Named = TypeVar("_Named", api.NodeInfo, api.PartitionInfo, api.QosInfo)

_KINDS = {
    **dict.fromkeys(("job", "jobid", "task"), "job"),
    **dict.fromkeys(("node", "nodename"), "node"),
    **dict.fromkeys(("partition", "partitionname", "part"), "partition"),
    "qos": "QoS",
}

_ids_argument = click.argument("ids", nargs=-1, required=True)
_nodes_argument = click.argument("nodes", nargs=-1, required=True)


@group("dctl")
def main() -> None:
    """Show and steer jobs, tasks and nodes. IDS are like 12, 12_3 or 12_[3-9].

    \b
    Examples:
      dctl show 12_3
      dctl update 12 --qos high
      dctl retry 12 --state TIMEOUT
      dctl drain n1 --reason 'new disk'
    """


@main.command()
@click.argument("words", nargs=-1, required=True, metavar="[job|node|partition|qos] ID|NAME")
@selection.json_option
def show(words: tuple[str, ...], as_json: bool) -> None:
    """Show a job, a task with its attempts, a node, a partition or a QoS.

    \b
    Examples:
      dctl show 12
      dctl show job 12_3
      dctl show node n1
      dctl show partition
      dctl show qos
    """
    first, equals, value = words[0].partition("=")
    kind = _KINDS.get(first.lower()) or _KINDS.get(first.lower().removesuffix("s"))
    names = (*[value] * bool(equals), *words[1:]) if kind else words
    kind = kind or ("job" if re.match(r"\d+($|[_,])", names[0]) else "node")
    if kind == "job" and not names:
        raise click.UsageError("name a job or a task; dq and dacct list them")
    with Connection() as connection:
        if kind == "job":
            _show_ids(connection, " ".join(names), as_json)
        elif kind == "node":
            nodes = connection.call(api.NODES, api.Nothing())
            _show_named(kind, nodes, names, details.print_node, as_json)
        elif kind == "QoS":
            known = connection.call(api.QOS, api.Nothing())
            _show_named(kind, known, names, details.print_qos, as_json)
        else:
            partitions = connection.call(api.PARTITIONS, api.Nothing())
            _show_named(kind, partitions, names, details.print_partition, as_json)


def _show_ids(connection: Connection, text: str, as_json: bool) -> None:
    if text.isascii() and text.isdecimal():
        _show_job(connection, parse_selectors(text)[0].job_id, as_json)
        return
    tasks = (_task(connection, task_ref(task)) for task in named_tasks(connection, text))
    if not as_json:
        _print_each(lambda task: details.print_task(*task), tasks)
    elif re.fullmatch(r"\d+_\d+", text):
        print_json(details.task_as_json(*next(tasks)))
    else:
        print_json_list(details.task_as_json(*task) for task in tasks)


def _task(connection: Connection, ref: api.TaskRef) -> tuple[api.TaskDetail, api.Guarding | None]:
    detail = connection.call(api.TASK, ref)
    return detail, live_guarding(connection, detail.task)


def _show_job(connection: Connection, job_id: int, as_json: bool) -> None:
    job = connection.call(api.JOB, api.JobRef(job_id=job_id))
    # Without an array, the job's id is its task's too.
    task = None
    if job.spec.array is None:
        task = _task(connection, api.TaskRef(job_id=job_id, index=0))
    if as_json:
        print_json((details.task_as_json(*task) if task else {}) | details.job_as_json(job))
        return
    details.print_job(job)
    if task:
        print()
        details.print_task(*task)


def _show_named(
    kind: str,
    known: Iterable[_Named],
    texts: tuple[str, ...],
    print_one: Callable[[_Named], None],
    as_json: bool,
) -> None:
    by_name = {each.name: each for each in known}
    parse = selection.parse_nodes if kind == "node" else selection.parse_words
    names = parse(texts) if texts else tuple(by_name)
    for name in names:
        if name not in by_name:
            lister = "`dctl show qos`" if kind == "QoS" else "dinfo"
            raise NotFound(f"there is no {kind} {name!r}; {lister} lists them")
    found = [by_name[name] for name in names]
    if not as_json:
        _print_each(print_one, found)
    elif len(texts) == 1 and texts == names:
        print_json(found[0])
    else:
        print_json_list(found)


def _print_each(print_one: Callable[[_Item], None], items: Iterable[_Item]) -> None:
    for place, item in enumerate(items):
        if place:
            print()
        print_one(item)


@main.command()
@_ids_argument
def hold(ids: tuple[str, ...]) -> None:
    """Keep pending tasks from starting. Those that run go on.

    A user can't release what an admin or a manager has held.

    Example: dctl hold '12_[100-999]'
    """
    _steer("hold", ids, done="held", eligible="unheld pending")
    started = (State.CONFIGURING, State.RUNNING, State.PAUSED)
    if count := _count(api.TaskFilter(ids=selection.parse_ids(ids), states=started)):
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
    _steer("retry", ids, done="queued again", eligible=eligible, states=states)


def _chosen_tasks(function: Callable[..., None]) -> Callable[..., None]:
    options = (selection.label_option, selection.project_option, selection.user_option)
    for option in (*options, selection.name_option, click.argument("ids", nargs=-1)):
        function = option(function)
    return function


@main.command()
@_chosen_tasks
def pause(ids: tuple[str, ...], **filters: tuple[str, ...]) -> None:
    """Freeze the running tasks that match all that is given, and free their CPUs.

    Their time limits stand still. A command or a file call wakes one, as resume does.

    Example: dctl pause -n run-7
    """
    _steer("pause", ids, done="paused", eligible="running", **filters)


@main.command()
@_chosen_tasks
def resume(ids: tuple[str, ...], **filters: tuple[str, ...]) -> None:
    """Wake paused tasks. One that was preempted wakes only when there is room for it.

    Example: dctl resume --label step=12
    """
    resumed = _changed_by("resume", ids, **filters)
    query = api.TaskFilter(ids=selection.parse_ids(ids), states=(State.PAUSED,))
    waiting = _count(replace(query, **filters))
    if resumed or not waiting:
        _report("resume", resumed, done="resumed", eligible="paused")
    if waiting:
        complain("dctl", f"paused tasks wait for room ({waiting} now); dq -t paused says why")


def _count(query: api.TaskFilter) -> int:
    return sum(entry.task_count for entry in ask(api.QUEUE, query))


def _steer(
    action: _Action, ids: tuple[str, ...], *, done: str, eligible: str, **filters: Any
) -> None:
    _report(action, _changed_by(action, ids, **filters), done=done, eligible=eligible)


def _changed_by(action: _Action, ids: tuple[str, ...], **filters: Any) -> int:
    if not (ids or any(filters.values())):
        raise click.UsageError(f"name what to {action}, by ids or with -n, -u, -A or --label")
    steering = api.Steering(action=action, ids=selection.parse_ids(ids), **filters)
    reply = ask(api.STEER, steering)
    return reply.task_count - reply.unchanged_count


def _report(action: _Action, count: int, *, done: str, eligible: str) -> None:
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
    ask(api.DRAIN, api.Drain(nodes=selection.parse_nodes(nodes), drain=True, reason=reason))


@main.command()
@_nodes_argument
def undrain(nodes: tuple[str, ...]) -> None:
    """Let drained nodes take tasks again.

    Example: dctl undrain n1
    """
    ask(api.DRAIN, api.Drain(nodes=selection.parse_nodes(nodes), drain=False))


main.add_command(network)
main.add_command(update)
main.add_command(schedule)
main.add_command(
    click.Command(
        "suspend", params=pause.params, callback=pause.callback, help=pause.help, hidden=True
    )
)
