"""Follows the plan in rounds: starts the nodes that stay needed, and drains those that don't."""

import asyncio
import secrets
import time

from dsec.config import Config
from dsec.config.burst import Pool
from dsec.dsecctld.burst import life, offers
from dsec.dsecctld.burst.launches import Launch
from dsec.dsecctld.burst.plan import Plan
from dsec.dsecctld.burst.polling import follow_slurm
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.peers import Peer
from dsec.link import Offer
from dsec.scheduler.model import Node
from dsec.scheduler.nodes import on_offer, on_retiring
from dsec.units import format_duration

_ROUND_S = 1
_OFF = "it starts when it is needed"


async def restore_bursts(ctl: Controller) -> None:
    """Before any request, since a job may ask for a node that is off."""
    config, launches = ctl.config, ctl.bursts.launches
    launches |= {launch.node: launch for launch in await life.stored_launches(ctl)}
    known = {name: offers.promised(config, pool, name) for name, pool in _members(config).items()}
    for name, launch in launches.items():
        known.setdefault(name, Offer(cpu_millis=1, memory_bytes=1, backends=()))
        launch.is_expiring = config.pool_of(name) != launch.pool_name
    for name, offer in known.items():
        node = ctl.cluster.nodes.setdefault(name, Node(name=name, offer=offer))
        ctl.peers.setdefault(name, Peer()).burst_note = "starting" if name in launches else _OFF
        node.retiring = name not in launches or launches[name].is_expiring
        on_offer(ctl.cluster, name, node.offer if name in launches else offer)


async def run_bursts(ctl: Controller) -> None:
    pools = [*ctl.config.burst.values(), *(each.pool for each in ctl.bursts.launches.values())]
    if not pools:
        return
    async with asyncio.TaskGroup() as tasks:
        for launch in ctl.bursts.launches.values():
            tasks.create_task(life.live(ctl, launch))
        if polls_s := [pool.poll_s for pool in pools if pool.is_slurm]:
            tasks.create_task(follow_slurm(ctl, min(polls_s)))
        steering = _Steering(ctl, tasks)
        while True:
            steering.round(time.monotonic())
            await asyncio.sleep(min(_ROUND_S, *(pool.poll_s for pool in pools)))


def _members(config: Config) -> dict[str, str]:
    """The pool of each name, in the order in which they are started."""
    return {node: name for name in config.burst for node in config.nodes_of_pool(name)}


class _Steering:
    def __init__(self, ctl: Controller, tasks: asyncio.TaskGroup) -> None:
        self._ctl, self._tasks, self._members = ctl, tasks, _members(ctl.config)
        # Since when the plan has been at odds with how each node stands.
        self._needed_since: dict[Node, float] = {}
        self._surplus_since: dict[Node, float] = {}

    def round(self, now: float) -> None:
        ctl, launches = self._ctl, self._ctl.bursts.launches
        ctl.journal.catch_up()
        enrolled = life.enrolled_names(ctl)
        for launch in launches.values():
            if not launch.over.is_set():
                self._observe(launch, launch.node in enrolled, now)
        serving, spare = self._candidates(now)
        has_builds = bool(ctl.catalog.queues)
        plan = Plan(ctl.cluster, ctl.config, serving, spare, has_builds)
        needed = set() if ctl.cluster.quiesced else plan.needed
        coming = {node for node in spare if node.name in launches and not node.connected}
        self._needed_since = {node: self._needed_since.get(node, now) for node in needed}
        self._surplus_since = {
            node: self._surplus_since.get(node, now) for node in plan.surplus | (coming - needed)
        }
        for node, pool in spare.items():
            if node in needed and node.name in launches:
                self._retire(node, False)
            elif node in needed and now - self._needed_since[node] >= pool.grow_after_s:
                self._launch(node, now)
        for launch in launches.values():
            if not launch.over.is_set():
                self._shrink(launch, now)
        self._explain()

    def _observe(self, launch: Launch, is_enrolled: bool, now: float) -> None:
        ctl, node = self._ctl, self._ctl.cluster.nodes[launch.node]
        silent_s = now - launch.heard_at
        if launch.is_started and not is_enrolled:
            launch.end("it has been revoked")
        elif node.connected:
            if not launch.has_joined:
                self._welcome(launch, node)
            launch.heard_at = now
        elif launch.has_joined:
            if silent_s > ctl.config.controller.node_timeout_s and not node.attempts:
                launch.end("it has stopped responding")
        elif launch.is_started and silent_s > launch.pool.start_timeout_s and not node.attempts:
            life.fail(ctl, launch, f"it did not join in {format_duration(silent_s)}")

    def _welcome(self, launch: Launch, node: Node) -> None:
        ctl = self._ctl
        launch.has_joined = True
        ctl.bursts.setbacks.pop(launch.pool_name, None)
        if ctl.config.burst.get(launch.pool_name) != launch.pool:
            return
        for name, pool_name in self._members.items():
            other = ctl.bursts.launches.get(name)
            if pool_name == launch.pool_name and not (other and other.has_joined):
                offer = offers.like_sibling(ctl.config, name, node.name, node.offer)
                if not (ctl.cluster.nodes[name].connected or ctl.cluster.nodes[name].attempts):
                    on_offer(ctl.cluster, name, offer)

    def _candidates(self, now: float) -> tuple[dict[Node, Pool], dict[Node, Pool]]:
        """The spare ones that can serve soonest come first: draining, starting, and then off."""
        ctl = self._ctl
        serving, draining, starting, off = (dict[Node, Pool]() for _ in range(4))
        for name, pool_name in self._members.items():
            node, pool = ctl.cluster.nodes[name], ctl.config.burst[pool_name]
            launch, setback = ctl.bursts.launches.get(name), ctl.bursts.setbacks.get(pool_name)
            if launch is None:
                if not (node.drained or node.connected or (setback and setback.until > now)):
                    off[node] = pool
            elif launch.over.is_set() or launch.is_expiring:
                continue
            elif not launch.has_joined:
                starting[node] = pool
            elif not node.retiring:
                serving[node] = pool
            elif node.connected and not (node.drained or node.problem):
                draining[node] = pool
        return serving, draining | starting | off

    def _launch(self, node: Node, now: float) -> None:
        ctl, pool_name = self._ctl, self._members[node.name]
        ctl.bursts.launches[node.name] = launch = Launch(
            node=node.name,
            id=f"dsec-{node.name}-{secrets.token_hex(4)}",
            pool_name=pool_name,
            pool=ctl.config.burst[pool_name],
            heard_at=now,
        )
        ctl.peers[node.name].burst_note = "starting"
        self._retire(node, False)
        self._tasks.create_task(life.live(ctl, launch))

    def _shrink(self, launch: Launch, now: float) -> None:
        ctl, node = self._ctl, self._ctl.cluster.nodes[launch.node]
        pool = ctl.config.burst.get(launch.pool_name, launch.pool)
        since = self._surplus_since.get(node)
        is_surplus = since is not None and now - since >= pool.shrink_after_s
        if is_surplus or launch.is_expiring or ctl.cluster.quiesced:
            self._retire(node, True)
        is_building = any(build.node == node.name for build in ctl.catalog.running.values())
        if node.retiring and not (node.attempts or is_building):
            launch.end("its time is up" if launch.is_expiring else "it is no longer needed")

    def _retire(self, node: Node, retiring: bool) -> None:
        if node.retiring != retiring:
            self._ctl.journal.record(on_retiring(self._ctl.cluster, node.name, retiring))

    def _explain(self) -> None:
        """For `dinfo`. While one starts or stops, whoever waits for that has the word."""
        ctl = self._ctl
        for name in self._members.keys() | ctl.bursts.launches.keys():
            launch, peer = ctl.bursts.launches.get(name), ctl.peers[name]
            if launch is None:
                setback = ctl.bursts.setbacks.get(self._members[name])
                failure = f"; the pool's last start failed: {setback.cause}" if setback else ""
                peer.burst_note = _OFF + failure
            elif launch.has_joined and not launch.over.is_set():
                is_retiring = ctl.cluster.nodes[name].retiring
                peer.burst_note = "it is given back when its tasks end" if is_retiring else ""
