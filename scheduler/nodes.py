"""What can happen to a node: it joins, drops its link, is lost, is drained, or says how it is."""

from dsec.link import MAX_WARM_LAYERS, Heartbeat, Hello, Offer
from dsec.scheduler import ahead, pauses
from dsec.scheduler.attempts import lose, withdraw
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.decisions import Decision, Forget, Place, Stop
from dsec.scheduler.model import Node, Purpose
from dsec.scheduler.stopping import stop


def on_joined(cluster: Cluster, hello: Hello, now: float) -> list[Decision]:
    """Bring what the node has into line with what was placed on it."""
    if hello.name not in cluster.nodes or cluster.nodes[hello.name].offer != hello.offer:
        cluster.lanes.regroup()
    node = cluster.nodes.setdefault(hello.name, Node(name=hello.name, offer=hello.offer))
    node.offer, node.incarnation = hello.offer, hello.incarnation
    node.connected, node.problem, node.pressure, node.refusing = True, "", "", False
    node.catching_up, node.plan = bool(hello.attempts), None
    cluster.lanes.nodes_changed()

    decisions: list[Decision] = [
        Forget(node.name, stale) for stale in hello.attempts if stale not in node.attempts
    ]
    present = set(hello.attempts)
    for attempt in list(node.attempts.values()):
        has_run = attempt.started_at is not None or attempt.up_at is not None
        if attempt.id in present:
            pauses.take_as_running(cluster, attempt)
            if attempt.stopping:
                decisions.append(Stop(attempt))
        elif attempt.incarnation != node.incarnation or has_run:
            decisions += lose(cluster, attempt, f"node {node.name} came back without it", now)
        elif attempt.stopping or attempt.held or node.drained or not attempt.needs.fits(node.offer):
            decisions += withdraw(cluster, attempt)
        else:
            attempt.maybe_seen = False
            decisions.append(Place(attempt))
    return decisions


def on_disconnected(cluster: Cluster, name: str) -> None:
    """Its sandboxes run on, so nothing is lost yet."""
    cluster.nodes[name].connected = False
    cluster.lanes.nodes_changed()


def on_lost(cluster: Cluster, name: str, now: float) -> list[Decision]:
    """Requeue what can run again, and fail the rest."""
    on_disconnected(cluster, name)
    return [
        decision
        for attempt in list(cluster.nodes[name].attempts.values())
        for decision in lose(cluster, attempt, f"node {name} stopped responding", now)
    ]


def on_drain(cluster: Cluster, name: str, drained: bool) -> list[Decision]:
    node = cluster.nodes[name]
    node.drained = drained
    cluster.lanes.nodes_changed()
    return ahead.recall(node) if drained else []


def on_retiring(cluster: Cluster, name: str, retiring: bool) -> list[Decision]:
    """As a drain does, but apart from it, so that neither undoes the other."""
    node = cluster.nodes[name]
    node.retiring = retiring
    cluster.lanes.nodes_changed()
    return ahead.recall(node) if retiring else []


def on_offer(cluster: Cluster, name: str, offer: Offer) -> None:
    """What a node that is off is expected to offer."""
    cluster.nodes[name].offer = offer
    cluster.lanes.regroup()


def on_problem(cluster: Cluster, name: str, problem: str) -> None:
    """An empty `problem` says that it is over."""
    node = cluster.nodes[name]
    if bool(problem) != bool(node.problem):
        cluster.lanes.nodes_changed()
    node.problem = problem


def on_heartbeat(cluster: Cluster, name: str, heartbeat: Heartbeat) -> bool:
    """Returns whether a task may now have room that had none."""
    node = cluster.nodes[name]
    eased = (
        node.refusing
        or node.catching_up
        or node.relief is not None
        or (node.problem, node.pressure) != (heartbeat.problem, heartbeat.pressure)
        or heartbeat.shared_memory_bytes < node.shared_memory_bytes
    )
    on_problem(cluster, name, heartbeat.problem)
    node.pressure, node.refusing, node.catching_up = heartbeat.pressure, False, False
    node.shared_memory_bytes, node.plan = heartbeat.shared_memory_bytes, None
    if heartbeat.warm_layers is not None:
        node.layers = frozenset(heartbeat.warm_layers[:MAX_WARM_LAYERS])
    if node.relief:
        node.relief.heard = True
        if not node.pressure and node.relief.until <= cluster.now:
            node.relief = None
    return eased


def on_quiesce(cluster: Cluster) -> list[Decision]:
    """Place nothing more, and stop all that is placed."""
    cluster.quiesced = True
    return [
        decision
        for node in cluster.nodes.values()
        # The last first, so that none starts in the room of one that was just stopped.
        for attempt in reversed(node.attempts.values())
        for decision in stop(attempt, Purpose.EVICT)
    ]
