import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from dsec import api
from dsec.errors import InvalidRequest, NotFound
from dsec.states import State
from dsec.units import MIB


async def test_pages_hold_every_task_once_and_in_order(rig):
    await rig.submit()
    await rig.submit(array="0-9000:2")
    await rig.submit(rows=[{"n": 5, "other": 0}, {}])
    await rig.submit()
    await rig.steer("cancel", "2_[3000-5000]", "3_0")
    assert (await rig.call(api.TASKS)).cursor
    tasks = await rig.tasks(columns=("n",))
    evens = [f"2_{index}" for index in range(0, 9001, 2)]
    assert [task.id for task in tasks] == ["1", *evens, "3_0", "3_1", "4"]
    assert [task.columns["n"] for task in tasks[-4:]] == [None, 5, None, None]
    cancelled = await rig.tasks(states=(State.CANCELLED,))
    assert [task.id for task in cancelled] == [*evens[1500:2501], "3_0"]
    assert await rig.states(ids=("2_[0,3000,9000]",)) == ["PENDING", "CANCELLED", "PENDING"]
    with pytest.raises(InvalidRequest, match="not a cursor"):
        await rig.call(api.TASKS, cursor="x")


async def test_large_results_make_short_pages(rig):
    node = await rig.node(cpus=1)
    await rig.submit(array="0-5")
    for _ in range(6):
        await node.run(result=b'"%s"' % (b"x" * MIB))
    assert len((await rig.call(api.TASKS)).tasks) == 4
    assert [len(task.result) for task in await rig.tasks()] == [MIB] * 6
    first = await rig.call(api.RESULTS, job_id=1)
    rest = await rig.call(api.RESULTS, job_id=1, after=first.after)
    assert [(len(page.tasks), page.done) for page in (first, rest)] == [(4, False), (2, True)]


async def test_results_come_in_the_order_that_tasks_end_and_wake_those_who_wait(rig):
    node = await rig.node()
    await rig.submit(rows=[{"n": "first"}, {"n": "second"}], env={"SECRET": "x"})
    first, second = await node.start(), await node.start()
    results = asyncio.create_task(rig.call(api.RESULTS, job_id=1, wait_s=30, columns=("n",)))
    progress = asyncio.create_task(rig.call(api.PROGRESS, job_id=1, wait_s=30))
    await node.end(second, State.FAILED, exit_code=3)
    page = await results
    assert ([task.columns for task in page.tasks], page.done) == ([{"n": "second"}], False)
    job = await rig.call(api.JOB, job_id=1)
    assert (job.states, job.manifest_columns) == ({"RUNNING": 1, "FAILED": 1}, ["n"])
    assert job.spec.env == {}
    await node.end(first, exit_code=0)
    assert await progress == api.Progress(
        task_count=2, states={"COMPLETED": 1, "FAILED": 1}, done=True, exit_code=3
    )
    assert [task.index for task in (await rig.call(api.RESULTS, job_id=1)).tasks] == [1, 0]


async def test_a_time_range_finds_what_was_unfinished_in_it(rig):
    await rig.submit(array="0-1")
    await rig.steer("cancel", "1_0")
    now = datetime.now(UTC)
    await rig.submit()
    assert [task.id for task in await rig.tasks(since=now)] == ["1_1", "2"]
    assert [task.id for task in await rig.tasks(until=now)] == ["1_0", "1_1"]
    assert await rig.tasks(until=now - timedelta(days=1)) == []


async def test_what_does_not_exist_is_not_found(rig):
    await rig.submit(array="1-2")
    with pytest.raises(NotFound, match="no job 2"):
        await rig.call(api.PROGRESS, job_id=2)
    with pytest.raises(NotFound, match="no task 1_0"):
        await rig.call(api.TASK, job_id=1, index=0)
