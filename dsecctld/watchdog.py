"""Gives up on nodes that stay silent. For one not yet heard, that counts from the start."""

import asyncio
import logging
import time

from dsec.dsecctld.controller import Controller
from dsec.dsecctld.images import building, snapshots
from dsec.dsecctld.links import hang_up
from dsec.scheduler.nodes import on_lost

# Silence is counted in rounds, so time in which the controller itself stood still is not held
# against a node.
_ROUNDS = 10

log = logging.getLogger(__name__)


async def watch_nodes(ctl: Controller) -> None:
    while True:
        await asyncio.sleep(ctl.config.controller.node_timeout_s / _ROUNDS)
        async with ctl.ending:
            for name, peer in ctl.peers.items():
                peer.silent_rounds += 1
                if peer.silent_rounds == _ROUNDS + 1:
                    give_up_on(ctl, name)


def give_up_on(ctl: Controller, name: str) -> None:
    """Hold `ctl.ending`."""
    count = len(ctl.cluster.nodes[name].attempts)
    if count or not ctl.peers[name].burst_note:
        log.warning("node %s is lost, with %d attempts", name, count)
    hang_up(ctl.peers[name])
    ctl.peers[name].rivals.clear()
    ctl.journal.record(on_lost(ctl.cluster, name, time.time()))
    building.on_node_lost(ctl, name)
    snapshots.on_node_lost(ctl.catalog, name)
