"""Starts virtual machines, each in a cell, and finds them again."""

import asyncio
import hashlib
import os
import stat
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from dsec import guest_kernel
from dsec.backends.agent.channel import AgentLost, GuestDied
from dsec.backends.agent.visit import namespace_of
from dsec.backends.container.container import Container
from dsec.backends.container.driver import ContainerBackend
from dsec.backends.interface import Outfit, SandboxSpec, Surroundings
from dsec.backends.vm import cell as cells
from dsec.backends.vm import disks, initramfs, network, recipe, support
from dsec.backends.vm.cell import Cell
from dsec.backends.vm.drives import Drives
from dsec.backends.vm.guest import Guest
from dsec.backends.vm.microvm import MicroVM
from dsec.backends.vm.monitor import Monitor
from dsec.backends.vm.shape import Drive, Shape
from dsec.backends.vm.state import Inside, Notes, State
from dsec.backends.vm.support import Support
from dsec.backends.vm.templates import Manifest, Templates, read_manifest, unpack_machine
from dsec.config import Config
from dsec.errors import DSecError, InvalidRequest, StorageFailed, Unsupported
from dsec.fsmount import host_layer
from dsec.fsmount.cache import in_thread
from dsec.fsmount.composition import Composition, naming
from dsec.fsmount.on_demand import Reader
from dsec.fsmount.trees.model import show_path
from dsec.home import NodeHome
from dsec.hypervisor import KVM, QEMU
from dsec.spec import Stack
from dsec.units import MIB, format_duration, format_size

if TYPE_CHECKING:
    from dsec.backends.vm.full_vm import FullMachine

# Beside its guest's memory: a monitor's own, with the code that emulation has translated.
_MONITOR_BYTES = {"firecracker": 64 * MIB, "qemu": 256 * MIB, "libvirt": 1536 * MIB}
_MONITOR_THREADS = 1024
_HOST = Stack(on_host=True)


class Machines:
    def __init__(self, containers: ContainerBackend, node: NodeHome, settings: Config) -> None:
        self._containers = containers
        self._stacker = containers.stacker
        self._node = node
        self._config = config = settings.vm
        self._first_id = settings.node.first_id
        self._drives = Drives(self._stacker, node.machines / "hosts", config.dax_layer_bytes)
        self._templates = Templates(node.machines / "templates", config.template_cache_bytes)
        self._booting: tuple[guest_kernel.Kernel, bytes, str] | None = None
        # What every cell sees. Monitors are seldom installed anew, so this is not renewed.
        self._cell_view = Surroundings(stack=_HOST, account=None, known_since=time.monotonic())

    @cached_property
    def support(self) -> Support:
        """Only once the containers have been probed."""
        return Support(self._config, serves_layers=self._stacker.way != "unpacked")

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(kind for kind, missing in self.support.missing.items() if not missing)

    @property
    def features(self) -> list[str]:
        monitor = [self.support.monitor] if "microvm" in self.kinds else []
        return [self.support.accel, *monitor] if self.kinds else []

    async def fetch(self, name: str, surroundings: Surroundings) -> None:
        """All that may take long, so that a task can be cancelled meanwhile."""
        stack = surroundings.stack
        assert stack
        if surroundings.kind == "microvm" and stack.machine:
            async with self._unpacked(stack.machine[0]):
                pass
        elif surroundings.kind == "microvm":
            await self._boot_files()
            await self._compose(surroundings, stack)

    async def start(self, spec: SandboxSpec) -> Guest:
        kind, stack = spec.surroundings.kind, spec.surroundings.stack
        assert stack
        if missing := self.support.missing[kind]:
            raise Unsupported(f"the {kind} backend needs {', '.join(missing)}")
        if kind == "vm":
            return await self._start_full(spec, stack)
        return await (self._start_fork if stack.machine else self._start_micro)(spec, stack)

    async def recover(self, name: str, container: Container) -> Guest | None:
        """None if the container is no cell."""
        if (notes := Notes.load(folder := f"{self._node.sandboxes}/{name}")) is None:
            return None
        self._stacker.on_demand.track(name, notes.state.reader)
        cell = Cell(container, folder, self._first_id, notes.state.shape)
        is_full = notes.state.shape.monitor == "libvirt"
        guest = self._full(cell, notes) if is_full else self._micro(cell, notes)
        try:
            await guest.recover()
        except (OSError, DSecError):
            await guest.stop()
            raise
        return guest

    async def _start_micro(self, spec: SandboxSpec, stack: Stack) -> MicroVM:
        kernel, archive, boot_digest = await self._boot_files()
        composition, drives = await self._compose(spec.surroundings, stack)
        shape = Shape(
            monitor=self.support.monitor,
            accel=self.support.accel,
            allowance=replace(spec.allowance, shared=False, latency_class="be"),
            drives=drives,
            is_restricted=spec.has_file_rules,
            gives_back=bool(self._config.reclaim_after_s),
        )
        inside = Inside(fitted=composition.fitted, etc=show_path(composition.etc))
        setup = recipe.microvm_setup(shape, composition, self._config.reclaim_after_s)
        key = hashlib.sha256(msgspec.json.encode((boot_digest, shape, bytes(setup)))).hexdigest()
        guest = self._micro(*await self._new_cell(spec, shape, inside))
        async with self._starting(guest, spec, key):
            if not self._templates.most_bytes:
                await guest.boot(kernel.image, archive, setup)
            else:
                async with self._templates.turn(key) as template:
                    if template:
                        await asyncio.to_thread(guest.take_template, template)
                    else:
                        await guest.boot(kernel.image, archive, setup)
                        with self._templates.making(key) as folder:
                            await guest.leave_template(folder)
                if template:
                    await guest.restore()
            await guest.begin(spec, is_fork=False)
        return guest

    async def _compose(
        self, surroundings: Surroundings, stack: Stack
    ) -> tuple[Composition, tuple[Drive, ...]]:
        composition = await self._stacker.composition(stack, own_network=True)
        since = surroundings.known_since if stack.on_host else None
        return composition, await self._drives.of(composition, since)

    async def _start_fork(self, spec: SandboxSpec, stack: Stack) -> MicroVM:
        with naming(layer := stack.machine[0]):
            manifest = await in_thread(partial(read_manifest, self._stacker.store, layer))
        self._check_fits(spec, manifest, stack.image)
        guest = self._micro(*await self._new_cell(spec, manifest.shape, manifest.inside))
        async with self._starting(guest, spec, layer):
            async with self._unpacked(layer) as template:
                await asyncio.to_thread(guest.take_template, template)
            await guest.restore()
            await guest.begin(spec, is_fork=True)
        return guest

    @asynccontextmanager
    async def _unpacked(self, layer: str) -> AsyncIterator[Path]:
        async with self._templates.turn(layer) as template:
            if template is None:
                with self._templates.making(layer) as folder, naming(layer):
                    await in_thread(partial(unpack_machine, self._stacker.store, layer, folder))
            yield self._templates.path(layer)

    def _check_fits(self, spec: SandboxSpec, manifest: Manifest, image: str) -> None:
        saved, asked = manifest.shape, spec.allowance
        if (saved.monitor, saved.accel) != (self.support.monitor, self.support.accel):
            features = f"{saved.monitor}&{saved.accel}"
            raise Unsupported(f"{image} has a saved machine, which needs the constraint {features}")
        millis, memory_bytes = saved.allowance.cpu_millis, saved.allowance.memory_bytes
        if (millis, memory_bytes) != (asked.cpu_millis, asked.memory_bytes):
            size = f"{millis / 1000:g} CPU and {format_size(memory_bytes)}"
            raise InvalidRequest(f"{image} has a saved machine of {size}; ask for the same")

    async def _start_full(self, spec: SandboxSpec, stack: Stack) -> Guest:
        finding = partial(disks.find_chain, self._stacker.store, stack.layers, stack.image)
        chain, disk_bytes = await in_thread(finding)
        shape = Shape(
            monitor="libvirt",
            accel=self.support.accel,
            allowance=spec.allowance,
            drives=tuple(chain),
            vm=spec.vm,
            render_node=self.support.render_node,
        )
        guest = self._full(*await self._new_cell(spec, shape, Inside()))
        async with self._starting(guest, spec, template=None):
            await guest.boot(spec, disk_bytes)
        return guest

    def _micro(self, cell: Cell, notes: Notes) -> MicroVM:
        # Here, so that a node that runs no machine loads none of their libraries.
        from dsec.backends.vm.firecracker import Firecracker
        from dsec.backends.vm.qemu import Qemu

        shape = notes.state.shape
        monitor: Monitor = (Qemu if shape.monitor == "qemu" else Firecracker)(cell, shape)
        return MicroVM(cell, monitor, notes, self._stacker.store)

    def _full(self, cell: Cell, notes: Notes) -> "FullMachine":
        from dsec.backends.vm.full_vm import FullMachine

        return FullMachine(cell, notes, self._stacker.store)

    async def _new_cell(
        self, spec: SandboxSpec, shape: Shape, inside: Inside
    ) -> tuple[Cell, Notes]:
        layers, since = [drive.layer for drive in shape.drives], time.monotonic()
        generation = (await self._stacker.on_demand.live_status()).generation
        devices = await self._drives.devices(layers)
        memory_bytes = shape.memory_mib * MIB + _MONITOR_BYTES[shape.monitor]
        container = await self._containers.start(
            SandboxSpec(
                name=spec.name,
                surroundings=self._cell_view,
                allowance=replace(
                    spec.allowance, memory_bytes=memory_bytes, processes=_MONITOR_THREADS
                ),
                outfit=Outfit(
                    devices=self._host_devices(shape), has_huge_shm=shape.has_memory_file
                ),
                first_steps=cells.first_steps([device.path for device in devices]),
            )
        )
        stored = tuple(layer for layer in layers if not layer.startswith(host_layer.PREFIX))
        reader = Reader(generation, stored, since, container.pid)
        self._stacker.on_demand.track(spec.name, reader)
        cell = Cell(container, f"{self._node.sandboxes}/{spec.name}", self._first_id, shape)
        try:
            if shape.monitor != "libvirt":
                async with namespace_of(container.agent, container.pid, "net") as namespace:
                    network.add_tap(namespace, cell.monitor_id)
        except BaseException:
            await container.stop()
            raise
        return cell, Notes(cell.folder, State(shape=shape, reader=reader, inside=inside))

    def _host_devices(self, shape: Shape) -> tuple[tuple[str, str], ...]:
        """Copies that the monitor may open, in a folder that no user of the host can enter."""
        paths = [KVM] * (shape.accel == "kvm")
        paths += filter(
            None, [shape.render_node] if shape.monitor == "libvirt" else ["/dev/net/tun"]
        )
        self._node.machines.mkdir(mode=0o700, exist_ok=True)
        self._node.machines.chmod(0o700)
        found = []
        for path in paths:
            number = os.stat(path).st_rdev
            with suppress(FileExistsError):
                os.mknod(own := self._node.machines / f"device-{number:x}", stat.S_IFCHR, number)
            own.chmod(0o666)
            found.append((str(own), path))
        return tuple(found)

    async def _boot_files(self) -> tuple[guest_kernel.Kernel, bytes, str]:
        """With a digest of all that a booted guest depends on."""

        def make() -> tuple[guest_kernel.Kernel, bytes, str]:
            kernel, monitor = guest_kernel.prepare(self._config), self.support.monitor
            archive = initramfs.build(kernel, monitor)
            program = Path(support.program(QEMU if monitor == "qemu" else monitor))
            known = f"{kernel.name} {program.stat().st_mtime_ns}".encode()
            return kernel, archive, hashlib.sha256(known + archive).hexdigest()

        self._booting = self._booting or await asyncio.to_thread(make)
        return self._booting

    @asynccontextmanager
    async def _starting(
        self, guest: Guest, spec: SandboxSpec, template: str | None
    ) -> AsyncIterator[None]:
        """Within the time limit. Nothing of its task has run yet, so no failure is that task's."""
        began, limit_s = time.time(), self._config.boot_timeout_s
        try:
            async with asyncio.timeout(limit_s):
                yield
        except asyncio.CancelledError:
            await guest.stop()
            raise
        except (OSError, DSecError) as error:
            await guest.stop()
            # A host that lost power may have kept only a part of one. The next try makes it anew.
            if template and self._templates.discard(template) and isinstance(error, Unsupported):
                raise StorageFailed(str(error)) from None
            if isinstance(error, GuestDied):
                raise AgentLost(str(error)) from None
            if not isinstance(error, TimeoutError):
                raise
            late = f"no agent answered within {format_duration(limit_s)} (vm.boot_timeout_s)"
            waited_s = await self._stacker.on_demand.waited_s(spec.name, began, time.time())
            if template or waited_s > limit_s / 2:
                raise DSecError(late) from None
            hint = "with has_agent=False it needs none, and a screenshot shows how far it boots"
            raise InvalidRequest(f"{late}; {hint}") from None
