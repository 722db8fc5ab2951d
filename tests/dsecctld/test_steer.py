import asyncio

import pytest

from dsec import api, link
from dsec.errors import Conflict, InvalidRequest, NotFound, PermissionDenied
from dsec.states import State


async def test_a_cancel_ends_what_waits_and_answers_once_what_ran_has_stopped(rig):
    node = await rig.node(cpus=1)
    await rig.submit(array="0-2")
    attempt = await node.start()
    cancel = asyncio.create_task(rig.steer("cancel", 1))
    assert await node.expect(link.Stop) == link.Stop(attempt=attempt, grace_s=5)
    await node.end(attempt, State.CANCELLED, exit_code=143)
    assert await cancel == 3
    assert await rig.queue() == []
    assert [(task.state, task.exit_code, task.attempts) for task in await rig.tasks()] == [
        ("CANCELLED", 143, 1),
        ("CANCELLED", None, 0),
        ("CANCELLED", None, 0),
    ]


async def test_a_user_cannot_release_an_admins_hold(rig):
    await rig.add_users("ada")
    await rig.submit(token="ada", array="0-2")
    assert await rig.steer("hold", "1_[0-1]", token="ada") == 2
    assert await rig.steer("hold", "1_[1-2]") == 2
    assert await rig.steer("hold", 1, token="ada") == 0
    await rig.restart()
    with pytest.raises(PermissionDenied, match="has held task 1_1"):
        await rig.steer("release", 1, token="ada")
    assert [task.reason for task in await rig.tasks()] == ["JobHeldUser", *["JobHeldAdmin"] * 2]
    assert await rig.steer("release", "1_0", token="ada") == 1
    assert (1, "1-2", "PENDING", "JobHeldAdmin") in await rig.queue()
    assert await rig.steer("release", 1) == 2
    assert await rig.steer("hold", 1, token="ada") == 3
    assert await rig.steer("release", 1, token="ada") == 3


async def test_a_hold_counts_no_task_that_runs(rig):
    node = await rig.node(cpus=1)
    await rig.submit(array="0-2")
    await node.start()
    assert await rig.steer("hold", 1) == 2


async def test_a_filter_picks_the_tasks_that_match_every_field(rig):
    await rig.submit(name="x", labels={"run": "1"})
    await rig.submit(name="x", labels={"run": "2"}, array="0-9")
    await rig.submit(name="y", labels={"run": "2"})
    assert await rig.steer("cancel", names=("x",), states=(State.RUNNING,)) == 0
    assert await rig.steer("hold", "2_[0-3],2_9", "3", names=("x",), labels=("run=2",)) == 5
    assert await rig.queue(ids=("2_[2-5]",)) == [
        (2, "2-3", "PENDING", "JobHeldUser"),
        (2, "4-5", "PENDING", "ReqNodeNotAvail"),
    ]
    assert await rig.steer("release", names=("x",)) == 5
    with pytest.raises(InvalidRequest, match="say which tasks"):
        await rig.steer("cancel")
    with pytest.raises(NotFound, match="no job 4"):
        await rig.steer("cancel", 1, 4)
    assert len(await rig.queue()) == 3


async def test_retry_runs_again_what_did_not_complete_even_after_the_job_has_ended(rig):
    node = await rig.node(cpus=1)
    await rig.submit(rows=[{"n": n} for n in range(3)])
    await node.run(exit_code=0)
    await node.run(State.FAILED, exit_code=9, result=b"0")
    await node.run(State.TIMEOUT)
    first = await rig.call(api.RESULTS, job_id=1)

    assert await rig.steer("retry", 1, states=(State.FAILED,)) == 1
    start = await node.expect(link.Start)
    assert (start.attempt, start.row) == ((1, 1, 2), b'{"n":1}')
    progress = await rig.call(api.PROGRESS, job_id=1)
    assert (progress.done, progress.exit_code) == (False, 0)
    assert (await rig.tasks())[1].result is None
    await node.end(start.attempt, result=b"1")
    later = await rig.call(api.RESULTS, job_id=1, after=first.after)
    assert ([(task.index, task.result) for task in later.tasks], later.done) == ([(1, 1)], True)
    assert await rig.steer("retry", 1) == 1


async def test_requeue_runs_again_both_what_runs_and_what_has_ended(rig):
    node = await rig.node(cpus=1)
    await rig.submit(array="0-2")
    await node.run()
    attempt = await node.start()
    requeue = asyncio.create_task(rig.steer("requeue", 1))
    await node.expect(link.Stop)
    await node.end(attempt, State.CANCELLED)
    assert await requeue == 2
    assert [await node.run() for _ in range(3)] == [(1, 0, 2), (1, 1, 2), (1, 2, 1)]


async def test_a_task_cancelled_between_attempts_shows_no_earlier_result(rig):
    node = await rig.node()
    await rig.submit(retries=1)
    attempt = await node.start()
    await rig.steer("hold", 1)
    await node.end(attempt, State.FAILED, result=b"0", exit_code=1)
    await rig.steer("cancel", 1)
    [task] = await rig.tasks()
    assert (task.state, task.attempts, task.result, task.exit_code) == ("CANCELLED", 1, None, None)


async def test_a_signal_reaches_only_what_runs(rig):
    node = await rig.node(cpus=1)
    await rig.submit(array="0-5")
    attempt = await node.start()
    assert await rig.steer("signal", 1, signal=10) == 1
    assert await node.expect(link.Signal) == link.Signal(attempt=attempt, number=10)


async def test_quiesce_is_refused_while_tasks_run_unless_it_may_requeue_them(rig):
    node = await rig.node()
    await rig.submit()
    attempt = await node.start()
    with pytest.raises(Conflict, match="1 task is running"):
        await rig.call(api.QUIESCE)
    quiesce = asyncio.create_task(rig.call(api.QUIESCE, force=True))
    await node.expect(link.Stop)
    await node.end(attempt, State.CANCELLED)
    await quiesce
    assert await rig.states() == [State.PENDING]
    await node.hang_up()
    await rig.restart()
    assert await (await rig.node(like=node)).run() == (1, 0, 2)
