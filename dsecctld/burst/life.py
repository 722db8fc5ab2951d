"""One node, from its start until it has been given back.

Its row is written before anything is started, and deleted after the stop has succeeded. So a
controller that dies at any moment leaves its successor a row for all that may be running. A row
whose node is not enrolled is of one that was being stopped.
"""

import asyncio
import logging
import time

from msgspec import msgpack

from dsec import api
from dsec.config.burst import Pool
from dsec.dsecctld.burst import providers
from dsec.dsecctld.burst.launches import Launch, next_pause_s
from dsec.dsecctld.burst.script import node_script
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.tables import burst_nodes
from dsec.dsecctld.enrolment import enrol_node, revoke_enrolments
from dsec.dsecctld.idempotency import no_receipt
from dsec.errors import DSecError, StorageFailed
from dsec.hooks import HookFailed
from dsec.scheduler.nodes import on_retiring

log = logging.getLogger(__name__)


async def stored_launches(ctl: Controller) -> list[Launch]:
    rows = await ctl.database.read(lambda c: c.execute(burst_nodes.select()).all())
    return [
        Launch(
            node=row.node,
            id=row.launch_id,
            pool_name=row.pool_name,
            pool=msgpack.decode(row.pool, type=Pool),
            is_started=True,
            heard_at=time.monotonic(),
        )
        for row in rows
    ]


def enrolled_names(ctl: Controller) -> set[str]:
    return {each.name for each in ctl.tokens.enrolled.values()}


async def live(ctl: Controller, launch: Launch) -> None:
    if launch.is_started or await _start(ctl, launch):
        await launch.over.wait()
        await _give_back(ctl, launch)
    del ctl.bursts.launches[launch.node]


async def _start(ctl: Controller, launch: Launch) -> bool:
    """False if it failed so early that there is nothing to stop."""
    log.info("node %s is started, as %s", launch.node, launch.id)
    ctl.bursts.starts[launch.pool_name] += 1
    row = {
        "node": launch.node,
        "launch_id": launch.id,
        "pool_name": launch.pool_name,
        "pool": msgpack.encode(launch.pool),
    }
    try:
        credentials = await enrol_node(ctl, launch.node)
        await ctl.database.write(lambda connection: connection.execute(burst_nodes.insert(), row))
    except DSecError as error:
        fail(ctl, launch, str(error))
        return False
    try:
        await providers.start(launch, node_script(launch.pool, credentials))
    except HookFailed as error:
        fail(ctl, launch, str(error))
    launch.is_started, launch.heard_at = True, time.monotonic()
    return True


def fail(ctl: Controller, launch: Launch, cause: str) -> None:
    log.warning("node %s failed to start: %s", launch.node, cause)
    ctl.bursts.note_failure(launch, cause, time.monotonic())


async def _give_back(ctl: Controller, launch: Launch) -> None:
    name, peer, pause_s = launch.node, ctl.peers[launch.node], 0.0
    ctl.journal.record(on_retiring(ctl.cluster, name, True))
    peer.burst_note = f"being given back: {launch.cause}"
    forget = burst_nodes.delete().where(burst_nodes.c.node == name)
    while True:
        try:
            # It keeps its last results until they are on disk.
            if not await ctl.journal.settle():
                raise StorageFailed(ctl.journal.failure)
            if name in enrolled_names(ctl):
                await revoke_enrolments(ctl, None, api.Revocation(names=(name,)), no_receipt)
            await providers.stop(launch)
            await ctl.database.write(lambda connection: connection.execute(forget))
        except (DSecError, HookFailed) as error:
            log.warning("node %s can't be given back yet: %s", name, error)
            ctl.bursts.failures[launch.pool_name] += 1
            peer.burst_note = f"it can't be given back yet: {error}"
            await asyncio.sleep(pause_s := next_pause_s(pause_s, launch.pool))
        else:
            log.info("node %s is given back: %s", name, launch.cause)
            peer.burst_note = "it has been given back"
            return
