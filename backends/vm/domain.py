"""A full VM under libvirt. Each has a libvirtd of its own in its cell, so the host needs none."""

import asyncio
import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import libvirt
import libvirt_qemu

from dsec.backends.agent.channel import AgentLost, GuestDied
from dsec.backends.vm import support
from dsec.backends.vm.cell import AGENT_SOCKET, FILES, FOLDER, Cell
from dsec.backends.vm.domain_xml import NAME, describe
from dsec.backends.vm.shape import Shape
from dsec.errors import DSecError, Unsupported
from dsec.hypervisor import LIBVIRT_SETTINGS

_SOCKET, _STATE = "libvirt-sock", "state"
_HOME = f"{FOLDER}/home"
_SETTINGS = {
    "libvirtd.conf": f'unix_sock_dir = "{FOLDER}"\nauth_unix_rw = "none"\nauth_unix_ro = "none"\n',
    "qemu.conf": LIBVIRT_SETTINGS,
}
_LOOK_S, _LOOKS = 0.05, 200

T = TypeVar("T")

# Else each error is also printed, and a socket that is not there starts a daemon on the host.
libvirt.registerErrorHandler(lambda *_: None, None)
os.environ["LIBVIRT_AUTOSTART"] = "0"


class Domain:
    def __init__(self, cell: Cell, shape: Shape) -> None:
        self._cell = cell
        self._shape = shape
        self._connection: Any = None
        # QEMU can't save the state of a GPU that the host accelerates.
        self.saved_files: tuple[str, ...] = () if shape.render_node else (_STATE,)

    async def boot(self) -> None:
        for name, text in _SETTINGS.items():
            await self._cell.put(f"{_HOME}/.config/libvirt/{name}", text)
        await self._run()
        try:
            await self._call(lambda host: host.defineXML(describe(self._shape)).create())
        except DSecError as error:
            raise error if isinstance(error, AgentLost) else Unsupported(str(error)) from None

    async def restore(self) -> None:
        await self._run()
        await self._call(_restore)

    async def halt(self) -> None:
        await self._on_domain(lambda domain: domain.suspend())

    async def save(self) -> None:
        await self._on_domain(lambda domain: domain.save(f"{FILES}/{_STATE}"))

    async def resume(self) -> None:
        def resume(host: Any) -> None:
            domain = host.lookupByName(NAME)
            with suppress(libvirt.libvirtError):
                domain.abortJob()
            if domain.state() == [libvirt.VIR_DOMAIN_SHUTOFF, libvirt.VIR_DOMAIN_SHUTOFF_SAVED]:
                _restore(host)
            if domain.state()[0] != libvirt.VIR_DOMAIN_RUNNING:
                domain.resume()

        await self._call(resume)

    async def dial(self) -> socket.socket:
        return await self._cell.connect(AGENT_SOCKET)

    async def loss(self) -> AgentLost:
        for _ in range(_LOOKS):
            state, reason = await self._on_domain(lambda domain: domain.state())
            if state == libvirt.VIR_DOMAIN_SHUTOFF:
                if reason == libvirt.VIR_DOMAIN_SHUTOFF_SHUTDOWN:
                    return GuestDied("the guest restarted or powered off")
                break
            await asyncio.sleep(_LOOK_S)
        return AgentLost("the virtual machine's monitor has died")

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(libvirt.libvirtError):
                await asyncio.to_thread(connection.close)

    async def screenshot(self, most_bytes: int) -> bytes:
        """As a PPM, or from later versions of libvirt a PNG."""

        def take(host: Any) -> bytes:
            stream, data = host.newStream(), bytearray()
            host.lookupByName(NAME).screenshot(stream, 0)
            while piece := stream.recv(1 << 20):
                data += piece
                if len(data) > most_bytes:
                    stream.abort()
                    raise DSecError("the guest's screen is too large for a screenshot")
            stream.finish()
            return bytes(data)

        return await self._call(take)

    async def command(self, name: str, **arguments: object) -> None:
        """One of QEMU's own. libvirt has none for a pointer."""
        text = json.dumps({"execute": name, "arguments": arguments})
        answer = await self._on_domain(lambda it: libvirt_qemu.qemuMonitorCommand(it, text, 0))
        if error := json.loads(answer).get("error"):
            raise DSecError(f"QEMU refuses {name}: {error.get('desc')}")

    async def _run(self) -> None:
        await self.close()
        variables = {"HOME": _HOME, "XDG_RUNTIME_DIR": f"{_HOME}/run"}
        await self._cell.run(support.program("libvirtd"), env=variables)
        (await self._cell.unless_it_ends(self._cell.connect(_SOCKET))).close()

    async def _on_domain(self, work: Callable[[Any], T]) -> T:
        return await self._call(lambda host: work(host.lookupByName(NAME)))

    async def _call(self, work: Callable[[Any], T]) -> T:
        try:
            if self._connection is None:
                with self._cell.address(_SOCKET) as address:
                    url = f"qemu+unix:///session?socket={address}"
                    self._connection = await asyncio.to_thread(libvirt.open, url)
            return await asyncio.to_thread(work, self._connection)
        except libvirt.libvirtError as error:
            if error.get_error_domain() == libvirt.VIR_FROM_RPC:
                raise AgentLost("the virtual machine's libvirtd has died") from None
            raise DSecError(f"libvirt: {' '.join(str(error).split())[:600]}") from None


def _restore(host: Any) -> None:
    host.restoreFlags(f"{FILES}/{_STATE}", None, libvirt.VIR_DOMAIN_SAVE_PAUSED)
