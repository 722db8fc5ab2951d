"""Ends a node that its controller has left for good, so that a borrowed machine is not kept."""

import asyncio

from dsec.dsecslurmd.node import Node
from dsec.errors import Unavailable
from dsec.units import format_duration

# Counted in rounds, so that time in which the node stood still does not count.
_ROUNDS = 20


async def give_up_when_orphaned(node: Node, patience_s: float) -> None:
    rounds = 0
    while rounds <= _ROUNDS:
        await asyncio.sleep(patience_s / _ROUNDS)
        rounds = 0 if node.is_linked else rounds + 1
    raise Unavailable(f"no controller has answered for {format_duration(patience_s)}")
