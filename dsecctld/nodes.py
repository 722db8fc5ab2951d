"""Lists the nodes, for `dinfo`."""

from typing import Literal

from dsec.api import NodeInfo, Nothing
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.peers import Peer
from dsec.scheduler.model import Node
from dsec.states import State


async def list_nodes(ctl: Controller, caller: Caller, request: Nothing) -> list[NodeInfo]:
    return [_info(ctl.cluster.nodes[name], ctl.peers[name]) for name in sorted(ctl.peers)]


def _info(node: Node, peer: Peer) -> NodeInfo:
    offer, pressure = node.offer, node.pressure if node.connected else ""
    reasons = (
        "" if node.connected else "not responding",
        peer.drain_reason,
        node.problem,
        pressure,
    )
    return NodeInfo(
        name=node.name,
        state=_state(node),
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
        load=peer.load,
        backends=list(offer.backends),
        features=list(offer.features),
        lacks=list(offer.lacks),
        pid=peer.hello.pid if peer.hello and node.connected else None,
        version=peer.hello.release if peer.hello else "",
    )


def _state(node: Node) -> Literal["idle", "mixed", "allocated", "draining", "drained", "down"]:
    if not node.connected:
        return "down"
    if not node.usable:
        return "draining" if node.attempts else "drained"
    if not node.attempts:
        return "idle"
    used, offer = node.used, node.offer
    full = used.cpu_millis >= offer.cpu_millis or used.memory_bytes >= offer.memory_bytes
    return "allocated" if full else "mixed"
