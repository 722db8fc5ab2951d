"""`DSecClient` and `Job`, against a real cluster."""

import asyncio

import pytest

from libdsec import DSecClient, InvalidRequest, NotFound, State, Unavailable
from tests.support.sandboxes import eventually

UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"


@pytest.fixture
def client(client, cluster, monkeypatch):
    monkeypatch.chdir(cluster.folder)
    return client


async def test_a_script_runs_with_its_arguments(cluster, client):
    job = await client.submit(cluster.write("job.sh", 'echo "$1"; echo e >&2; exit 3'), ["a b"])
    progress = await job.wait()
    assert (progress.states, progress.exit_code) == ({State.FAILED: 1}, 3)
    assert (await job.output(), await job.output(stderr=True)) == (b"a b\n", b"e\n")
    assert [(task.id, task.index) for task in await job.tasks()] == [(str(job.id), None)]


async def test_results_come_as_tasks_end_with_their_columns(cluster, client):
    manifest = cluster.write("rows.csv", "name,other\nslow,1\nquick,2\n")
    script = "grep -q quick $DSEC_INPUT || sleep 600; echo 0.5 > $DSEC_RESULT"
    job = await client.submit(wrap=script, manifest=manifest)
    results = job.results(columns=["name"])
    first = await anext(results)
    assert (first.columns, first.result) == ({"name": "quick"}, 0.5)
    assert await job.cancel() == 1
    assert [(task.index, task.state) async for task in results] == [(0, State.CANCELLED)]
    assert [task.index for task in await job.tasks(states=[State.COMPLETED])] == [1]


@pytest.mark.parametrize("timeout", [0, 0.05])
async def test_a_wait_that_times_out_leaves_the_job_alone(client, timeout):
    job = await client.submit(wrap="true", hold=True)
    with pytest.raises(TimeoutError, match="goes on"):
        await job.wait(timeout=timeout)
    assert (await job.progress()).states == {State.PENDING: 1}


async def test_a_running_tasks_output_comes_from_its_node(client):
    job = await client.submit(wrap="echo so far; sleep 600", array="3")
    assert await eventually(lambda: job.output(3)) == b"so far\n"
    with pytest.raises(InvalidRequest, match="is an array"):
        await job.output()


async def test_many_waits_do_not_hold_up_other_calls(client):
    job = await client.submit(wrap="true", hold=True)
    *ends, cancelled = await asyncio.gather(*(job.wait() for _ in range(150)), job.cancel())
    assert cancelled == 1
    assert all(end.states == {State.CANCELLED: 1} for end in ends)


async def test_a_check_queues_nothing(cluster, client):
    assert await client.check(wrap="true", array="0-9", hold=True) == 10
    with pytest.raises(InvalidRequest):
        await client.check(wrap="true", cpus_per_task=64)
    assert cluster.json("dq --json") == []


async def test_a_job_is_found_by_its_id(cluster, client):
    job_id = cluster.submit("--wrap true")
    assert (await client.job(str(job_id)).wait()).states == {State.COMPLETED: 1}
    assert (await client.job(job_id)).id == job_id
    with pytest.raises(NotFound):
        await client.job(999_999)


async def test_waits_outlast_a_restart_of_the_controller(new_cluster, monkeypatch):
    cluster = new_cluster()
    monkeypatch.chdir(cluster.folder)
    async with DSecClient(cluster.url) as client:
        script = f"[ $DSEC_ARRAY_TASK_ID = 0 ] || {UNTIL_GO}"
        job = await client.submit(wrap=script, array="0-2")
        waiting, results = asyncio.create_task(job.wait()), job.results()
        assert (await anext(results)).index == 0
        await asyncio.to_thread(cluster.kill, "dsecctld")
        cluster.write("go", "")
        restart = asyncio.create_task(asyncio.to_thread(cluster.up))
        assert sorted([task.index async for task in results]) == [1, 2]
        assert (await waiting).states == {State.COMPLETED: 3}
        await restart


async def test_a_client_that_is_not_open_says_so(tmp_path):
    client = DSecClient(f"unix://{tmp_path}/dsec.sock")
    with pytest.raises(Unavailable, match="dsec up"):
        await client.open()
    with pytest.raises(InvalidRequest, match="not open"):
        await client.submit(wrap="true")


async def test_a_warning_points_at_the_caller(client):
    with pytest.warns(UserWarning, match="NOT_SET") as seen:
        await client.submit(wrap="true", image="host", export="NOT_SET")
    assert [warning.filename for warning in seen] == [__file__]


async def test_an_unknown_option_is_refused(client):
    with pytest.raises(TypeError, match="unknown option 'memory'"):
        await client.submit(wrap="true", memory="1G")


async def test_a_client_refuses_another_event_loop(client):
    with pytest.raises(InvalidRequest, match="event loop"):
        await asyncio.to_thread(asyncio.run, client.list_sandboxes())
