"""What outlasts a SIGKILL of the controller, and a disk that takes no more."""

import resource

import pytest
from msgspec import Raw

from dsec import api, link
from dsec.errors import InvalidRequest, StorageFailed, Unavailable
from dsec.spec import Row
from dsec.states import State
from dsec.units import GIB
from tests.support.sandboxes import eventually


async def test_an_acknowledged_request_is_on_disk_and_its_repeat_does_nothing(new_rig):
    rig = await new_rig(as_process=True)
    assert await rig.submit(key="submit", array="0-3") == 1
    assert await rig.steer("cancel", "1_0", key="cancel") == 1
    await rig.steer("retry", 1)
    await rig.restart()
    assert await rig.submit(key="submit", array="0-3") == 1
    assert await rig.steer("cancel", "1_0", key="cancel") == 1
    assert await rig.queue() == [(1, "0-3", State.PENDING, "ReqNodeNotAvail")]


async def test_a_restart_loses_no_result_and_repeats_no_start(new_rig):
    rig = await new_rig(as_process=True)
    old = await rig.node(cpus=4)
    await rig.submit(array="0-3")
    done, ends_unheard, cancelled, never_arrived = [await old.start() for _ in range(4)]
    await old.end(done, result=b"1")
    await old.hang_up()
    await rig.steer("cancel", "1_2")
    await rig.restart()

    node = await rig.node(cpus=4, like=old, has=[done, ends_unheard, cancelled])
    assert (node.epoch, node.welcome) == (old.epoch + 1, old.welcome)
    assert (await node.expect(link.Forget)).attempt == done
    assert (await node.expect(link.Stop)).attempt == cancelled
    assert await node.run(result=b"4") == never_arrived
    await node.end(done, State.FAILED, result=b"0")
    await node.end(ends_unheard, result=b"2")
    await node.end(cancelled, State.CANCELLED)
    assert [(task.state, task.result, task.attempts) for task in await rig.tasks()] == [
        ("COMPLETED", 1, 1),
        ("COMPLETED", 2, 1),
        ("CANCELLED", None, 1),
        ("COMPLETED", 4, 1),
    ]


async def test_holds_drains_sizes_and_spent_retries_outlast_a_restart(rig):
    node = await rig.node(cpus=1)
    rows = [Row(data=Raw(b"{}"), memory_bytes=n * GIB, time_limit_s=n) for n in (1, 2, 3)]
    await rig.submit(rows=rows, retries=1)
    await rig.steer("hold", "1_2")
    await node.run(exit_code=0)
    attempt = await node.start()
    await rig.call(api.DRAIN, nodes=("a",), drain=True, reason="new fan")
    await node.end(attempt, State.FAILED)
    before = await rig.call(api.QUEUE), await rig.call(api.PROGRESS, job_id=1)
    await node.hang_up()
    await rig.restart()

    assert (await rig.call(api.QUEUE), await rig.call(api.PROGRESS, job_id=1)) == before
    with pytest.raises(InvalidRequest, match="largest that would fit is 1 CPU"):
        await rig.submit(cpu_millis=2000)
    node = await rig.node(cpus=1, like=node)
    [info] = await rig.call(api.NODES)
    assert (info.state, info.reason) == ("drained", "new fan")
    await rig.call(api.DRAIN, nodes=("a",), drain=False)
    assert await node.run(State.FAILED) == (1, 1, 2)
    results = await rig.call(api.RESULTS, job_id=1, after=1)
    assert [(task.index, task.state) for task in results.tasks] == [(1, "FAILED")]


async def test_a_node_that_never_returns_after_a_restart_is_lost(rig):
    node = await rig.node()
    await rig.submit(requeue=False)
    await node.start()
    await node.hang_up()
    rig.configure("[controller]\nnode_timeout_s = 0.1")
    await rig.restart()
    progress = await rig.call(api.PROGRESS, job_id=1, wait_s=30)
    assert progress.states == {State.NODE_FAIL: 1}


async def test_a_job_id_is_not_reused_once_its_rows_are_gone(rig):
    await rig.submit()
    await rig.stop()
    rig.sql("DELETE FROM definitions")
    rig.sql("DELETE FROM jobs")
    await rig.start()
    assert await rig.submit() == 2


def limit_files(rig, size_bytes):
    _, hard = resource.prlimit(rig.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(rig.process.pid, resource.RLIMIT_FSIZE, (size_bytes or hard, hard))


@pytest.mark.sqlite
async def test_a_full_disk_refuses_changes_serves_reads_and_loses_nothing(new_rig):
    rig = await new_rig(as_process=True)
    node = await rig.node(cpus=1)
    await rig.submit(array="0-1", key="first")
    attempt = await node.start()

    limit_files(rig, 1)
    with pytest.raises(StorageFailed, match="can't write the database"):
        await rig.submit(key="second")
    await node.report_end(attempt, result=b"7")

    async def shows_the_fault():
        return (1, "0", State.RUNNING, "DatabaseUnwritable") in await rig.queue()

    await eventually(shows_the_fault)
    await rig.call(api.HEALTH)
    with pytest.raises(Unavailable, match="can't write its database"):
        await rig.call(api.HEALTH, ready=True)
    with pytest.raises(StorageFailed, match="nothing was changed"):
        await rig.steer("cancel", 1)
    assert await rig.submit(array="0-1", key="first") == 1
    assert not any(state.is_final for state in await rig.states())
    assert State.COMPLETED not in (await rig.call(api.PROGRESS, job_id=1)).states
    assert await node.sync() == []

    limit_files(rig, None)
    assert (await node.expect(link.Forget)).attempt == attempt
    await node.run()
    assert await rig.submit(key="second") == 2
    assert [(t.state, t.result) for t in await rig.tasks(ids=("1",))] == [
        ("COMPLETED", 7),
        ("COMPLETED", None),
    ]


@pytest.mark.sqlite
async def test_steering_that_meets_the_full_disk_first_says_so_and_acts_once(new_rig):
    rig = await new_rig(as_process=True)
    await rig.submit(array="0-4")
    limit_files(rig, 1)
    with pytest.raises(StorageFailed, match="takes effect once that is mended"):
        await rig.steer("cancel", 1, key="cancel")
    limit_files(rig, None)
    assert (await rig.call(api.PROGRESS, job_id=1, wait_s=30)).states == {State.CANCELLED: 5}
    assert await rig.steer("cancel", 1, key="cancel") == 5
