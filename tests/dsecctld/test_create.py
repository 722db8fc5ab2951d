"""Creating interactive tasks: their specs, their keys and their limits."""

import asyncio

import pytest

from dsec import api, link
from dsec.errors import InvalidRequest, LimitExceeded, StorageFailed
from dsec.spec import InteractiveSpec
from dsec.states import State
from dsec.units import GIB
from tests.dsecctld.test_recovery import limit_files
from tests.support.sandboxes import eventually


def ids(created):
    return [each.id or each.error.code for each in created]


@pytest.mark.parametrize("restart", [False, True])
async def test_each_task_starts_with_its_own_spec_and_the_defaults(rig, restart):
    own = {"name": "b", "env": {"A": "1"}, "cpu_millis": 4000, "memory_bytes": 16 * GIB}
    own |= {"time_limit_s": 60, "idle_stop_s": 5}
    assert ids(await rig.create({}, own, {})) == ["1_0", "1_1", "1_2"]
    if restart:
        await rig.restart()
    node = await rig.node()
    starts = [await node.expect(link.Start) for _ in range(3)]
    defaults = {"name": "sandbox", "cpu_millis": 1000, "memory_bytes": GIB, "time_limit_s": 0}
    defaults |= {"idle_stop_s": 0, "idle_pause_s": 600, "paused_stop_s": 86400}
    defaults |= {"project": "default", "qos": "normal", "partitions": ("main",)}
    usual, other = InteractiveSpec(**defaults), InteractiveSpec(**defaults | own)
    assert [start.interactive for start in starts] == [usual, other, usual]
    limits = [(start.cpu_millis, start.memory_bytes, start.time_limit_s) for start in starts]
    assert limits == [(1000, GIB, 0), (4000, 16 * GIB, 60), (1000, GIB, 0)]
    job = node.definitions[1].spec
    assert (job.interactive, job.sealed, job.script, job.array) == (True, True, b"", "0-2")


async def test_a_lone_task_has_no_index_unless_it_was_asked_for_as_an_array(rig):
    assert ids(await rig.create() + await rig.create(together=True)) == ["1", "2_0"]
    assert await rig.submit() == 3


async def test_equal_specs_cost_one_row_and_one_line_of_the_queue(rig):
    await rig.create({}, {}, keys=[""] * 8000)
    assert rig.sql("SELECT count(*) FROM interactive_specs") == [(1,)]
    assert await rig.queue() == [(1, "0-7999", State.PENDING, "ReqNodeNotAvail")]


async def test_names_and_labels_count_task_by_task(rig):
    await rig.create({"name": "a", "labels": {"k": "x=y"}}, {"name": "b"}, {"name": "a"})
    await rig.restart()
    assert [(e.name, e.indices) for e in await rig.call(api.QUEUE)] == [("a", "0,2"), ("b", "1")]
    [labelled] = await rig.sandboxes(labels=("k=x=y",))
    assert (labelled.id, labelled.name, labelled.labels) == ("1_0", "a", {"k": "x=y"})
    assert await rig.steer("stop", names=("a",)) == 2
    assert [info.id for info in await rig.sandboxes()] == ["1_1"]
    assert await rig.steer("cancel", 1) == 1
    assert [(task.id, task.name) for task in await rig.tasks(names=("b",))] == [("1_1", "b")]


BAD_SPECS = [
    ({"image": "Ubuntu"}, InvalidRequest, "no image 'Ubuntu'"),
    ({"env": {"A": "x" * 131072}}, LimitExceeded, "the variable 'A'"),
    ({"env": {f"A{n}": "x" * 100_000 for n in range(20)}}, LimitExceeded, "environment"),
    ({"labels": {str(n): "x" * 1000 for n in range(5)}}, LimitExceeded, "labels"),
    ({"labels": {"a=b": "c"}}, InvalidRequest, "= in its key"),
    ({"memory_bytes": 65 * GIB}, InvalidRequest, "would fit is 128 CPUs and 64G"),
]


async def test_a_bad_spec_falls_alone_unless_they_stand_together(rig):
    await rig.node()
    for job, (spec, error, message) in enumerate(BAD_SPECS, 1):
        with pytest.raises(error, match=message):
            await rig.create({}, spec, together=True)
        assert ids(await rig.create(spec, {})) == [error.code, str(job)]


async def test_requests_past_a_limit_are_refused(new_rig):
    rig = await new_rig("[limits]\narray_tasks = 5\nqueued_tasks = 2")
    with pytest.raises(LimitExceeded, match="limit is 5"):
        await rig.create(keys=[""] * 6)
    with pytest.raises(LimitExceeded, match="queued_tasks"):
        await rig.create({}, {}, {}, together=True)
    with pytest.raises(InvalidRequest, match="beyond"):
        await rig.call(api.CREATE, specs=[], sandboxes=[api.WantedSandbox()])
    with pytest.raises(InvalidRequest, match="interactive"):
        await rig.submit(interactive=True)
    assert ids(await rig.create(keys=["a", "b", "c", "a"])) == [
        "1_0",
        "1_1",
        "limit_exceeded",
        "1_0",
    ]


async def test_a_key_makes_one_sandbox_however_requests_race(rig):
    replies = await asyncio.gather(*(rig.create(keys=["k", f"own{n}", "k"]) for n in range(20)))
    shared = [each for reply in replies for each in (reply[0], reply[2])]
    assert len({each.id for each in shared}) == 1
    assert sum(not each.existed for each in shared) == 1
    assert len(await rig.sandboxes()) == 21


async def test_a_key_is_its_users_own_and_outlasts_the_controller(rig):
    await rig.create(keys=["k"])
    await rig.add_users("ada")
    assert await rig.create({"image": "Gone"}, keys=["k"]) == [api.Created(id="1", existed=True)]
    assert await rig.create(keys=["k"], token="ada") == [api.Created(id="2")]


async def test_a_key_is_free_again_only_if_its_task_never_started(rig):
    keys = ["waited", "broke", "ran"]
    await rig.create(keys=keys)
    await rig.steer("stop", "1_0")
    node = await rig.node()
    broke, ran = (await node.expect(link.Start)).attempt, await node.start()
    await node.end(broke, State.BOOT_FAIL)
    await node.end(ran, State.PREEMPTED, started_at=None)
    assert ids(await rig.create(keys=keys)) == ["2_0", "2_1", "1_2"]
    assert ids(await rig.create(keys=keys)) == ["2_0", "2_1", "1_2"]


async def test_a_creation_that_is_sent_again_acts_once(rig):
    first = await rig.create({}, {"image": "Gone"}, key="request")
    await rig.restart()
    assert await rig.create({}, {"image": "Gone"}, key="request") == first
    assert len(await rig.sandboxes()) == 1


@pytest.mark.sqlite
async def test_a_creation_that_could_not_be_written_leaves_no_sandbox(new_rig):
    rig = await new_rig(as_process=True)
    limit_files(rig, 1)
    with pytest.raises(StorageFailed, match="no sandbox was created"):
        await rig.create(keys=["k"])
    limit_files(rig, None)
    await eventually(rig.states)
    assert await rig.create(keys=["k"]) == [api.Created(id="2")]
    assert await rig.states() == [State.CANCELLED, State.PENDING]
