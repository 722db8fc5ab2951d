"""`dctl network`, and what `dctl show` asks the node of a running task."""

from contextlib import suppress

import click

from dsec import api
from dsec.commands import selection
from dsec.commands.asking import live_task, pages
from dsec.commands.display import print_json_list, print_table
from dsec.commands.entry import complain
from dsec.errors import Conflict, DSecError, InvalidRequest, NotFound, SandboxEnded, Unavailable
from dsec.network_rules import format_rules, read_rules
from dsec.states import STARTED
from libdsec.output import NODE_RETRY_S
from libdsec.transport.blocking import Connection


@click.command()
@click.argument("ids")
@click.argument("rules", nargs=-1)
@selection.json_option
def network(ids: str, rules: tuple[str, ...], as_json: bool) -> None:
    """Show what running tasks may reach, or replace it with RULES.

    Connections that are no longer allowed are cut. A task that starts later has its job's rules.

    \b
    Examples:
      dctl network 12_3
      dctl network 12_3 pypi,192.0.2.7:443/tcp
      dctl network 12 none
    """
    change = None
    if rules:
        if not "".join(rules).strip():
            raise InvalidRequest("RULES is empty; to take all rules away, write none")
        change = api.RuleChange(network=read_rules(rules))
    query = api.SandboxQuery(ids=selection.parse_ids([ids]))
    with Connection() as connection:
        tasks = [
            each for page in pages(connection, api.SANDBOXES, query) for each in page.sandboxes
        ]
    if not tasks:
        raise NotFound(f"there is no task {ids}")
    answers = {}
    for task in (task for task in tasks if task.state in STARTED):
        with suppress(SandboxEnded):
            answers[task.id] = _ask(task, change, NODE_RETRY_S)
    if not answers:
        raise Conflict(f"no task of {ids} is running")
    if as_json:
        print_json_list(
            {
                "id": task,
                "network": now.rules.network,
                "address": now.address,
                "denials": now.denials,
            }
            for task, now in answers.items()
        )
    else:
        rows = [
            (task, now.address, now.denials.connections, format_rules(now.rules.network))
            for task, now in answers.items()
        ]
        print_table(("TASK", "ADDRESS", "DENIED", "NETWORK"), rows)
    waiting = sum(task.state not in STARTED and not task.state.is_final for task in tasks)
    if change and waiting:
        complain("dctl", f"tasks that have not started ({waiting} now) keep their job's rules")


def live_guarding(connection: Connection, task: api.TaskInfo) -> api.Guarding | None:
    """None unless it runs, the caller may enter it, and its node answers."""
    if task.state in STARTED:
        with suppress(DSecError):
            return _ask(live_task(connection, task.id), None, retry_s=0)
    return None


def _ask(task: api.SandboxInfo, change: api.RuleChange | None, retry_s: float) -> api.Guarding:
    if task.ticket is None:
        raise Unavailable(f"you may not enter task {task.id}, or its node can't be reached")
    with Connection(task.ticket.url, task.ticket.token, retry_s=retry_s) as node:
        if change:
            return node.call(api.CHANGE_RULES, change)
        return node.call(api.GUARDING, api.Nothing())
