"""What a node answers to a health check, and its metrics."""

import os
import socket
import struct
from collections import Counter

from aiohttp import web

from dsec import __version__, api
from dsec.config import Monitoring
from dsec.dsecslurmd.attempt import Attempt
from dsec.dsecslurmd.node import Node
from dsec.errors import Unauthenticated, Unavailable
from dsec.metrics import Family, counter, exposition, gauge, is_scraper
from dsec.serving import add_route
from dsec.states import State

_UCRED = struct.Struct("iII")
_PHASES = ("starting", "running", "paused", "ended")


def add_monitoring(app: web.Application, node: Node, config: Monitoring) -> None:
    def check_reader(http: web.Request) -> None:
        if not (is_scraper(config, http) or _is_from_owner(http)):
            raise Unauthenticated("a node's metrics need the token of [monitoring]")

    async def health(caller: None, query: api.HealthQuery) -> api.Health:
        # Strangers read these, so they hold no cause.
        if query.ready and not node.is_linked:
            raise Unavailable("the node has no link to the controller")
        if query.ready and node.problem():
            raise Unavailable("the node has drained itself; dinfo says why")
        return api.Health(version=__version__)

    async def metrics(caller: None, request: api.Nothing) -> web.Response:
        return exposition(app, _families(node))

    add_route(app, api.HEALTH, lambda http: None, health)
    add_route(app, api.METRICS, check_reader, metrics)


def _is_from_owner(http: web.Request) -> bool:
    connection = http.get_extra_info("socket")
    if connection is None or connection.family != socket.AF_UNIX:
        return False
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    return _UCRED.unpack(credentials)[1] in (0, os.geteuid())


def _families(node: Node) -> list[Family]:
    health, now = node.health, node.heartbeat()
    phases = Counter(map(_phase, node.attempts.values()))
    ended = {state.value: health.ended[state] for state in State if state.is_final}
    failing = {check: bool(finding) for check, finding in health.findings.items()}
    failing["disk_space"] = bool(node.disk_problem())
    return [
        gauge("node_linked", "1 while it has a link to the controller.", node.is_linked),
        gauge("node_check_failing", "1 for each that keeps it drained.", failing, "check"),
        gauge("node_under_pressure", "1 while it overcommits no more.", bool(now.pressure)),
        gauge("node_store_away", "1 while the store does not answer.", bool(now.store_outage)),
        gauge("node_sandboxes", "Its sandboxes.", {p: phases[p] for p in _PHASES}, "phase"),
        counter("node_attempts_ended", "As the node judged them.", ended, "state"),
        counter("node_failed_starts", "Through anyone's fault.", health.failed_starts),
        *health.starts.families("node_starts", "Starts, from admission until they ran"),
        gauge("node_shared_memory_bytes", "In use, and not reserved.", now.shared_memory_bytes),
        counter("node_layer_fetched_bytes", "From the store, decompressed.", now.fetched_bytes),
        gauge("node_layer_cache_bytes", "Layers on its disk.", now.cached_bytes),
        gauge("node_layer_cache_bound_bytes", "The most that it keeps.", now.cache_bound_bytes),
    ]


def _phase(attempt: Attempt) -> str:
    if attempt.outcome:
        return "ended"
    return "paused" if attempt.pause_cause else "running" if attempt.started_at else "starting"
