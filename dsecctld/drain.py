"""Drains nodes, so that they finish what they run and take no more; or lets them take tasks."""

from dsec.api import Drain, Nothing
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.idempotency import Receipt
from dsec.dsecctld.identity import Caller
from dsec.errors import InvalidRequest, NotFound
from dsec.scheduler.nodes import on_drain


async def drain(ctl: Controller, caller: Caller, request: Drain, receipt: Receipt) -> Nothing:
    if not request.nodes:
        raise InvalidRequest("say which nodes")
    if unknown := set(request.nodes) - ctl.peers.keys():
        raise NotFound(f"there is no node {min(unknown)!r}; dinfo lists them")
    ctl.journal.check_writable()
    for name in set(request.nodes):
        ctl.peers[name].drain_reason = request.reason if request.drain else ""
        ctl.journal.record(on_drain(ctl.cluster, name, request.drain))
        ctl.journal.record_node(name)
    await ctl.journal.commit(receipt(Nothing()))
    return Nothing()
