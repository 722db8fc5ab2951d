"""A microVM under Firecracker, 1.14 or later, which needs KVM."""

import asyncio
import socket
from collections.abc import Iterator
from typing import NamedTuple

import aiohttp

from dsec.backends.agent.channel import AgentLost
from dsec.backends.vm import network, support
from dsec.backends.vm.cell import AGENT_SOCKET, CONTROL_SOCKET, FILES, FOLDER, Cell, drive_path
from dsec.backends.vm.initramfs import command_line
from dsec.backends.vm.monitor import DISK, INITRAMFS, KERNEL
from dsec.backends.vm.shape import Shape
from dsec.errors import DSecError

_STATE, _MEMORY = "state", "memory"
# Where `guest.c` listens.
_AGENT_PORT = 1024
_LOOK_S = 0.005
_MAX_ANSWER_BYTES = 4096


class Request(NamedTuple):
    method: str
    path: str
    body: dict[str, object]


HALT = Request("PATCH", "/vm", {"state": "Paused"})
RESUME = Request("PATCH", "/vm", {"state": "Resumed"})
SAVE = Request(
    "PUT",
    "/snapshot/create",
    {"snapshot_path": f"{FILES}/{_STATE}", "mem_file_path": f"{FILES}/{_MEMORY}"},
)
# The memory is mapped privately, so forks share the pages that they have not written.
RESTORE = Request(
    "PUT",
    "/snapshot/load",
    {
        "snapshot_path": f"{FILES}/{_STATE}",
        "mem_backend": {"backend_type": "File", "backend_path": f"{FILES}/{_MEMORY}"},
    },
)


def boot_requests(shape: Shape) -> Iterator[Request]:
    def put(path: str, **body: object) -> Request:
        return Request("PUT", path, body)

    def disk(name: str, path: str, **how: object) -> Request:
        return put(f"/drives/{name}", drive_id=name, path_on_host=path, is_root_device=False, **how)

    yield put("/machine-config", vcpu_count=shape.cpus, mem_size_mib=shape.memory_mib)
    yield put(
        "/boot-source",
        kernel_image_path=f"{FILES}/{KERNEL}",
        initrd_path=f"{FILES}/{INITRAMFS}",
        boot_args=command_line(shape),
    )
    yield disk("disk", f"{FILES}/{DISK}", is_read_only=False, cache_type="Unsafe")
    for number, drive in enumerate(shape.drives):
        name, path = f"drive{number}", drive_path(number)
        if drive.is_mapped:
            yield put(f"/pmem/{name}", id=name, path_on_host=path, read_only=True)
        else:
            yield disk(name, path, is_read_only=True)
    yield put(
        "/network-interfaces/net", iface_id="net", host_dev_name=network.TAP, guest_mac=network.MAC
    )
    yield put("/vsock", guest_cid=3, uds_path=f"{FOLDER}/{AGENT_SOCKET}")
    yield put("/balloon", amount_mib=0, deflate_on_oom=False, free_page_reporting=shape.gives_back)
    yield put("/actions", action_type="InstanceStart")


class Firecracker:
    saved_files = (_STATE, _MEMORY)

    def __init__(self, cell: Cell, shape: Shape) -> None:
        self._cell = cell
        self._shape = shape

    async def boot(self) -> None:
        await self._run(*boot_requests(self._shape))

    async def restore(self) -> None:
        await self._run(RESTORE)

    async def halt(self) -> None:
        await self._ask(HALT)

    async def save(self) -> None:
        await self._ask(SAVE)

    async def resume(self) -> None:
        await self._ask(RESUME)

    async def dial(self) -> socket.socket:
        """Firecracker hangs up for as long as the guest does not listen."""
        loop = asyncio.get_running_loop()
        while True:
            connection = await self._cell.connect(AGENT_SOCKET)
            try:
                await loop.sock_sendall(connection, b"CONNECT %d\n" % _AGENT_PORT)
                if (await loop.sock_recv(connection, _MAX_ANSWER_BYTES)).startswith(b"OK "):
                    return connection.dup()
            except ConnectionError:
                pass
            finally:
                connection.close()
            await asyncio.sleep(_LOOK_S)

    async def loss(self) -> AgentLost:
        return await self._cell.loss()

    async def close(self) -> None:
        """Each request has a connection of its own."""

    async def _run(self, *requests: Request) -> None:
        async def ask_all() -> None:
            (await self._cell.connect(CONTROL_SOCKET)).close()
            for request in requests:
                await self._ask(request)

        control = f"{FOLDER}/{CONTROL_SOCKET}"
        await self._cell.run(support.program("firecracker"), "--api-sock", control)
        await self._cell.unless_it_ends(ask_all())

    async def _ask(self, request: Request) -> None:
        method, path, body = request
        try:
            with self._cell.address(CONTROL_SOCKET) as address:
                async with (
                    aiohttp.ClientSession(connector=aiohttp.UnixConnector(address)) as session,
                    session.request(method, f"http://localhost{path}", json=body) as answer,
                ):
                    said = await answer.content.read(_MAX_ANSWER_BYTES)
        except aiohttp.ClientError:
            raise AgentLost("the virtual machine's monitor has died") from None
        if not answer.ok:
            raise DSecError(f"Firecracker refuses {path}: {said.decode(errors='replace')}")
