"""Placing tasks that reserve nothing: interactive ones, and those that oversubscribe.

Their limits may add up to a multiple of a node's size. What they really use only the node knows,
so it gets them a few at a time, and none while it reports pressure.
"""

from dsec.link import Offer
from dsec.scheduler.model import Node

# Enough to keep a node busy through a round trip, and few enough that its pressure is heard
# before much more has landed on it.
_STARTING_PER_CPU = 16
_MIN_STARTING = 32
_MAX_STARTING = 256


def most_starting(offer: Offer) -> int:
    return min(max(_STARTING_PER_CPU * offer.cpu_millis // 1000, _MIN_STARTING), _MAX_STARTING)


def takes_more(node: Node) -> bool:
    return not (node.pressure or node.refusing or node.shared_starting >= most_starting(node.offer))
