"""One live container, and how it is reached again and ended."""

import asyncio
import os
import signal
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from dsec.backends.agent.channel import AgentLost
from dsec.backends.agent.launcher import connect
from dsec.backends.agent.messages import Confinement
from dsec.backends.agent.protocol import Agent
from dsec.backends.container.guards import Guardians, Guards
from dsec.backends.container.packer import Packer, Subject
from dsec.backends.container.recipe import command_steps
from dsec.backends.container.stillness import Stillness
from dsec.backends.container.totals import Totals, read_totals
from dsec.backends.interface import SnapshotSpec, User
from dsec.fsmount.on_demand import Reader
from dsec.plan import NO_READINGS, Owner, Plan, Readings, RunPlan
from dsec.qos import reclaim
from dsec.qos.classes import Classes
from dsec.qos.freezer import Freezer
from dsec.qos.limits import Limiter, Limits, OomKills, OomWatch, Usage
from dsec.qos.network import unrouted
from dsec.stacks import Packed

# How long an agent gets to answer or to exit, before it counts as hung.
AGENT_PATIENCE_S = 30


class Handle(msgspec.Struct, frozen=True, kw_only=True):
    """Saved on the node, so a new field needs a default."""

    pid: int
    limits: Limits
    owner: Owner
    id_count: int
    sink_slots: tuple[int, int]
    # What it holds in the node's cache of layers.
    held: tuple[str, ...] = ()
    reader: Reader | None = None
    for_calls: bool = False


@dataclass(frozen=True, kw_only=True)
class Services:
    """What all containers of a node share."""

    limiter: Limiter
    classes: Classes
    freezer: Freezer
    packer: Packer
    guardians: Guardians
    run_abandonable: RunPlan


class Container:
    screen = None

    def __init__(
        self,
        agent: Agent,
        socket_path: str,
        handle: Handle,
        services: Services,
        is_new: bool = True,
    ) -> None:
        self.agent = agent
        self.pid = handle.pid
        self.user = User(*handle.owner)
        self.id_count = handle.id_count
        self.sink_slots = handle.sink_slots
        self._socket_path = socket_path
        self._handle = handle
        self._services = services
        self._oom_watch = OomWatch(handle.limits, services.limiter.pool)
        self._totals: Totals | None = None
        self._stillness: Stillness | None = None
        folder = os.path.dirname(socket_path)
        self._name = os.path.basename(folder)
        self.guards = Guards(
            services.guardians,
            agent,
            handle.pid,
            folder,
            stillness=self._still,
            unrouted_count=self._unrouted_count,
            is_new=is_new,
        )

    @classmethod
    async def recover(cls, socket_path: str, handle: Handle, services: Services) -> "Container":
        agent = await reach(socket_path)
        if agent is None:
            raise AgentLost("the sandbox died while its node's daemon was away")
        services.limiter.adopt(handle.limits)
        return cls(agent, socket_path, handle, services, is_new=False)

    def _still(self) -> Stillness:
        """Made on first use, since most sandboxes never need it."""
        if self._stillness is None:
            limits, freezer = self._handle.limits, self._services.freezer
            self._stillness = Stillness(self._name, self.agent, limits, freezer)
        return self._stillness

    @property
    def handle(self) -> bytes:
        return msgspec.msgpack.encode(self._handle)

    def confinement(self, user: User, workdir: str) -> Confinement:
        limits, plan = self._handle.limits, Plan()
        self.guards.confine(plan)
        limits.restrict(plan)
        plan.extend(self._services.classes.command_steps(limits.allowance.latency_class))
        plan.extend(command_steps(user, workdir, self._handle.for_calls))
        return Confinement(bytes(plan), user.uid, limits.birth_slot, limits.join_steps)

    async def count(self, final: Readings = NO_READINGS) -> None:
        if final:
            self._totals = read_totals(final, self._handle.limits)

    def usage(self) -> Usage:
        return self._totals.usage if self._totals else self._handle.limits.usage()

    def oom_kills(self) -> OomKills:
        totals, limits = self._totals, self._handle.limits
        return self._oom_watch.kills(totals.oom_kill_count if totals else limits.oom_kill_count())

    def _unrouted_count(self) -> int:
        final = self._totals.unrouted_count if self._totals else None
        return unrouted.count_for(self.pid) if final is None else final

    async def snapshot(self, spec: SnapshotSpec) -> Packed:
        subject = Subject(os.path.dirname(self._socket_path), self._handle.pid, self._still())
        return await self._services.packer.pack(subject, spec)

    async def freeze(self) -> None:
        await self._still().freeze()
        if cpusets := self._services.classes.cpusets:
            await cpusets.release(self._name)

    async def thaw(self) -> None:
        allowance, cpusets = self._handle.limits.allowance, self._services.classes.cpusets
        if cpusets and allowance.latency_class == "ls":
            await cpusets.hold(self._name, allowance.cpu_millis)
        await self._still().thaw()

    def offer_memory(self) -> None:
        reclaim.allow_swap(self._handle.limits)

    async def reclaim(self) -> None:
        if plan := reclaim.reclaim_plan(self._handle.limits, self._still().is_frozen):
            await self._services.run_abandonable(plan)

    def keep_memory(self) -> None:
        reclaim.keep_memory(self._handle.limits)

    async def stop(self) -> None:
        self._services.limiter.release(self._handle.limits)
        if self.agent.channel.closed.is_set() or not await dismiss(self.agent):
            await self._kill()
        if self._stillness and self._stillness.is_frozen:
            await self._stillness.thaw_at_once()

    async def _kill(self) -> None:
        with suppress(ProcessLookupError):
            process = os.pidfd_open(self._handle.pid)
            try:
                # While its socket answers the agent lives, so the pid is not someone else's.
                if agent := await reach(self._socket_path):
                    signal.pidfd_send_signal(process, signal.SIGKILL)
                    agent.channel.close()
            finally:
                os.close(process)


async def reach(socket_path: str) -> Agent | None:
    try:
        return Agent(await connect(socket_path))
    except (ConnectionRefusedError, FileNotFoundError):
        return None


async def dismiss(agent: Agent) -> bool:
    """Ask the agent to exit, and say whether it did."""
    agent.exit()
    patience = asyncio.get_running_loop().call_later(AGENT_PATIENCE_S, agent.channel.close)
    try:
        await agent.channel.closed.wait()
    finally:
        patience.cancel()
    return not agent.channel.was_given_up
