"""Calls while connections drop, daemons are away, and tickets expire."""

import asyncio
import os
import random
import re
import signal

import pytest
from msgspec.structs import replace

from dsec import calls
from libdsec import DSecClient, SandboxEnded, State, Unavailable
from libdsec.sandbox import channel
from libdsec.transport import node, websocket
from libdsec.transport.endpoint import Endpoint
from tests.support.proxy import proxy_to
from tests.support.sandboxes import cancel, eventually, succeeds
from tests.support.waiting import scaled

COUNT_RUNS = "echo x >>/runs; wc -l </runs"


@pytest.fixture
async def proxy(cluster, monkeypatch):
    """Between the client and the node."""
    async with proxy_to(cluster.home.node("node1").socket, cluster.folder / "node.sock") as proxy:
        monkeypatch.setattr(node, "Endpoint", lambda _, token: Endpoint(proxy.url, token))
        yield proxy


async def test_all_sandboxes_of_a_node_share_one_connection(proxy, client):
    started = [each async for each in client.run_containers(count=10)]
    assert proxy.connections == 0
    await asyncio.gather(*(each.run_shell("true") for each in started * 5))
    assert proxy.connections == 1


async def test_a_command_whose_answer_is_lost_runs_once(proxy, sandbox):
    await sandbox.run_shell("true")
    proxy.answers_pass.clear()
    running = asyncio.create_task(sandbox.run_shell(COUNT_RUNS))
    await proxy.held_an_answer.wait()
    proxy.drop()
    proxy.answers_pass.set()
    assert (await running).stdout == "1\n"
    assert proxy.connections == 2


async def test_a_shells_commands_keep_their_order_through_drops(proxy, sandbox):
    shell = await sandbox.open_shell()
    proxy.drop_after_bytes = 12_000
    results = await asyncio.gather(
        *(shell.run(f"echo $((++n)) {n}; seq 200") for n in range(1, 41))
    )
    assert [each.stdout.split()[:2] for each in results] == [[str(n)] * 2 for n in range(1, 41)]
    assert proxy.connections > 1


async def test_files_and_streams_lose_no_byte_through_drops(proxy, sandbox):
    data = random.Random(0).randbytes(20 * calls.CHUNK_BYTES + 5)
    proxy.drop_after_bytes = 7 * calls.CHUNK_BYTES
    await sandbox.write_file("/data", data)
    assert await sandbox.read_file("/data") == data
    process = await sandbox.start("cmp - /data && cat /data")
    await process.write(data)
    await process.close_stdin()
    assert b"".join([piece async for piece in process.stdout]) == data
    assert proxy.connections > 8


async def test_a_cancel_during_an_outage_kills_the_command_afterwards(proxy, sandbox, monkeypatch):
    monkeypatch.setattr(channel, "_KILL_WAIT_S", 0)
    running = asyncio.create_task(sandbox.run_shell("echo $$ >/pid; exec sleep 600"))
    await eventually(lambda: succeeds(sandbox, "[ -s /pid ]"))
    proxy.refuses = True
    proxy.drop()
    await cancel(running)
    proxy.refuses = False
    await eventually(lambda: succeeds(sandbox, "! kill -0 $(cat /pid)"))


async def test_a_silent_connection_is_replaced(proxy, sandbox, monkeypatch):
    monkeypatch.setattr(websocket, "HEARTBEAT_S", 0.2)
    await sandbox.run_shell("true")
    proxy.answers_pass.clear()
    running = asyncio.create_task(sandbox.run_shell(COUNT_RUNS))
    await eventually(lambda: proxy.connections > 1)
    proxy.answers_pass.set()
    assert (await running).stdout == "1\n"


async def test_a_node_out_of_reach_is_unavailable_in_the_end(proxy, sandbox, monkeypatch):
    monkeypatch.setattr(node, "PATIENCE_S", 0.2)
    proxy.refuses = True
    with pytest.raises(Unavailable, match="has not answered"):
        await sandbox.run_shell("true")
    proxy.refuses = False
    assert await succeeds(sandbox, "true")


@pytest.mark.parametrize("connected", [False, True])
async def test_a_ticket_that_is_refused_is_renewed(sandbox, connected):
    if connected:
        await sandbox.run_shell("true")
    ticket = sandbox._channel._ticket
    sandbox._channel._ticket = replace(ticket, token=ticket.token[:-4] + "zzzz")
    assert (await sandbox.run_shell(COUNT_RUNS)).stdout == "1\n"


async def test_an_idle_sandboxs_ticket_is_renewed_before_it_is_needed(sandbox):
    old = sandbox._channel._ticket
    sandbox._channel._ticket_at -= 2 * 3600
    sandbox._channel._heard_at -= 2 * 3600
    await eventually(lambda: sandbox._channel._ticket is not old)


async def test_commands_work_while_the_controller_is_down(new_cluster):
    cluster = new_cluster()
    async with DSecClient(cluster.url) as client:
        sandbox = await client.run_container()
        cluster.kill("dsecctld")
        assert await succeeds(sandbox, "true")
        stopping = asyncio.create_task(sandbox.stop())
        await asyncio.to_thread(cluster.up)
        await stopping
    cluster.wait_for_state(sandbox.id, "COMPLETED")


async def test_a_frozen_node_ends_its_calls_with_the_controllers_verdict(new_cluster, monkeypatch):
    monkeypatch.setattr(websocket, "HEARTBEAT_S", 0.2)
    cluster = new_cluster(config=f"[controller]\nnode_timeout_s = {scaled(4)}\n")
    async with DSecClient(cluster.url) as client:
        sandbox = await client.run_container()
        await sandbox.run_shell("true")
        os.kill(pid := cluster.pid("node1"), signal.SIGSTOP)
        try:
            with pytest.raises(SandboxEnded) as end:
                await sandbox.write_file("/full-socket", bytes(8 * calls.CHUNK_BYTES))
            await client.close()
        finally:
            os.kill(pid, signal.SIGCONT)
    assert end.value.state is State.NODE_FAIL


async def test_calls_follow_a_node_to_its_new_port(new_cluster):
    listen = 'listen = "127.0.0.1:0"\n'
    cluster = new_cluster(config=f"[controller]\n{listen}[node]\n{listen}")
    url = re.search(r"http://[\d.:]+", (cluster.home.logs / "dsecctld.log").read_text())[0]
    async with DSecClient(url, cluster.home.token.read_text()) as client:
        sandbox = await client.run_container()
        await sandbox.run_shell(COUNT_RUNS)
        cluster.kill("node1")
        running = asyncio.create_task(sandbox.run_shell(COUNT_RUNS))
        await asyncio.to_thread(cluster.up)
        assert (await running).stdout == "2\n"
