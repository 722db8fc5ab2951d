"""A microVM under QEMU, with KVM or by emulation."""

import asyncio
import logging
import os
import socket
from contextlib import suppress
from typing import Any

from qemu.qmp import ExecuteError, QMPClient, QMPError

from dsec.backends.agent.channel import AgentLost
from dsec.backends.container.syscalls import small_pages_filter
from dsec.backends.vm import network, support
from dsec.backends.vm.cell import (
    AGENT_SOCKET,
    CONTROL_SOCKET,
    FILES,
    FOLDER,
    LIVE_MEMORY,
    Cell,
    drive_path,
)
from dsec.backends.vm.initramfs import command_line
from dsec.backends.vm.monitor import DISK, INITRAMFS, KERNEL
from dsec.backends.vm.shape import Shape
from dsec.errors import DSecError
from dsec.hypervisor import EMULATED_CPU, QEMU
from dsec.units import MIB

# By its version, so that a later QEMU restores what this one saved. `microvm` has no virtio-pmem.
_MACHINE = "pc-q35-7.2,sata=off,smbus=off,usb=off,vmport=off,smm=off"
# With less room for translated code a guest is slower: gcc takes half as long again with 48 MiB.
_ACCELS = {"kvm": ("kvm", "host"), "tcg": ("tcg,thread=multi,tb-size=64", EMULATED_CPU)}
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
_STATE, _MEMORY = "state", "memory"
_LOOK_S = 0.003
# The room that QEMU maps for its ACPI tables, of which it uses three pages.
_ROM_BYTES = 2 * MIB

# It logs every connection that ends as an error.
logging.getLogger("qemu.qmp").setLevel(logging.CRITICAL)


def arguments(shape: Shape, skips_cache: bool) -> list[str]:
    accel, cpu = _ACCELS[shape.accel]
    mapped_mib = sum(drive.size_bytes for drive in shape.drives if drive.is_mapped) // MIB
    # In a file, which a restore can fill while QEMU is still starting.
    ram = f"memory-backend-file,id=ram,mem-path={LIVE_MEMORY},size={shape.memory_mib}M,share=on"
    # Nothing in a sandbox outlives its host, so nothing is flushed.
    caching = f"cache.no-flush=on,cache.direct={'on' if skips_cache else 'off'}"
    options = [
        ("object", f"{ram},align=2M"),
        ("machine", f"{_MACHINE},memory-backend=ram"),
        ("accel", accel),
        ("cpu", cpu),
        ("smp", shape.cpus),
        ("m", f"{shape.memory_mib}M,maxmem={shape.memory_mib + mapped_mib}M"),
        ("sandbox", _SANDBOX),
        ("display", "none"),
        ("serial", "file:/dev/stdout"),
        ("qmp", f"unix:{FOLDER}/{CONTROL_SOCKET},server=on,wait=off"),
        ("chardev", f"socket,id=agent,path={FOLDER}/{AGENT_SOCKET},server=on,wait=off"),
        ("device", "virtio-serial-pci,max_ports=2"),
        ("device", "virtserialport,chardev=agent,name=org.dsec.agent"),
        ("device", f"virtio-balloon-pci,free-page-reporting={'on' if shape.gives_back else 'off'}"),
        ("netdev", f"tap,id=net,ifname={network.TAP},script=no,downscript=no"),
        ("device", f"virtio-net-pci,netdev=net,mac={network.MAC},romfile="),
        *_disk("disk", f"{FILES}/{DISK}", f"{caching},discard=unmap"),
    ]
    for number, drive in enumerate(shape.drives):
        name, path = f"drive{number}", drive_path(number)
        if drive.is_mapped:
            memory = f"id={name},mem-path={path},size={drive.size_bytes},share=on,readonly=on"
            options.append(("object", f"memory-backend-file,{memory},align=2M"))
            options.append(("device", f"virtio-pmem-pci,memdev={name}"))
        else:
            options += _disk(name, path, "read-only=on")
    flags = ["-nodefaults", "-no-user-config", "-no-reboot"]
    return flags + [word for name, value in options for word in (f"-{name}", str(value))]


def _disk(name: str, path: str, how: str) -> list[tuple[str, str]]:
    """By default a full disk on the host would halt the guest, with no word to anyone."""
    return [
        ("blockdev", f"driver=file,node-name={name},filename={path},locking=off,{how}"),
        ("device", f"virtio-blk-pci,drive={name},num-queues=1,werror=report"),
    ]


def _has_direct_io(path: str) -> bool:
    """Only on a plain block device. On Btrfs a page that changes in flight gets a bad checksum."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        return False
    return os.major(os.stat(path).st_dev) != 0


class Qemu:
    saved_files = (_STATE, _MEMORY)

    def __init__(self, cell: Cell, shape: Shape) -> None:
        self._cell = cell
        self._shape = shape
        self._qmp: QMPClient | None = None
        # The same connection, for descriptors.
        self._socket: socket.socket | None = None

    async def boot(self) -> None:
        await self._run(
            *("-kernel", f"{FILES}/{KERNEL}", "-initrd", f"{FILES}/{INITRAMFS}"),
            *("-append", command_line(self._shape)),
        )

    async def restore(self) -> None:
        # Its address has not moved, so the guest need not announce it.
        await self._run("-S", "-incoming", "defer", "-global", "migration.announce-rounds=0")
        await self._cell.copy_memory(_MEMORY, saves=False)
        await self._cell.unless_it_ends(self._migrate("migrate-incoming", os.O_RDONLY))

    async def halt(self) -> None:
        await self._ask("stop")

    async def save(self) -> None:
        await self._ask("migrate-set-parameters", {"max-bandwidth": 2**50})
        await self._migrate("migrate", os.O_WRONLY)
        await self._cell.copy_memory(_MEMORY, saves=True)

    async def resume(self) -> None:
        if not (await self._ask("query-status"))["running"]:
            await self._cell.end_chore()
            await self._ask("migrate_cancel")
            await self._await_migration()
            await self._ask("cont")

    async def dial(self) -> socket.socket:
        return await self._cell.connect(AGENT_SOCKET)

    async def loss(self) -> AgentLost:
        return await self._cell.loss()

    async def close(self) -> None:
        qmp, self._qmp = self._qmp, None
        if self._socket:
            self._socket.close()
        if qmp:
            with suppress(QMPError, EOFError, OSError):
                await qmp.disconnect()

    async def _run(self, *more: str) -> None:
        await self.close()
        shape = self._shape
        # QEMU asks for huge pages everywhere. In a layer, each fault would then read 4M of it.
        sizes = {_ROM_BYTES, *(drive.size_bytes for drive in shape.drives if drive.is_mapped)}
        rules = small_pages_filter(frozenset(sizes - {shape.memory_mib * MIB}))
        # The guest caches its own disk, so the host need not.
        usual = arguments(shape, skips_cache=_has_direct_io(self._cell.path(DISK)))
        await self._cell.run(support.program(QEMU), *usual, *more, rules=rules)

    async def _migrate(self, command: str, access: int) -> None:
        # Only the devices are left to move, since the layers and the guest's memory are files.
        skip = {"capability": "x-ignore-shared", "state": True}
        await self._ask("migrate-set-capabilities", {"capabilities": [skip]})
        assert self._socket
        file = os.open(self._cell.path(_STATE), access)
        try:
            socket.send_fds(self._socket, [b" "], [file])
        finally:
            os.close(file)
        await self._ask("getfd", {"fdname": _STATE})
        await self._ask(command, {"uri": f"fd:{_STATE}"})
        if (end := await self._await_migration(has_begun=True))["status"] != "completed":
            raise DSecError(f"QEMU can't move the machine: {end.get('error-desc', end['status'])}")

    async def _await_migration(self, has_begun: bool = False) -> Any:
        ends = ("completed", "failed", "cancelled", *(() if has_begun else (None,)))
        # While QEMU loads it answers nothing, so by the second question it has most often ended.
        pause_s = 0.0
        while (found := await self._ask("query-migrate")).get("status") not in ends:
            await asyncio.sleep(pause_s)
            pause_s = _LOOK_S
        return found

    async def _ask(self, command: str, given: dict[str, object] | None = None) -> Any:
        try:
            if self._qmp is None:
                connection = await self._cell.connect(CONTROL_SOCKET)
                self._qmp, self._socket = QMPClient(), connection.dup()
                await self._qmp.connect(connection)
            return await self._qmp.execute(command, given)
        except ExecuteError as error:
            raise DSecError(f"QEMU refuses {command}: {error}") from None
        except (QMPError, EOFError):
            raise AgentLost("the virtual machine's monitor has died") from None
