import io
import time

import pytest

from dsec import api, link
from dsec.dsecctld.timers import retention
from dsec.errors import DSecError, NotFound
from dsec.spec import Dependencies, Dependency
from dsec.states import State
from dsec.store.folder import FolderStore
from dsec.store.keys import collected_key, output_key
from tests.dsecctld.images.shelf import age, is_whole, put_layer
from tests.support.sandboxes import eventually

DAY_S = 86400


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(retention, "BATCH_JOBS", 2)
    monkeypatch.setattr(retention, "BATCH_ROWS", 3)


async def run_job(rig, node, task_count=1, state=State.COMPLETED):
    """Each task has output in the store and in its row, and a collected file."""
    job_id = await rig.submit(
        rows=[{"n": n} for n in range(task_count)], cpu_millis=100, memory_bytes=2**24
    )
    for attempt in [await node.start() for _ in range(task_count)]:
        for key in (output_key(attempt, "stdout"), collected_key(attempt)):
            FolderStore(rig.home.store).put(key, io.BytesIO(b"out"))
        await node.end(
            attempt,
            state,
            stdout=link.KeptOutput(total_bytes=3, kept_bytes=3),
            stderr=link.KeptOutput(total_bytes=3, kept_bytes=3, inline=b"err"),
            collected_files=1,
            result=b"7",
        )
    return job_id


async def two_days_pass(rig, *job_ids):
    await rig.stop()
    for job_id in job_ids:
        rig.sql("UPDATE jobs SET ended_at = ended_at - ? WHERE id = ?", 2 * DAY_S, job_id)
    await rig.start()


async def until(rig, statement, expected):
    async def holds():
        return [value for (value,) in rig.sql(statement)] == expected

    await eventually(holds)


def jobs_with_files(rig):
    return {int(path.parent.name) for path in rig.home.store.glob("jobs/*/*")}


async def test_old_output_goes_and_says_so_while_results_and_newer_output_stay(new_rig):
    rig = await new_rig('[retention]\noutput_s = "1d"')
    node = await rig.node()
    for task_count in (7, 1, 2, 1):
        await run_job(rig, node, task_count)
    await two_days_pass(rig, 1, 2, 3)
    await until(rig, "SELECT job_id FROM attempts WHERE stderr IS NOT NULL", [4])
    assert jobs_with_files(rig) == {4}
    for route in (api.OUTPUT, api.COLLECTED):
        with pytest.raises(NotFound, match=r"task 1_6 have expired"):
            await rig.call(route, job_id=1, index=6)
    assert (await rig.call(api.OUTPUT, job_id=4, index=0)).data == b"out"
    assert [task.result for task in await rig.tasks()] == [7] * 11


async def test_old_history_goes_whole_and_its_ids_are_not_used_again(new_rig):
    rig = await new_rig('[retention]\nhistory_s = "1d"')
    node = await rig.node()
    for task_count in (1, 7, 1, 2):
        await run_job(rig, node, task_count)
    await two_days_pass(rig, 2, 3, 4)
    await until(rig, "SELECT id FROM jobs", [1])
    assert jobs_with_files(rig) == {1}
    assert [task.id for task in await rig.tasks()] == ["1_0"]
    with pytest.raises(NotFound, match="job 4 any more: it has expired"):
        await rig.call(api.JOB, job_id=4)
    with pytest.raises(NotFound, match=r"there is no job 5$"):
        await rig.call(api.JOB, job_id=5)
    assert await rig.submit() == 5


@pytest.mark.sqlite
async def test_a_job_that_is_half_deleted_is_never_seen_and_goes_after_a_restart(new_rig):
    rig = await new_rig('[retention]\nhistory_s = "1d"')
    await run_job(rig, await rig.node(), 7, State.FAILED)
    rig.sql("CREATE TRIGGER broken BEFORE DELETE ON definitions BEGIN SELECT * FROM nothing_; END")
    await two_days_pass(rig, 1)
    await until(rig, "SELECT indices FROM jobs", [""])
    assert await rig.tasks() == []
    after = Dependencies(on=(Dependency(kind="afterok", job_id=1),))
    for request in (
        rig.call(api.PROGRESS, job_id=1),
        rig.steer("retry", 1),
        rig.submit(dependencies=after),
    ):
        with pytest.raises(DSecError, match="no job 1"):
            await request
    rig.sql("DROP TRIGGER broken")
    await rig.restart()
    await until(rig, "SELECT id FROM jobs", [])


@pytest.mark.parametrize("setting", ["history_s", "output_s"])
async def test_files_are_not_forgotten_while_the_store_is_away_and_go_once_it_is_back(
    new_rig, monkeypatch, caplog, setting
):
    monkeypatch.setattr(retention, "RETRY_S", 0.05)
    rig = await new_rig(f'[retention]\n{setting} = "1d"')
    await run_job(rig, await rig.node())
    away = rig.home.store.rename(rig.home.store.with_name("away"))
    await two_days_pass(rig, 1)

    async def complaints():
        return [each for each in caplog.records if each.getMessage().startswith("retention")]

    assert not any(each.exc_info for each in await eventually(complaints))
    away.rename(rig.home.store)
    await until(rig, "SELECT job_id FROM attempts WHERE stderr IS NOT NULL", [])
    assert jobs_with_files(rig) == set()


async def test_history_stays_while_a_dependency_or_a_key_needs_it(new_rig):
    rig = await new_rig('[retention]\nhistory_s = "1d"')
    node = await rig.node()
    awaited = await run_job(rig, node)
    (keyed,) = await rig.create(keys=["episode"])
    await node.run()
    unneeded = await run_job(rig, node)
    after = Dependencies(on=(Dependency(kind="afterok", job_id=awaited),))
    waiting = await rig.submit(dependencies=after, hold=True)
    await two_days_pass(rig, 1, 2, 3)
    await until(rig, f"SELECT id FROM jobs WHERE id = {unneeded}", [])
    await rig.restart()
    assert (await rig.create(keys=["episode"]))[0].id == keyed.id
    await rig.steer("release", waiting)
    assert (await (await rig.node()).start()).job_id == waiting


async def test_gc_runs_an_interval_after_the_last_however_often_the_controller_restarts(rig):
    await until(rig, "SELECT name FROM chores", ["gc"])
    layer = put_layer(rig, "unnamed")
    age(rig)
    await rig.stop()
    rig.sql("UPDATE chores SET done_until = ?", (due_at := time.time() + 0.5) - DAY_S)
    assert is_whole(rig, layer)
    await rig.start()

    async def swept():
        return not list(rig.home.store.glob("chunks/*/*"))

    await eventually(swept)
    assert rig.sql("SELECT done_until FROM chores")[0][0] >= due_at
