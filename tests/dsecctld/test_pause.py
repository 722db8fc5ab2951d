"""Pauses, by a user and by the scheduler, and the preemption of batch tasks."""

import asyncio
import time

import pytest

from dsec import api, link
from dsec.dsecctld import pause
from dsec.errors import Conflict, Unavailable
from dsec.states import State
from dsec.units import GIB
from tests.support.sandboxes import eventually


async def running(rig, node, count=1, **spec):
    await rig.create(spec, keys=[""] * count)
    attempts = [await node.start() for _ in range(count)]

    async def all_run():
        return len(await rig.queue(states=(State.RUNNING,))) >= count

    await eventually(all_run)
    return attempts


async def test_a_pause_is_answered_once_the_node_confirms_and_shows_in_every_listing(rig):
    node = await rig.node()
    [attempt] = await running(rig, node)
    pausing = asyncio.create_task(rig.steer("pause", 1))
    assert await node.expect(link.Pause) == link.Pause(attempt=attempt, cause="user")
    await node.rest(attempt, "paused", "idle")
    await node.sync()
    assert await rig.queue() == [(1, None, State.PAUSED, "Idle")]
    assert not pausing.done()
    await node.rest(attempt, "paused", "user", paused_s=100, since=time.time() - 50)
    assert await pausing == 1

    paused = {"states": (State.PAUSED,)}
    [entry], [task] = await rig.call(api.QUEUE, **paused), await rig.tasks(**paused)
    [sandbox], [ready] = await rig.sandboxes(**paused), await rig.ready(1)
    assert {(each.state, each.reason) for each in (entry, task, sandbox, ready)} == {
        (State.PAUSED, "PausedByUser")
    }
    assert 150 <= entry.paused_s < 250
    assert sandbox.ticket
    assert (await rig.call(api.OUTPUT, job_id=1, index=0)).ticket
    assert (await rig.call(api.PROGRESS, job_id=1)).states == {State.PAUSED: 1}
    assert (await rig.call(api.NODES))[0].paused_count == 1
    assert await rig.queue(states=(State.RUNNING,)) == []

    resuming = asyncio.create_task(rig.steer("resume", **paused))
    await node.rest((await node.expect(link.Resume)).attempt, "running")
    assert await resuming == 1
    assert await rig.states() == [State.RUNNING]


async def test_thousands_are_paused_by_name_in_one_request(rig):
    node = await rig.node()
    attempts = await running(rig, node, 2000, name="run", cpu_millis=10, memory_bytes=GIB // 64)
    pausing = asyncio.create_task(rig.steer("pause", names=("run",)))
    assert {(await node.obey_pause()).attempt for _ in attempts} == set(attempts)
    assert await pausing == 2000
    assert set(await rig.states()) == {State.PAUSED}


async def test_a_pause_says_which_task_it_failed_for_and_why(rig, monkeypatch):
    monkeypatch.setattr(pause, "_RETURN_S", 0)
    node = await rig.node()
    first, second, third = await running(rig, node, 3)
    pausing = asyncio.create_task(rig.steer("pause", 1))
    for _ in range(3):
        await node.expect(link.Pause)
    await node.rest(first, "paused", "user")
    await node.rest(second, "running", error="it can't be frozen")
    await node.end(third, State.TIMEOUT)
    await node.rest(third, "running", error="it has ended")
    with pytest.raises(Conflict, match="task 1_1: it can't be frozen; 1 of the 2 tasks are paused"):
        await pausing

    pausing = asyncio.create_task(rig.steer("pause", "1_1"))
    await node.expect(link.Pause)
    await node.hang_up()
    with pytest.raises(Unavailable, match="its node a has not confirmed it"):
        await pausing
    with pytest.raises(Conflict, match="can't resume task 1_0: its node a is not responding"):
        await rig.steer("resume", "1_0")


async def test_a_pause_just_after_a_restart_waits_to_hear_that_the_task_runs(rig):
    await rig.submit()
    node = await rig.node()
    attempt = await node.start()
    await rig.restart()
    pausing = asyncio.create_task(rig.steer("pause", 1))
    node = await rig.node(like=node, has=[attempt])
    await node.send(link.Started(attempt=attempt, at=time.time()), link.Heartbeat(load=0))
    await node.obey_pause()
    assert await pausing == 1


async def test_a_preempted_sandbox_is_woken_by_the_scheduler_alone_even_after_a_kill(new_rig):
    rig = await new_rig(as_process=True)
    node = await rig.node()
    [victim] = await running(rig, node, qos="low", memory_bytes=64 * GIB)
    await rig.create({"qos": "high"})
    assert await node.obey_pause() == link.Pause(attempt=victim, cause="preempted")
    urgent = await node.start()
    await rig.ready(2)
    await rig.restart()
    node = await rig.node(like=node, has=[victim, urgent])
    await node.rest(victim, "paused", "preempted")
    assert await node.sync() == []
    assert await rig.queue(ids=("1",)) == [(1, None, State.PAUSED, "Preempted")]
    with pytest.raises(Conflict, match="it is preempted, and wakes by itself"):
        await rig.steer("resume", 1)
    assert await rig.steer("resume", qos=("low",)) == 0
    await node.end(urgent)
    assert await node.expect(link.Resume) == link.Resume(attempt=victim)


@pytest.mark.parametrize(("requeue", "state"), [(True, State.PENDING), (False, State.PREEMPTED)])
async def test_a_preempted_batch_task_has_its_grace_time_even_after_a_kill(new_rig, requeue, state):
    rig = await new_rig("[controller]\nmax_requeues = 0\n[qos.low]\ngrace_s = 42", as_process=True)
    node = await rig.node(cpus=1)
    await rig.submit(qos="low", requeue=requeue)
    victim = await node.start()
    await rig.submit(qos="high")
    assert await node.expect(link.Stop) == link.Stop(attempt=victim, grace_s=42)
    await rig.restart()
    node = await rig.node(cpus=1, like=node, has=[victim])
    assert await node.expect(link.Stop) == link.Stop(attempt=victim, grace_s=42)
    await node.end(victim, State.CANCELLED, exit_code=1)
    assert (await node.start()).job_id == 2
    detail = await rig.call(api.TASK, job_id=1, index=0)
    assert (detail.task.state, detail.attempts[0].state) == (state, State.PREEMPTED)
