"""Which node gets a task: the least loaded of a few that are drawn from those with room.

Load counts every attempt from its placement, so a burst spreads before any node has reported it.
"""

from collections.abc import Callable
from random import Random
from typing import TypeVar

from dsec.scheduler.layers import Marks
from dsec.scheduler.model import Needs, Node

# Few enough that a choice costs the same on any cluster. A smaller cluster is searched whole.
CHOICES = 8
# How much more load a node may have, and still be preferred for holding a task's layers.
WARMTH = 0.25
# A node that was drawn for a task that reserves nothing gets its like, in the same pass, until its
# load has grown by this. They then share a frame, which costs the controller more than a task does.
RUN = 0.1

Cost = TypeVar("Cost", float, tuple[int, int, float])


def cheapest(
    nodes: list[Node], cost_of: Callable[[Node], Cost | None], random: Random
) -> Node | None:
    """A node whose cost is None won't do. It is dropped from the list, so none is tried twice."""
    best: tuple[Cost, str, Node] | None = None
    drawn = 0
    while drawn < min(CHOICES, len(nodes)):
        if len(nodes) > CHOICES:
            other = drawn + int(random.random() * (len(nodes) - drawn))
            nodes[drawn], nodes[other] = nodes[other], nodes[drawn]
        node = nodes[drawn]
        cost = cost_of(node)
        if cost is None:
            nodes[drawn] = nodes[-1]
            nodes.pop()
            continue
        drawn += 1
        if best is None or (cost, node.name) < best[:2]:
            best = cost, node.name, node
    return best[2] if best else None


def load(node: Node, needs: Needs) -> float:
    """The measure by which nodes with room are compared, less their `warmth`."""
    if needs.reserves_cpus:
        return node.used.cpu_millis / node.offer.cpu_millis
    cpu = (node.shared.cpu_millis + node.used.cpu_millis) / node.offer.cpu_millis
    return cpu + (node.shared.memory_bytes + node.used.memory_bytes) / node.offer.memory_bytes


def warmth(node: Node, layers: Marks) -> float:
    return WARMTH * len(layers & node.layers) / len(layers)
