"""The driver for Firecracker, against a stand-in for its sockets. The real one needs KVM."""

import asyncio
import socket
from contextlib import nullcontext

import pytest
from aiohttp import web

from dsec.backends.vm import firecracker
from dsec.backends.vm.cell import AGENT_SOCKET, CONTROL_SOCKET
from dsec.backends.vm.shape import Shape
from dsec.errors import DSecError
from dsec.qos.limits import Allowance
from scripts.check_firecracker import complaints

SHAPE = Shape(
    monitor="firecracker",
    accel="kvm",
    allowance=Allowance(cpu_millis=1500, memory_bytes=1 << 28, processes=64),
    drives=(),
)


class Cell:
    def __init__(self, folder):
        self.folder = folder

    def address(self, name):
        return nullcontext(str(self.folder / name))

    async def connect(self, name):
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        connection.connect(str(self.folder / name))
        return connection

    async def run(self, *argv):
        self.argv = argv

    async def unless_it_ends(self, step):
        return await step


async def test_it_sends_its_requests_in_order_and_tells_of_a_refusal(tmp_path_factory):
    cell, heard = Cell(tmp_path_factory.mktemp("fc")), []

    async def answer(request):
        heard.append((request.method, request.path, await request.json()))
        if request.path == "/snapshot/create":
            return web.json_response({"fault_message": "no room"}, status=400)
        return web.Response(status=204)

    await (runner := web.ServerRunner(web.Server(answer))).setup()
    await web.UnixSite(runner, cell.folder / CONTROL_SOCKET).start()
    monitor = firecracker.Firecracker(cell, SHAPE)
    await monitor.boot()
    assert heard[0] == ("PUT", "/machine-config", {"vcpu_count": 2, "mem_size_mib": 388})
    assert heard[-1] == ("PUT", "/actions", {"action_type": "InstanceStart"})
    with pytest.raises(DSecError, match=r"refuses /snapshot/create.*no room"):
        await monitor.save()
    await runner.cleanup()


async def test_it_dials_until_the_guest_listens(tmp_path_factory):
    cell, greetings = Cell(tmp_path_factory.mktemp("fc")), []

    async def answer(reader, writer):
        greetings.append(await reader.readline())
        writer.write(b"OK 1073741824\n" * (len(greetings) == 3))
        writer.close()

    async with await asyncio.start_unix_server(answer, cell.folder / AGENT_SOCKET):
        (await firecracker.Firecracker(cell, SHAPE).dial()).close()
    assert greetings == [b"CONNECT 1024\n"] * 3


def test_the_check_against_a_description_finds_what_does_not_fit():
    body = {"in": "body", "schema": {"$ref": "#/definitions/Thing"}}
    description = {
        "paths": {"/things/{id}": {"put": {"parameters": [{"in": "path"}, body]}}},
        "definitions": {"Thing": {"required": ["a"], "properties": {"a": {"type": "integer"}}}},
    }

    def count(method, **fields):
        return len(list(complaints(description, firecracker.Request(method, "/things/x", fields))))

    assert count("PUT", a=1) == 0
    assert [count("PUT"), count("PUT", a="1"), count("PUT", a=1, b=1), count("GET")] == [1] * 4
