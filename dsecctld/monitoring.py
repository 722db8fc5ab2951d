"""The controller's health and metrics, and where Prometheus finds the nodes."""

import asyncio
from collections import Counter
from typing import get_args
from urllib.parse import urlsplit

from aiohttp import web

from dsec import __version__, api
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.identity import Scope, identify
from dsec.dsecctld.nodes import state_of
from dsec.errors import Unavailable
from dsec.metrics import Family, counter, exposition, gauge, is_scraper
from dsec.openapi import describe
from dsec.scheduler import room
from dsec.serving import ROUTES, add_route
from dsec.states import UNFINISHED, State

_NODE_STATES = get_args(api.NodeState)
# A scrape lets other work in after so many, and after each node.
_JOBS_AT_A_TIME = 2000


def add_monitoring(app: web.Application, ctl: Controller) -> None:
    def check_reader(http: web.Request) -> None:
        """No metric names a user, a job or a project, so whoever may run `dinfo` may read them."""
        if not is_scraper(ctl.config.monitoring, http):
            identify(ctl.tokens, Scope.JOBS, http)

    async def health(caller: None, query: api.HealthQuery) -> api.Health:
        # Strangers read this, so it holds no path.
        if query.ready and ctl.journal.failure:
            raise Unavailable("the controller can't write its database")
        return api.Health(version=__version__)

    async def metrics(caller: None, request: api.Nothing) -> web.Response:
        return exposition(app, [*_own(ctl), *await _tasks(ctl), *_nodes(ctl), *_pools(ctl)])

    async def targets(caller: None, request: api.Nothing) -> list[api.TargetGroup]:
        return [
            api.TargetGroup(targets=[url.netloc], labels={"node": name, "__scheme__": url.scheme})
            for name, peer in sorted(ctl.peers.items())
            if (url := urlsplit(peer.tcp_url)).netloc
            and state_of(ctl.cluster.nodes[name], peer) != "off"
        ]

    async def description(caller: None, request: api.Nothing) -> dict[str, object]:
        return describe(app[ROUTES])

    add_route(app, api.HEALTH, lambda http: None, health)
    add_route(app, api.METRICS, check_reader, metrics)
    add_route(app, api.SCRAPE_TARGETS, check_reader, targets)
    add_route(app, api.OPENAPI, check_reader, description)


def _own(ctl: Controller) -> list[Family]:
    journal = ctl.journal
    ended = {state.value: journal.ended[state] for state in State if state.is_final}
    return [
        gauge("epoch", "Grows with each start of a controller.", ctl.epoch),
        gauge("database_writable", "0 while commits fail.", not journal.failure),
        gauge("quiesced", "1 once `dsec down` has ended all placing.", ctl.cluster.quiesced),
        gauge("builds_running", "Images and folders that nodes build.", len(ctl.catalog.running)),
        counter("tasks_ended", "Tasks whose end was committed.", ended, "state"),
        *journal.commits.families("commits", "Commits of the journal"),
        *journal.passes.families("scheduling_passes", "Scheduling passes"),
    ]


def _pools(ctl: Controller) -> list[Family]:
    def by_pool(counts: Counter[str]) -> dict[str, int]:
        return dict.fromkeys(ctl.config.burst, 0) | counts

    bursts = ctl.bursts
    held = Counter(launch.pool_name for launch in bursts.launches.values())
    return [
        gauge("burst_nodes", "Asked for, and not yet given back.", by_pool(held), "pool"),
        counter("burst_starts", "Nodes that were asked for.", by_pool(bursts.starts), "pool"),
        counter("burst_failures", "Of starts and of stops.", by_pool(bursts.failures), "pool"),
    ]


async def _tasks(ctl: Controller) -> list[Family]:
    states: Counter[State] = Counter()
    for node in list(ctl.cluster.nodes.values()):
        states.update(attempt.state for attempt in node.attempts.values())
        await asyncio.sleep(0)
    waiting = Counter(dict.fromkeys(("turn", "release", "import", "dependency"), 0))
    waiting["turn"] = states[State.PENDING]
    for number, job in enumerate(list(ctl.cluster.jobs.values()), 1):
        for what, tasks in zip(waiting, job.waiting_places, strict=True):
            waiting[what] += len(tasks)
        if not number % _JOBS_AT_A_TIME:
            await asyncio.sleep(0)
    states[State.PENDING] = waiting.total()
    by_state = {state.value: states[state] for state in State if state in UNFINISHED}
    return [
        gauge("jobs", "Jobs with an unfinished task.", len(ctl.cluster.jobs)),
        gauge("tasks", "Unfinished tasks.", by_state, "state"),
        gauge("tasks_pending", "PENDING tasks, by what they wait for.", waiting, "awaits"),
    ]


def _nodes(ctl: Controller) -> list[Family]:
    nodes = ctl.cluster.nodes
    states = Counter(state_of(node, ctl.peers[name]) for name, node in nodes.items())
    usable = {name: node.usable for name, node in nodes.items()}
    families = [
        gauge("nodes", "As dinfo shows them.", {s: states[s] for s in _NODE_STATES}, "state"),
        gauge("node_usable", "0 if it is down or drained.", usable, "node"),
    ]
    size: dict[str, Counter[str]] = {}
    free: dict[str, Counter[str]] = {}
    for name, partition in ctl.config.partitions.items():
        size[name], free[name] = Counter(), Counter()
        for member in nodes.keys() & (partition.node_names or nodes):
            if nodes[member].usable:
                room.add(size[name], room.size_of(nodes[member]))
                room.add(free[name], {p: max(n, 0) for p, n in room.free_on(nodes[member]).items()})
    for unit, scale, pools in (
        ("cpus", 1000, {"reserved": room.RESERVED_CPU, "shared": room.SHARED_CPU}),
        ("memory_bytes", 1, {"reserved": room.RESERVED_MEMORY, "shared": room.SHARED_MEMORY}),
    ):
        for word, amounts in (("offered", size), ("free", free)):
            series = {
                f"{name} {label}": amounts[name][pool] / scale
                for name in amounts
                for label, pool in pools.items()
            }
            name = f"partition_{word}_{unit}"
            families.append(gauge(name, "On its usable nodes.", series, "partition kind"))
    return families
