"""`dinfo`: the nodes, like `sinfo`."""

import click

from dsec import api
from dsec.commands.display import format_gres, inert, print_json_list, print_table
from dsec.commands.entry import command
from dsec.commands.selection import json_option, partition_option
from dsec.errors import NotFound
from dsec.units import format_size
from libdsec.transport.blocking import Connection

_TITLES = (
    "NODE",
    "PARTITIONS",
    "STATE",
    "TASKS",
    "PAUSED",
    "CPUS",
    "MEMORY",
    "SHARED",
    "LOAD",
    "FETCHED",
    "CACHE",
    "BACKENDS",
    "FEATURES",
    "GRES",
    "REASON",
)


@command("dinfo")
@click.option("-h", "--noheader", is_flag=True, help="Print only the nodes' lines.")
@partition_option("-p")
@json_option
def main(noheader: bool, partitions: tuple[str, ...], as_json: bool) -> None:
    """List the nodes, and what their sandboxes go without. CPUS and MEMORY are reserved/offered.

    SHARED is the CPUs/memory that the limits of tasks which reserve nothing add up to. PAUSED is
    how many of the TASKS are. FETCHED is what the node has read of layers from the store, and
    CACHE what it keeps of them/may keep. A * marks the default partition.

    \b
    Example:
      dinfo --json
    """
    with Connection() as connection:
        nodes = connection.call(api.NODES, api.Nothing())
        known = connection.call(api.PARTITIONS, api.Nothing())
    labels = {each.name: each.name + "*" * each.default for each in known}
    if unknown := [name for name in partitions if name not in labels]:
        raise NotFound(f"there is no partition {unknown[0]!r}; choose from {', '.join(labels)}")
    if partitions:
        nodes = [node for node in nodes if set(partitions) & set(node.partitions)]
    if as_json:
        print_json_list(nodes)
        return
    print_table(_TITLES, (_row(node, labels) for node in nodes), show_headers=not noheader)
    if not noheader:
        _print_remarks("Latency classes", {n.name: [n.latency_classes or "none"] for n in nodes})
        _print_remarks("What nodes lack", {node.name: node.lacks for node in nodes})


def _row(node: api.NodeInfo, partition_labels: dict[str, str]) -> list[object]:
    return [
        node.name,
        ",".join(partition_labels[name] for name in node.partitions) or "-",
        node.state,
        node.task_count,
        node.paused_count,
        f"{node.used_cpu_millis / 1000:g}/{node.cpu_millis / 1000:g}",
        f"{format_size(node.used_memory_bytes)}/{format_size(node.memory_bytes)}",
        f"{node.shared_cpu_millis / 1000:g}/{format_size(node.shared_memory_bytes)}",
        f"{node.load:.2f}",
        format_size(node.fetched_bytes),
        f"{format_size(node.cached_bytes)}/{format_size(node.cache_bound_bytes)}",
        ",".join(node.backends) or "-",
        ",".join(node.features) or "-",
        format_gres(node.gres, node.used_gres) or "-",
        node.reason or node.pressure,
    ]


def _print_remarks(title: str, by_node: dict[str, list[str]]) -> None:
    """Each once, after the nodes that it is true of."""
    names_by_remark: dict[str, list[str]] = {}
    for name, remarks in by_node.items():
        for remark in remarks:
            names_by_remark.setdefault(remark, []).append(name)
    if names_by_remark:
        from hostlist import collect_hostlist

        print(f"\n{title}:")
        for remark, names in names_by_remark.items():
            print(inert(f"  {collect_hostlist(names)}: {remark}"))
