"""Interactive tasks from their placement on: readiness, tickets, stopping, and running once."""

import asyncio
import time

import pytest

from dsec import api, link
from dsec.errors import Conflict, NotFound, PermissionDenied
from dsec.spec import Foreground
from dsec.states import State
from dsec.tickets import verify_ticket
from dsec.units import GIB
from tests.dsecctld.test_recovery import limit_files
from tests.support.sandboxes import eventually


async def test_ready_wakes_for_the_first_to_run_in_any_job(rig):
    node = await rig.node()
    await rig.create(keys=[""] * 8000)
    placed = [(await node.expect(link.Start)).attempt for _ in range(32)]
    await rig.submit()
    assert await rig.ready(1, 2, wait_s=0) == []

    waiting = asyncio.create_task(rig.ready(1, 2))
    batch = await node.start()
    [info] = await waiting
    assert (info.id, info.state, info.started) == ("2", State.RUNNING, True)
    assert verify_ticket(node.welcome.ticket_key, info.ticket.token, time.time() + 43000) == batch

    waiting = asyncio.create_task(rig.ready("1_[0-7999]"))
    await node.send(link.Started(attempt=placed[7], at=1))
    assert [info.id for info in await waiting] == ["1_7"]
    assert (await node.expect(link.Start)).attempt == (1, 32, 1)


async def test_ready_tells_how_a_task_ended_and_refuses_one_that_never_was(rig):
    node = await rig.node()
    await rig.create()
    waiting = asyncio.create_task(rig.ready(1))
    attempt = (await node.expect(link.Start)).attempt
    await node.end(attempt, State.BOOT_FAIL, reason="no such user")
    for [info] in (await waiting, await rig.ready(1), await rig.sandboxes(ids=("1",))):
        assert (info.state, info.reason, info.started) == (State.BOOT_FAIL, "no such user", False)
    for unknown in ("1_1", "1_[0-1]", "2"):
        with pytest.raises(NotFound):
            await rig.ready(unknown)


async def test_long_answers_come_in_bounded_pages(rig):
    await rig.create(keys=[""] * 1500)
    await rig.submit()
    await rig.create()
    expected = [f"1_{index}" for index in range(1500)]
    assert len((await rig.call(api.SANDBOXES)).sandboxes) == 1000
    assert [info.id for info in await rig.sandboxes()] == [*expected, "3"]
    assert await rig.steer("stop", *expected, 2) == 1500
    assert len(await rig.ready(*expected)) == 1000
    assert [info.id for info in await rig.sandboxes(ids=("2", "1"))] == [*expected, "2"]


@pytest.mark.sqlite
@pytest.mark.parametrize("fate", ["rebooted", "ended", "running"])
async def test_one_that_was_seen_before_its_start_was_on_disk_never_runs_again(new_rig, fate):
    rig = await new_rig(as_process=True)
    node = await rig.node()
    await rig.create()
    attempt = (await node.expect(link.Start)).attempt
    limit_files(rig, 1)
    await node.send(link.Started(attempt=attempt, at=1))
    assert (await rig.ready(1))[0].ticket
    await rig.restart()
    assert await rig.states() == [State.CONFIGURING]

    if fate == "rebooted":
        await rig.node(like=node, incarnation="rebooted")
    else:
        node = await rig.node(like=node, has=[attempt])
        if fate == "ended":
            await node.report_end(attempt, State.NODE_FAIL, started_at=1)
        else:
            await node.send(link.Started(attempt=attempt, at=1))
    [info] = await rig.ready(1)
    state = State.RUNNING if fate == "running" else State.NODE_FAIL
    assert (info.state, info.started) == (state, True)


@pytest.mark.parametrize("foreground", [False, True])
async def test_one_that_started_runs_on_after_a_restart_and_never_runs_again(rig, foreground):
    node = await rig.node()
    await (rig.submit(foreground=Foreground()) if foreground else rig.create())
    await node.start()
    await rig.ready(1)
    await rig.tasks()  # It waits for the commit.
    await rig.restart()
    [info] = await rig.ready(1, wait_s=0)
    assert (info.state, info.ticket.url) == (State.RUNNING, "unix:///node.sock")
    with pytest.raises(Conflict, match="never runs again"):
        await rig.steer("requeue", 1)

    await rig.node(like=node, incarnation="rebooted")
    [info] = await rig.ready(1)
    assert (info.state, info.started, info.ticket) == (State.NODE_FAIL, True, None)
    with pytest.raises(Conflict, match="never runs again"):
        await rig.steer("retry", 1)
    assert await rig.steer("retry", states=(State.NODE_FAIL,)) == 0


async def test_one_that_was_lost_before_it_started_is_placed_again(rig):
    node = await rig.node()
    await rig.create()
    await node.expect(link.Start)
    await node.hang_up()
    node = await rig.node(like=node, incarnation="rebooted")
    assert await node.start() == (1, 0, 2)


async def test_stop_returns_once_the_task_has_completed(rig):
    node = await rig.node()
    await rig.create()
    attempt = await node.start()
    await rig.ready(1)
    stopping = asyncio.create_task(rig.steer("stop", 1))
    await node.expect(link.Stop)
    await node.sync()
    assert not stopping.done()
    await node.report_end(attempt, State.CANCELLED, exit_code=137)
    assert await stopping == 1
    assert [(task.state, task.exit_code) for task in await rig.tasks()] == [(State.COMPLETED, 0)]


async def test_pressure_shows_as_the_reason_until_it_is_over(rig):
    node = await rig.node()
    node.beating.cancel()
    await rig.create({"cpu_millis": 4000})
    await node.start()
    await node.send(link.Heartbeat(load=1, pressure="short of memory", shared_memory_bytes=GIB))

    async def pressed():
        return [info for info in await rig.call(api.NODES) if info.pressure == "short of memory"]

    [info] = await eventually(pressed)
    assert (info.used_cpu_millis, info.shared_cpu_millis) == (0, 4000)
    assert info.shared_used_memory_bytes == GIB
    await rig.submit(oversubscribe=True, memory_bytes=20 * GIB)
    assert await rig.queue(ids=("2",)) == [(2, None, State.PENDING, "NodePressure")]
    await node.send(link.Heartbeat(load=1))
    assert await node.start() == (2, 0, 1)


async def test_another_user_gets_no_ticket_and_stops_nothing(rig):
    await rig.add_users("ada", "bob")
    node = await rig.node()
    await rig.create({"name": "hers"}, token="ada")
    await node.start()
    for request in (
        rig.ready(1, token="bob"),
        rig.sandboxes(ids=("1",), token="bob"),
        rig.steer("stop", 1, token="bob"),
    ):
        with pytest.raises(PermissionDenied):
            await request
    assert await rig.sandboxes(users=("ada",), token="bob") == []
    assert await rig.steer("stop", names=("hers",), token="bob") == 0
    assert (await rig.ready(1, token="ada"))[0].ticket
