"""Lists the nodes, partitions and QoS, for `dinfo` and `dctl show`."""

from collections import Counter, defaultdict

from dsec.api import NodeInfo, NodeState, Nothing, PartitionInfo, QosInfo, SiteInfo
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.peers import Peer
from dsec.scheduler.model import WHOLE_GPU, Node
from dsec.spec import is_gpu
from dsec.states import State


async def list_nodes(ctl: Controller, caller: Caller, request: Nothing) -> list[NodeInfo]:
    partitions = defaultdict(list)
    for partition in await list_partitions(ctl, caller, request):
        for name in partition.nodes:
            partitions[name].append(partition.name)
    nodes = ctl.cluster.nodes
    return [_info(nodes[name], ctl.peers[name], partitions[name]) for name in sorted(ctl.peers)]


async def list_partitions(ctl: Controller, caller: Caller, request: Nothing) -> list[PartitionInfo]:
    return [
        PartitionInfo(
            name=name,
            default=name == ctl.config.default_partition,
            max_time_s=partition.max_time_s,
            nodes=sorted(ctl.peers.keys() & (partition.node_names or ctl.peers)),
        )
        for name, partition in ctl.config.partitions.items()
    ]


async def show_site(ctl: Controller, caller: Caller, request: Nothing) -> SiteInfo:
    return SiteInfo(shared_paths=list(ctl.config.slurm.shared_paths))


async def list_qos(ctl: Controller, caller: Caller, request: Nothing) -> list[QosInfo]:
    return [
        QosInfo(
            name=name,
            default=name == ctl.config.defaults.qos,
            priority=qos.priority,
            preempts=list(qos.preempts),
            grace_s=qos.grace_s,
        )
        for name, qos in sorted(ctl.config.qos.items(), key=lambda each: -each[1].priority)
    ]


def _info(node: Node, peer: Peer, partitions: list[str]) -> NodeInfo:
    offer, pressure = node.offer, node.pressure if node.connected else ""
    state = state_of(node, peer)
    reasons = (
        "not responding" if state == "down" else peer.burst_note,
        peer.drain_reason,
        "" if state == "off" else node.problem,
        pressure,
        peer.heartbeat.store_outage if node.connected else "",
    )
    return NodeInfo(
        name=node.name,
        state=state,
        reason="; ".join(filter(None, reasons)),
        cpu_millis=offer.cpu_millis,
        used_cpu_millis=min(node.used.cpu_millis, offer.cpu_millis),
        memory_bytes=offer.memory_bytes,
        used_memory_bytes=min(node.used.memory_bytes, offer.memory_bytes),
        shared_cpu_millis=node.shared.cpu_millis,
        shared_memory_bytes=node.shared.memory_bytes,
        shared_used_memory_bytes=offer.memory_bytes - node.reservable_memory_bytes,
        pressure=pressure,
        task_count=sum(attempt.state is not State.PENDING for attempt in node.attempts.values()),
        load=peer.heartbeat.load,
        fetched_bytes=peer.heartbeat.fetched_bytes,
        cached_bytes=peer.heartbeat.cached_bytes,
        cache_bound_bytes=peer.heartbeat.cache_bound_bytes,
        backends=list(offer.backends),
        features=list(offer.features),
        partitions=partitions,
        gres=offer.gres,
        used_gres=_used_gres(node),
        latency_classes=offer.latency_classes,
        paused_count=sum(attempt.state is State.PAUSED for attempt in node.attempts.values()),
        lacks=list(offer.lacks),
        pid=peer.hello.pid if peer.hello and node.connected else None,
        version=peer.hello.release if peer.hello else "",
    )


def _used_gres(node: Node) -> dict[str, int]:
    """What was asked for without a type is shown on the first types that have any left."""
    # Shares of GPUs are added up, and rounded up.
    untyped = Counter(
        {k: -(-n // WHOLE_GPU) if is_gpu(k) else n for k, n in node.gres_used.items()}
    )
    used = {key: untyped[key] if ":" in key else 0 for key in node.offer.gres}
    for key, count in used.items():
        untyped[key.partition(":")[0]] -= count
    for key, count in node.offer.gres.items():
        name = key.partition(":")[0]
        taken = max(min(untyped[name], count - used[key]), 0)
        used[key] += taken
        untyped[name] -= taken
    return used


def state_of(node: Node, peer: Peer) -> NodeState:
    if not node.connected:
        return "off" if peer.burst_note and not node.attempts else "down"
    if not node.usable:
        return "draining" if node.attempts else "drained"
    if not node.attempts:
        return "idle"
    used, offer = node.used, node.offer
    full = used.cpu_millis >= offer.cpu_millis or used.memory_bytes >= offer.memory_bytes
    return "allocated" if full else "mixed"
