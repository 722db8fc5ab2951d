"""`sinfo`: partitions and nodes, in Slurm's format. Nodes that print alike share a line."""

import time
from collections.abc import Callable
from typing import NamedTuple

import click
from hostlist import collect_hostlist

from dsec import api
from dsec.commands import selection
from dsec.commands.display import format_gres
from dsec.contrib.slurm.layout import Field, Layout
from dsec.contrib.slurm.program import accepted, slurm_command
from dsec.errors import InvalidRequest
from dsec.units import MIB, format_duration
from libdsec.transport.blocking import Connection

_SHORT_STATES = {
    "idle": "idle",
    "mixed": "mix",
    "allocated": "alloc",
    "draining": "drng",
    "drained": "drain",
    "down": "down",
    # Slurm's mark for a node that is powered down until it is needed.
    "off": "idle~",
}
_STATE_FILTERS = {name: {state} for state, code in _SHORT_STATES.items() for name in (state, code)}
_STATE_FILTERS |= {
    "drain": {"draining", "drained"},
    "all": set(_SHORT_STATES),
    "idle": {"idle", "off"},
}
_BUSY = ("mixed", "allocated", "draining")
# These add up a line's nodes. Any other field parts those that differ in it.
_TOTALS = frozenset("NDCFA")


class _Line(NamedTuple):
    partition: api.PartitionInfo
    nodes: list[api.NodeInfo]


def _of_node(read: Callable[[api.NodeInfo], object]) -> Callable[[_Line], object]:
    return lambda line: read(line.nodes[0]) if line.nodes else "n/a"


def cpus_of(node: api.NodeInfo) -> tuple[int, int]:
    """Those that are allocated, and all. A part of one counts as one."""
    return -(-node.used_cpu_millis // 1000), -(-node.cpu_millis // 1000)


def _cpus(line: _Line) -> str:
    counts = [(*cpus_of(node), node.state in ("idle", "off", "mixed")) for node in line.nodes]
    used, total = sum(count[0] for count in counts), sum(count[1] for count in counts)
    idle = sum(count[1] - count[0] for count in counts if count[2])
    return f"{used}/{idle}/{total - used - idle}/{total}"


def _nodes(line: _Line) -> list[str]:
    busy = sum(node.state in _BUSY for node in line.nodes)
    idle = sum(node.state in ("idle", "off") for node in line.nodes)
    return [str(n) for n in (busy, idle, len(line.nodes) - busy - idle, len(line.nodes))]


def _limit(line: _Line) -> str:
    return format_duration(limit_s) if (limit_s := line.partition.max_time_s) else "infinite"


_FIELDS: dict[str, Field[_Line]] = {
    "Partition": Field("P", "PARTITION", lambda x: x.partition.name + "*" * x.partition.default),
    "PartitionName": Field("R", "PARTITION", lambda x: x.partition.name),
    "Available": Field("a", "AVAIL", lambda x: "up"),
    "Time": Field("l", "TIMELIMIT", _limit),
    "Size": Field("s", "JOB_SIZE", lambda x: "1-infinite"),
    "Root": Field("r", "ROOT", lambda x: "no"),
    "OverSubscribe": Field("h", "OVERSUBSCRIBE", lambda x: "NO"),
    "Groups": Field("g", "GROUPS", lambda x: "all"),
    "Nodes": Field("D", "NODES", lambda x: len(x.nodes)),
    "NodeList": Field("N", "NODELIST", lambda x: collect_hostlist([n.name for n in x.nodes])),
    "NodeAI": Field("A", "NODES(A/I)", lambda x: "/".join(_nodes(x)[:2])),
    "NodeAIOT": Field("F", "NODES(A/I/O/T)", lambda x: "/".join(_nodes(x))),
    "CPUsState": Field("C", "CPUS(A/I/O/T)", _cpus),
    "NodeHost": Field("n", "HOSTNAMES", _of_node(lambda n: n.name)),
    "StateCompact": Field("t", "STATE", _of_node(lambda n: _SHORT_STATES[n.state])),
    "StateLong": Field("T", "STATE", _of_node(lambda n: n.state.replace("off", "idle~"))),
    "CPUs": Field("c", "CPUS", _of_node(lambda n: cpus_of(n)[1])),
    "CPUsLoad": Field("O", "CPU_LOAD", _of_node(lambda n: f"{n.load:.2f}")),
    "SocketCoreThread": Field("z", "S:C:T", _of_node(lambda n: f"{cpus_of(n)[1]}:1:1")),
    "Memory": Field("m", "MEMORY", _of_node(lambda n: n.memory_bytes // MIB)),
    "AllocMem": Field("", "ALLOCMEM", _of_node(lambda n: n.used_memory_bytes // MIB)),
    "FreeMem": Field("e", "FREE_MEM", _of_node(lambda n: "N/A")),
    "Disk": Field("d", "TMP_DISK", _of_node(lambda n: 0)),
    "Weight": Field("w", "WEIGHT", _of_node(lambda n: 1)),
    "Features": Field("f", "AVAIL_FEATURES", _of_node(lambda n: ",".join(n.features) or "(null)")),
    "Gres": Field("G", "GRES", _of_node(lambda n: format_gres(n.gres) or "(null)")),
    "GresUsed": Field("", "GRES_USED", _of_node(lambda n: format_gres(n.used_gres) or "(null)")),
    "Reason": Field("E", "REASON", _of_node(lambda n: n.reason or "none")),
    "User": Field("u", "USER", _of_node(lambda n: "Unknown")),
    "Timestamp": Field("H", "TIMESTAMP", _of_node(lambda n: "Unknown")),
}
# P and N stand for the widths that the longest names need.
_FORMATS = {
    "plain": "%{P}P %.5a %.10l %.6D %.6t %N",
    "plain long": "%{P}P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
    "nodes": "%{N}N %.6D %.{P}P %6t",
    "nodes long": "%{N}N %.6D %.{P}P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
    "summary": "%{P}P %.5a %.10l %.16F %N",
    "reasons": "%20E %9u %19H %N",
    "reasons long": "%20E %12u %19H %6t %N",
}


@slurm_command("sinfo")
@selection.partition_option("-p")
@selection.list_option("-t", "--states", metavar="STATES", help="Only nodes in these states.")
@click.option("-n", "--nodes", "names", metavar="NODES", help="Only these nodes.")
@click.option("-N", "--Node", "by_node", is_flag=True, help="Give each node a line.")
@click.option("-s", "--summarize", is_flag=True, help="Give each partition a line.")
@click.option("-R", "--list-reasons", is_flag=True, help="Say why nodes take no tasks.")
@click.option("-l", "--long", is_flag=True, help="Print more fields.")
@click.option("-h", "--noheader", is_flag=True, help="Print no header.")
@click.option(
    "-o", "--format", "codes", metavar="FORMAT", envvar="SINFO_FORMAT", help="Fields, by % codes."
)
@click.option("-O", "--Format", "named", metavar="FIELDS", help="Fields, by name.")
@accepted("-a", "--all")
@accepted("-e", "--exact")
@accepted("--local")
def main(
    partitions: tuple[str, ...],
    states: tuple[str, ...],
    names: str | None,
    codes: str | None,
    named: str | None,
    by_node: bool,
    summarize: bool,
    list_reasons: bool,
    long: bool,
    noheader: bool,
) -> None:
    """List DSec's partitions and nodes.

    \b
    Examples:
      sinfo
      sinfo -N -o '%N %T %C'
    """
    with Connection() as connection:
        nodes = connection.call(api.NODES, api.Nothing())
        known = connection.call(api.PARTITIONS, api.Nothing())
    kind = (
        "reasons" if list_reasons else "summary" if summarize else "nodes" if by_node else "plain"
    )
    usual = _FORMATS.get(f"{kind} long" if long else kind, _FORMATS[kind]).format(
        P=max([9, *(len(partition.name) + 1 for partition in known)]),
        N=max([9, *(len(node.name) + 1 for node in nodes)]),
    )
    layout = Layout(_FIELDS, named or codes or usual, by_name=bool(named))
    allowed = _allowed_states(states or (("drain", "down") if list_reasons else ("all",)))
    chosen = None if names is None else selection.parse_nodes([names])
    nodes = [n for n in nodes if n.state in allowed and (chosen is None or n.name in chosen)]
    known = [partition for partition in known if not partitions or partition.name in partitions]
    if by_node:
        lines = [_Line(p, [node]) for node in nodes for p in known if p.name in node.partitions]
    else:
        lines = _merged(layout, known, nodes)
    if long and not noheader:
        print(time.ctime())
    layout.print(lines, header=not noheader)


def _allowed_states(words: tuple[str, ...]) -> set[str]:
    for word in words:
        if word.lower() not in _STATE_FILTERS:
            raise InvalidRequest(f"{word!r} is not a state; choose from {', '.join(_SHORT_STATES)}")
    return {state for word in words for state in _STATE_FILTERS[word.lower()]}


def _merged(
    layout: Layout[_Line], partitions: list[api.PartitionInfo], nodes: list[api.NodeInfo]
) -> list[_Line]:
    parting = [field for field in layout.fields if field.code not in _TOTALS]
    names_partitions = any(field.code in ("P", "R") for field in parting)
    lines: dict[tuple[object, ...], _Line] = {}
    for partition in partitions:
        members = [[node] for node in nodes if partition.name in node.partitions]
        for member in members or [[]] * names_partitions:
            key = tuple(field.read(_Line(partition, member)) for field in parting)
            line = lines.setdefault(key, _Line(partition, []))
            line.nodes.extend(node for node in member if node not in line.nodes)
    return list(lines.values())
