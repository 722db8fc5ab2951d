"""`scontrol`: shows jobs, nodes and partitions as Slurm does, and steers jobs without a word."""

import os
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import groupby
from typing import Literal

import click
from hostlist import collect_hostlist

from dsec import api
from dsec.commands import selection, updating
from dsec.commands.asking import ask
from dsec.commands.display import inert
from dsec.contrib.slurm import descriptions, records
from dsec.contrib.slurm.program import accepted, slurm_command
from dsec.contrib.slurm.squeue import NO_SUCH_JOB
from dsec.errors import InvalidRequest, NotFound
from libdsec.transport.blocking import Connection

_ACTIONS: dict[str, Literal["hold", "release", "requeue", "pause", "resume"]] = {
    "hold": "hold",
    "uhold": "hold",
    "release": "release",
    "requeue": "requeue",
    "suspend": "pause",
    "resume": "resume",
}
_KINDS = {
    **dict.fromkeys(("job", "jobs", "jobid"), "job"),
    **dict.fromkeys(("node", "nodes", "nodename"), "node"),
    **dict.fromkeys(("part", "partition", "partitions", "partitionname"), "partition"),
    **dict.fromkeys(("hostname", "hostnames"), "hostnames"),
    "hostlist": "hostlist",
}


@slurm_command("scontrol", context_settings={"help_option_names": ["-h", "--help"]})
@click.option("-o", "--oneliner", is_flag=True, help="Give each record one line.")
@accepted("-a", "--all")
@accepted("-d", "--details", multiple=True)
@accepted("-Q", "--quiet")
@click.argument("verb", type=click.Choice(["show", "update", *_ACTIONS], case_sensitive=False))
@click.argument("words", nargs=-1, required=True)
def main(verb: str, words: tuple[str, ...], oneliner: bool) -> int:
    """Show a DSec job, node, partition, hostnames or hostlist, or steer jobs.

    \b
    Examples:
      scontrol show job 12
      scontrol update JobId=12 TimeLimit=30
      scontrol release 12
    """
    if verb == "show":
        return _show(words, oneliner)
    if verb == "update":
        click.get_current_context().invoke(updating.update, words=words)
        return 0
    ids = records.parse_ids(word.rpartition("=")[2] for word in words if word.lower() != "job")
    ask(api.STEER, api.Steering(action=_ACTIONS[verb], ids=ids))
    return 0


def _show(words: tuple[str, ...], oneliner: bool) -> int:
    first, _, value = words[0].partition("=")
    kind, names = _KINDS.get(first.lower()), [*filter(None, [value]), *words[1:]]
    if kind is None:
        known = ", ".join(dict.fromkeys(_KINDS.values()))
        raise InvalidRequest(f"can't show {first!r}; choose from {known}")
    if kind.startswith("host"):
        hosts = selection.parse_nodes(names or [os.environ.get("SLURM_JOB_NODELIST", "")])
        # Slurm keeps the order, where `collect_hostlist` sorts.
        alike = groupby(hosts, lambda host: host.rstrip("0123456789"))
        folded = ",".join(collect_hostlist(list(group)) for _, group in alike)
        print("\n".join(map(inert, hosts)) if kind == "hostnames" else inert(folded))
        return 0
    with Connection() as connection:
        if kind == "job":
            return _show_jobs(connection, records.parse_ids(names), oneliner)
        nodes = connection.call(api.NODES, api.Nothing())
        if kind == "node":
            found = {node.name: descriptions.of_node(node) for node in nodes}
        else:
            partitions = connection.call(api.PARTITIONS, api.Nothing())
            found = {each.name: descriptions.of_partition(each, nodes) for each in partitions}
    chosen = selection.parse_nodes(names) if names else tuple(found)
    if unknown := [name for name in chosen if name not in found]:
        raise NotFound(f"{kind.title()} {unknown[0]} not found")
    _print((found[name] for name in chosen), oneliner)
    return 0


def _show_jobs(connection: Connection, ids: tuple[str, ...], oneliner: bool) -> int:
    found = []
    if not ids or records.known_ids(connection, ids) == ids:
        since = None if ids else datetime.now(UTC) - records.RECENT
        found = records.find_records(connection, api.TaskFilter(ids=ids), ended=True, since=since)
    if not found:
        click.echo(NO_SUCH_JOB if ids else "No jobs in the system", err=bool(ids))
        return int(bool(ids))
    _print(([*descriptions.of_job(record), ""] for record in found), oneliner)
    return 0


def _print(found: Iterable[list[str]], oneliner: bool) -> None:
    for lines in found:
        print(" ".join(map(inert, lines)) if oneliner else "\n   ".join(map(inert, lines)) + "\n")
