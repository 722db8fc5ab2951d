"""The container backend: starts, recovers and removes sandboxes through the launcher."""

import asyncio
import errno
import hashlib
import logging
import os
from collections.abc import AsyncIterator, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path

import msgspec

from dsec.backends.agent.channel import AgentLost
from dsec.backends.agent.launcher import PROGRAM, Launcher, finish
from dsec.backends.agent.protocol import Agent
from dsec.backends.container import host_sockets, kernel_folders, recipe, syscalls
from dsec.backends.container.container import Container, Handle, Services, dismiss, reach
from dsec.backends.container.guards import Guardians
from dsec.backends.container.idmaps import ID_COUNT, Ids
from dsec.backends.container.packer import Packer
from dsec.backends.container.remover import Remover
from dsec.backends.container.spare import Clone, Spare
from dsec.backends.interface import SandboxSpec, Surroundings
from dsec.config import Config
from dsec.errors import Unsupported
from dsec.fsmount.host_image import HostAccess, HostImage, View
from dsec.fsmount.on_demand import OnDemand
from dsec.fsmount.owners import Owners
from dsec.fsmount.stacker import Root, Stacker
from dsec.home import NodeHome
from dsec.plan import Mount, Plan
from dsec.qos import cgroups
from dsec.qos.classes import Classes
from dsec.qos.freezer import Freezer
from dsec.qos.limits import Allowance, Limiter, Limits
from dsec.qos.network import unrouted
from dsec.qos.siblings import has_core_scheduling, own_cores
from dsec.spec import Stack
from dsec.store.interface import Store
from dsec.store.layers import LayerStore
from dsec.units import MIB

# Given their root, all that are sealed and reach nothing of the host are isolated alike.
_PLAIN = Surroundings(stack=Stack(on_host=True), account=None)
_PROBE = SandboxSpec(
    name="probe",
    surroundings=_PLAIN,
    allowance=Allowance(cpu_millis=1000, memory_bytes=64 * MIB, processes=16),
)
_SOCKET, _SPARE = "agent.sock", "spare"

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_containers(
    home: Path, node: NodeHome, settings: Config, store: Store, serves_store: bool = False
) -> AsyncIterator["ContainerBackend"]:
    """Sandboxes that are live at the end go on, and keep their cgroups.

    With `serves_store`, the layer server reads from the store in `settings`.
    """
    name = f"dsec-{node.path.name}-{hashlib.sha256(bytes(node.path)).hexdigest()[:8]}"
    try:
        cores, has_cookies = own_cores(), has_core_scheduling()
        with_cpusets = not has_cookies and any(len(core) > 1 for core in cores)
        tree = cgroups.claim_tree(name, node.cgroups, with_cpusets)
        classes = Classes(tree, cores, has_cookies)
        site = recipe.Site(Ids.find(settings.node.first_id), home)
        backend = ContainerBackend(
            site, node, tree, classes, settings, name, LayerStore(store), serves_store
        )
        try:
            yield backend
        finally:
            await backend.spare.close()
            backend.stacker.close()
            if not os.listdir(node.sandboxes):
                # Before the launcher, whose unmounts would wait for the reads that are under way.
                await backend.stacker.on_demand.stop()
                await backend.gateway.stop()
            backend.guardians.close()
            backend.close()
            backend.pool.close()
    finally:
        if not os.listdir(node.sandboxes):
            cgroups.release_trees(node.cgroups)


class ContainerBackend:
    def __init__(
        self,
        site: recipe.Site,
        node: NodeHome,
        tree: cgroups.CgroupTree,
        classes: Classes,
        settings: Config,
        cgroup_name: str,
        store: LayerStore,
        serves_store: bool,
    ) -> None:
        config, store_config = settings.node, settings.store if serves_store else None
        self._site = site
        self._folder = str(node.sandboxes)
        self._mounts = node.path / "mounts"
        self._mounts.mkdir(mode=0o700, exist_ok=True)
        self._limiter = Limiter(tree)
        self.pool = self._limiter.pool
        self._classes = classes
        freezer = Freezer(cgroup_name, node.cgroups)
        self._remover = Remover(
            self._run, cgroups.parents_in_use(node.cgroups), freezer, self._folder
        )
        owners = Owners(site.ids.privileged, site.ids.first, site.ids.count)
        on_demand = OnDemand(site.home, node, PROGRAM, config, store_config)
        self.stacker = Stacker(
            node.layers, store, config, owners, run=self._run, on_demand=on_demand
        )
        self.guardians = Guardians.of(node, settings, cgroup_name)
        self.gateway = self.guardians.gateway
        self._services = Services(
            guardians=self.guardians,
            limiter=self._limiter,
            classes=classes,
            freezer=freezer,
            packer=Packer(self.stacker, self._run),
            run_abandonable=self._run_abandonable,
        )
        self.spare = Spare(node.spare, self._run, partial(self.stacker.cache.release, _SPARE))
        self._launcher: Launcher | None = None
        self._starting_launcher = asyncio.Lock()
        self._idmapped = site.ids.privileged

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("container", "fncall") if self._site.ids.has_range else ("container",)

    @property
    def features(self) -> list[str]:
        return [*self._limiter.features, f"layers-{self.stacker.way}", *self.guardians.features]

    @property
    def latency_classes(self) -> str:
        return self._classes.summary

    @property
    def lacks(self) -> list[str]:
        gaps = {
            "No idmapped mounts: on the host image a task can add files to /etc, /opt and "
            "/usr/local, but can't change the host's own.": not self._idmapped,
            "No range in /etc/subuid, or no newuidmap: root is the only user inside, there is no "
            "FnCall, and the host image shows all of its folders that you can "
            "read.": not self._site.ids.has_range,
            "No Landlock for Unix sockets: a host job or a bind can reach a socket outside /run "
            "and /tmp that was made after its job started.": not host_sockets.blocks_every_socket(),
            "No EROFS mounts on FUSE: layers don't load on demand, but are fetched whole and "
            "unpacked before their first use on a node.": self.stacker.way == "unpacked",
        }
        own = [text for text, applies in gaps.items() if applies]
        return [*self._limiter.lacks, *self._classes.lacks, *own, *self.guardians.lacks]

    async def probe(self) -> None:
        """Start a real sandbox, and settle for less than idmapped mounts if that takes it."""
        try:
            await self.remove(_PROBE.name)
            try:
                await (await self.start(_PROBE)).stop()
            finally:
                await self.remove(_PROBE.name)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return  # The node says so by itself, and may have results to hand in.
            complaint = f"can't {error.filename}: {error.strerror}"
            if not self._idmapped:
                raise Unsupported(complaint) from None
            log.info("trying without idmapped mounts, since with them a sandbox %s", complaint)
            self._idmapped = False
            self.close()
            await self.probe()
        else:
            # Layers may take idmapped mounts where the host's own filesystem does not.
            await self.stacker.probe(self._site.ids.privileged)

    async def fetch(self, name: str, surroundings: Surroundings) -> None:
        assert surroundings.stack
        await self.stacker.fetch(name, surroundings.stack, surroundings.network == "none")

    async def start(self, spec: SandboxSpec) -> Container:
        seen = spec.surroundings
        launcher = await self._live_launcher()
        limits = self._limiter.grant(spec.name, spec.allowance)
        try:
            async with self._root(spec.name, seen) as view:
                agent, pid = await self._launch(launcher, spec, view, limits)
        except BaseException:
            self._limiter.release(limits)
            raise
        reader = view.reader if isinstance(view, Root) else None
        reader = reader and reader._replace(agent_pid=pid)
        self.stacker.on_demand.track(spec.name, reader)
        handle = Handle(
            pid=pid,
            limits=limits,
            owner=recipe.owner_inside(seen),
            id_count=self._site.ids.count if seen.stack else 0,
            sink_slots=recipe.sink_slots(spec.output_files),
            held=view.held if isinstance(view, Root) else (),
            reader=reader,
            for_calls=spec.outfit.for_calls,
        )
        if self._classes.cpusets and spec.allowance.latency_class == "ls":
            await self._classes.cpusets.hold(spec.name, spec.allowance.cpu_millis)
        return Container(agent, self._socket(spec.name), handle, self._services)

    async def recover(self, name: str, handle: bytes) -> Container:
        saved = msgspec.msgpack.decode(handle, type=Handle)
        self.stacker.cache.hold(name, saved.held)
        self.stacker.on_demand.track(name, saved.reader)
        return await Container.recover(self._socket(name), saved, self._services)

    async def remove(self, name: str) -> None:
        if (agent := await reach(self._socket(name))) and not await dismiss(agent):
            raise AgentLost("its agent does not exit")
        await self.guardians.release(f"{self._folder}/{name}")
        self.stacker.cache.release(name)
        self.stacker.on_demand.forget(name)
        if self._classes.cpusets:
            await self._classes.cpusets.release(name)
        await self._remover.remove(name)

    def close(self) -> None:
        if self._launcher:
            self._launcher.close()
        self._launcher = None

    async def _launch(
        self, launcher: Launcher, spec: SandboxSpec, view: View | Root | None, limits: Limits
    ) -> tuple[Agent, int]:
        seen, folder = spec.surroundings, f"{self._folder}/{spec.name}"
        isolation = await self._isolation_steps(spec, view)
        plan = Plan()
        limits.create(plan, spec.runs_script)
        plan.chdir(folder)
        plan.extend(spec.first_steps)
        self._classes.prepare_agent(plan, spec.allowance.latency_class)
        recipe.open_output_files(plan, self._site, seen, spec.output_files)
        spare = self.spare.take(self._kind(isolation, view), folder) if spec.is_awaited else None
        if not spare:
            plan.extend(isolation.mounting)
        if spec.runs_script and seen.network == "none":
            # Before any bind can cover them.
            plan.extend(unrouted.gauge_steps(recipe.OWN_PROCESS))
        plan.extend(isolation.sealing)
        for path, data, mode in spec.files:
            plan.make_file(path, data, mode)
        self._remover.expect(spec.name, limits.folders)
        # A spare would keep unpacked layers from making room for others.
        is_unpacked = isinstance(view, Root) and view.reader is None
        if spec.is_awaited and _is_plain(seen) and not is_unpacked:
            self.spare.renew(partial(self._make_spare, spec))
        if spare:
            return await finish(spare, plan)
        os.mkdir(folder, 0o700)
        self.guardians.prepare(folder)
        return await launcher.launch(self._socket(spec.name), plan)

    async def _make_spare(self, like: SandboxSpec, folder: str) -> Clone:
        launcher = await self._live_launcher()
        self.guardians.prepare(folder)
        async with self._root(_SPARE, like.surroundings) as view:
            isolation = await self._isolation_steps(like, view)
            plan = Plan()
            plan.chdir(folder)
            plan.extend(isolation.mounting)
            channel = await launcher.begin(f"{folder}/{_SOCKET}", plan)
        return Clone(self._kind(isolation, view), channel)

    def _kind(self, isolation: recipe.Isolation, view: View | Root | None) -> Hashable:
        """A new launcher or layer server may give the same paths to other mounts."""
        reader = view.reader if isinstance(view, Root) else None
        return isolation, self._launcher, reader and reader.generation

    def _root(
        self, holder: str, seen: Surroundings
    ) -> AbstractAsyncContextManager[View | Root | None]:
        if seen.stack is None:
            return nullcontext()
        if not seen.stack.layers:
            return self._host.view(seen.known_since)
        return self.stacker.root(holder, seen.stack, seen.network == "none", seen.known_since)

    async def _isolation_steps(
        self, spec: SandboxSpec, view: View | Root | None
    ) -> recipe.Isolation:
        seen, allowance = spec.surroundings, spec.allowance
        # Without what they don't depend on, so that those of an earlier sandbox are found.
        seen = _PLAIN if _is_plain(seen) else seen
        view = view._replace(reader=None) if isinstance(view, Root) else view
        memory, runs_idle = allowance.memory_bytes, self._classes.runs_idle(allowance.latency_class)
        steps = partial(
            recipe.isolation_steps, self._site, seen, view, spec.outfit, memory, runs_idle
        )
        # Writing these looks at users' paths, which may be on a filesystem that hangs.
        return await asyncio.to_thread(steps) if seen.binds else steps()

    def _socket(self, name: str) -> str:
        return f"{self._folder}/{name}/{_SOCKET}"

    async def _run(self, plan: Plan) -> None:
        await (await self._live_launcher()).run(plan)

    async def _run_abandonable(self, plan: Plan) -> None:
        await (await self._live_launcher()).run_abandonable(plan)

    async def _live_launcher(self) -> Launcher:
        if self._launcher and self._launcher.alive:
            return self._launcher
        async with self._starting_launcher:
            if not (self._launcher and self._launcher.alive):
                self.close()
                self._launcher = await self._start_launcher()
            return self._launcher

    async def _start_launcher(self) -> Launcher:
        ids = self._site.ids
        plan = Plan()
        self.pool.enter_as_launcher(plan)
        self._classes.prepare_launcher(plan)
        plan.mount("tmpfs", str(self._mounts), Mount.NO_SUID, "mode=755")
        plan.chdir(str(self._mounts))
        plan.make_folder("root")
        kernel_folders.make_templates(plan, ids.privileged, slot=0)
        plan.umask(0)
        plan.seccomp(syscalls.launcher_filter())
        plan.seccomp(syscalls.argument_filter())
        launcher = await asyncio.to_thread(Launcher, None if ids.privileged else ids.map_launcher)
        try:
            await launcher.run(plan, inherited=True)
        except BaseException:
            launcher.close()
            raise
        # Under root without idmapped mounts, the sandbox's ids own nothing on the host anyway.
        filtered = self._idmapped or ids.subordinate is not None
        access = HostAccess(
            privileged=ids.privileged,
            owner=(ids.first, ids.first),
            reader=ids.first + ID_COUNT if filtered else None,
            id_map=ids.sealed_map if self._idmapped else None,
        )
        self._host = HostImage(access, self._mounts, recipe.MOUNTS, launcher.run)
        self.stacker.use_launcher(self._host, self._mounts, recipe.MOUNTS, launcher.run)
        return launcher


def _is_plain(seen: Surroundings) -> bool:
    return seen.stack is not None and not seen.binds and seen.network == "none"
