"""`dinfo`: the nodes, like `sinfo`."""

import click

from dsec import api
from dsec.commands.display import inert, print_json_list, print_table
from dsec.commands.entry import command
from dsec.commands.selection import json_option
from dsec.units import format_size
from libdsec.transport.blocking import Connection

_TITLES = (
    "NODE",
    "STATE",
    "TASKS",
    "CPUS",
    "MEMORY",
    "SHARED",
    "LOAD",
    "BACKENDS",
    "FEATURES",
    "REASON",
)


@command("dinfo")
@click.option("-h", "--noheader", is_flag=True, help="Print only the nodes' lines.")
@json_option
def main(noheader: bool, as_json: bool) -> None:
    """List the nodes, and what their sandboxes go without. CPUS and MEMORY are reserved/offered.

    SHARED is the CPUs/memory that the limits of tasks which reserve nothing add up to.

    \b
    Example:
      dinfo --json
    """
    with Connection() as connection:
        nodes = connection.call(api.NODES, api.Nothing())
    if as_json:
        print_json_list(nodes)
        return
    print_table(_TITLES, map(_row, nodes), show_headers=not noheader)
    if not noheader:
        _print_lacks(nodes)


def _row(node: api.NodeInfo) -> list[object]:
    return [
        node.name,
        node.state,
        node.task_count,
        f"{node.used_cpu_millis / 1000:g}/{node.cpu_millis / 1000:g}",
        f"{format_size(node.used_memory_bytes)}/{format_size(node.memory_bytes)}",
        f"{node.shared_cpu_millis / 1000:g}/{format_size(node.shared_memory_bytes)}",
        f"{node.load:.2f}",
        ",".join(node.backends) or "-",
        ",".join(node.features) or "-",
        node.reason or node.pressure,
    ]


def _print_lacks(nodes: list[api.NodeInfo]) -> None:
    names_by_lack: dict[str, list[str]] = {}
    for node in nodes:
        for lack in node.lacks:
            names_by_lack.setdefault(lack, []).append(node.name)
    if names_by_lack:
        from hostlist import collect_hostlist

        print("\nWhat nodes lack:")
        for lack, names in names_by_lack.items():
            print(inert(f"  {collect_hostlist(names)}: {lack}"))
