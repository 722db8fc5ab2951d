"""QoS, partitions, begin times, groups and fair share, from the request to a node's orders."""

import time

import pytest
from msgspec import Raw

from dsec import api, link
from dsec.errors import Conflict, InvalidRequest
from dsec.spec import Row
from dsec.states import State
from tests.support.sandboxes import eventually

PARTITIONS = """
[partitions.main]
nodes = "a,b"
[partitions.short]
nodes = "b"
max_time_s = "10m"
[partitions.empty]
nodes = "c"
"""


async def test_what_could_never_run_is_refused_with_the_cause(new_rig):
    rig = await new_rig(PARTITIONS)
    await rig.node("a", traits={"features": ("nvme",), "gres": {"license": 2}})
    await rig.node("b", traits={"features": ("arm",)})
    for fields, cause in [
        ({"qos": "best"}, "no QoS 'best'; this cluster has high, normal, low"),
        ({"partitions": ("gpu",)}, "no partition 'gpu'; this cluster has main, short, empty"),
        ({"partitions": ("empty",)}, "partition empty has no node"),
        ({"partitions": ("short",), "time_limit_s": 601}, "short allows 10:00 at most"),
        ({"partitions": ("short",), "time_limit_s": 0}, "the time limit is unlimited"),
        ({"constraint": "nvme&"}, "constraint"),
        ({"constraint": "ssd"}, "none has the feature 'ssd'"),
        ({"constraint": "nvme&arm"}, "meets the constraint"),
        ({"constraint": "nvme", "partitions": ("short",)}, "meets the constraint"),
        ({"gres": {"gpu": 1}}, "has gpu:1; the nodes have license"),
        ({"gres": {"license": 3}}, "has license:3"),
        ({"latency_class": "ls"}, "can protect the latency class ls"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            await rig.submit(**fields)
        with pytest.raises(InvalidRequest, match=cause):
            await rig.create(fields, together=True)
    with pytest.raises(InvalidRequest, match="none of those that it names is in partition short"):
        await rig.submit(partitions=("short",), nodelist=("a",))
    with pytest.raises(InvalidRequest, match="the time limit is 11:00"):
        await rig.submit(partitions=("short",), rows=[{}, Row(data=Raw(b"{}"), time_limit_s=660)])
    assert await rig.tasks() == []


async def test_a_task_runs_in_one_of_its_partitions_and_listings_say_which(new_rig):
    rig = await new_rig(PARTITIONS)
    await rig.submit(partitions=("empty", "short"), qos="low", gres={"license": 1})
    [waiting] = await rig.call(api.QUEUE)
    assert (waiting.partition, waiting.qos, waiting.project) == ("empty,short", "low", "default")
    node = await rig.node("b", traits={"gres": {"license": 2}})
    start = await node.expect(link.Start)
    assert (start.time_limit_s, node.definitions[1].spec.partitions) == (600, ("short",))
    [info] = await rig.call(api.NODES)
    assert (info.partitions, info.used_gres) == (["main", "short"], {"license": 1})
    assert [entry.partition for entry in await rig.call(api.QUEUE)] == ["short"]
    await node.end(start.attempt)
    [task] = await rig.tasks(partitions=("short",), qos=("low",), projects=("default",))
    assert (task.partition, task.qos, task.project) == ("short", "low", "default")
    for other in ({"partitions": ("main",)}, {"qos": ("high",)}, {"projects": ("lab",)}):
        assert await rig.tasks(**other) == []


async def test_a_higher_qos_goes_first_and_the_parts_of_a_priority_add_up(rig):
    for qos in ("low", None, "high"):
        await rig.submit(qos=qos, nice=7)
    assert [entry.qos for entry in await rig.call(api.QUEUE)] == ["high", "normal", "low"]
    parts = (await rig.call(api.JOB, job_id=3)).priority
    assert parts.total == parts.qos + parts.age + parts.fair_share - 7
    node = await rig.node(cpus=1)
    assert [(await node.run()).job_id for _ in range(3)] == [3, 2, 1]
    assert (await rig.call(api.JOB, job_id=3)).priority is None


async def test_a_job_starts_at_its_begin_time_with_no_event_even_after_a_restart(rig):
    await rig.submit(begin_at=time.time() + 3600)
    await rig.submit(begin_at=(begin_at := time.time() + 1))
    await rig.restart()
    node = await rig.node()
    assert (await node.run()).job_id == 2
    assert time.time() >= begin_at
    assert await rig.queue() == [(1, None, State.PENDING, "BeginTime")]


async def test_jobs_outlive_their_qos_and_wait_for_a_partition_that_has_changed(new_rig):
    rig = await new_rig(PARTITIONS + "[qos.bulk]\npriority = 200")
    await rig.submit(partitions=("short",), qos="bulk", array="0-1")
    await rig.submit(time_limit_s=3600)
    node = await rig.node("b", cpus=1)
    attempt = await node.start()
    rig.configure('[partitions.main]\nmax_time_s = "10m"')
    await rig.restart()
    node = await rig.node("b", cpus=1, like=node, has=[attempt])
    await node.end(attempt)
    assert sorted(await rig.queue()) == [
        (1, "1", State.PENDING, "PartitionConfig"),
        (2, None, State.PENDING, "PartitionTimeLimit"),
    ]
    await rig.update(1, partitions=())
    assert (await node.run()).job_id == 1
    await rig.update(2, time_limit_s=60)
    assert (await node.run()).job_id == 2


async def test_merged_calls_that_differ_in_what_is_the_jobs_become_separate_jobs(rig):
    specs = {"name": "a"}, {"qos": "low"}, {"qos": "normal"}, {"qos": "best"}
    created = await rig.create(*specs, keys=["w", "x", "y", "z"])
    assert [each.id for each in created] == ["1_0", "2", "1_1", ""]
    assert [each.id for each in await rig.create(keys=["x", "y"])] == ["2", "1_1"]
    with pytest.raises(InvalidRequest, match="one qos, but these have 'normal' and 'low'"):
        await rig.create(*specs[:2], together=True)


async def test_a_group_starts_whole_or_waits_whole_and_one_that_never_could_is_refused(rig):
    node = await rig.node(cpus=3, traits={"latency_classes": "idle"})

    async def create(keys, size):
        return await rig.create({"latency_class": "ls"}, keys=keys, together=True, group_size=size)

    with pytest.raises(InvalidRequest, match="never hold a group of 4 sandboxes"):
        await create([""] * 4, 4)
    with pytest.raises(InvalidRequest, match="3 sandboxes make no whole groups of 2"):
        await create([""] * 3, 2)
    await create(list("abcd"), 2)
    with pytest.raises(Conflict, match="keys of 1 of the 2 sandboxes in group 0 are taken"):
        await create(list("ae"), 2)
    first, second = await node.start(), (await node.expect(link.Start)).attempt
    await rig.restart()
    node = await rig.node(
        cpus=3, traits={"latency_classes": "idle"}, like=node, has=[first, second]
    )
    await node.send(link.Started(attempt=first, at=time.time()))
    await node.sync()
    assert await rig.ready(1, wait_s=0) == []
    await node.send(link.Started(attempt=second, at=time.time()))
    assert [each.id for each in await rig.ready(1)] == ["1_0", "1_1"]
    assert await rig.queue(states=(State.PENDING,)) == [(1, "2-3", State.PENDING, "Resources")]


@pytest.mark.parametrize("killed", [False, True])
async def test_fair_share_remembers_past_usage_through_a_restart(new_rig, killed):
    rig = await new_rig("[priority]\nhalf_life_s = 20" if killed else "", as_process=killed)
    await rig.add_users("ada", "bob")
    node = await rig.node(cpus=1)
    await rig.submit(token="ada")
    attempt = await node.start()

    async def saved():
        return rig.sql("SELECT 1 FROM usage WHERE user_name = 'ada' AND cpu_s > 0")

    if killed:
        await eventually(saved)
    await node.end(attempt)
    await rig.restart()
    await rig.submit(token="ada")
    later = await rig.submit(token="bob")
    node = await rig.node(cpus=1, like=node)
    assert (await node.start()).job_id == later
