"""Placing tasks that reserve nothing: interactive ones, and those that oversubscribe.

Their limits may add up to a multiple of a node's size. What they really use only the node knows,
so it gets them a few at a time, and none while it reports pressure.
"""

from dsec.link import Offer
from dsec.scheduler.model import Needs, Node

# Enough to keep a node busy through a round trip, and few enough that its pressure is heard
# before much more has landed on it.
_STARTING_PER_CPU = 16
_MIN_STARTING = 32
_MAX_STARTING = 256


def most_starting(offer: Offer) -> int:
    return min(max(_STARTING_PER_CPU * offer.cpu_millis // 1000, _MIN_STARTING), _MAX_STARTING)


def least_loaded_with_room(nodes: list[Node], needs: Needs) -> Node | None:
    return min((node for node in nodes if _has_room(node, needs)), key=_load, default=None)


def _has_room(node: Node, needs: Needs) -> bool:
    if node.pressure or node.refusing or node.shared_starting >= most_starting(node.offer):
        return False
    cpu_millis, memory_bytes = needs.capacity(node.offer)
    return (
        node.shared.cpu_millis + needs.cpu_millis <= cpu_millis
        and node.shared.memory_bytes + needs.memory_bytes <= memory_bytes
    )


def _load(node: Node) -> float:
    cpu = (node.shared.cpu_millis + node.used.cpu_millis) / node.offer.cpu_millis
    return cpu + (node.shared.memory_bytes + node.used.memory_bytes) / node.offer.memory_bytes
