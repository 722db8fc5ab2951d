import asyncio
import time

import pytest
from msgspec import Raw

from dsec import api, link
from dsec.dependencies import parse_dependencies as on
from dsec.errors import Conflict, InvalidRequest, NotFound, PermissionDenied
from dsec.spec import Dependencies, Row
from dsec.states import State


async def test_an_update_is_on_disk_and_spares_the_time_limit_of_a_task_that_runs(new_rig):
    rig = await new_rig(as_process=True)
    await rig.submit(
        rows=[Row(data=Raw(b"{}"), time_limit_s=s) for s in (100, 200, 300)], throttle=1
    )
    node = await rig.node(cpus=3)
    first = await node.start()
    await rig.update(1, name="new", comment="why", qos="high", nice=5, throttle=2, time_limit_s=60)
    second = await node.expect(link.Start)
    spec = node.definitions[1].spec
    assert (second.time_limit_s, spec.name, spec.qos) == (60, "new", "high")
    await rig.restart()
    entries = await rig.call(api.QUEUE, names=("new",))
    assert {e.indices: e.time_limit_s for e in entries} == {"0": 100, "1": 60, "2": 60}
    assert {(e.comment, e.qos, e.nice, e.throttle) for e in entries} == {("why", "high", 5, 2)}
    assert (await rig.call(api.JOB, job_id=first.job_id)).spec == spec


async def test_an_update_that_is_refused_in_part_changes_nothing(rig):
    await rig.add_users("ada", "bob")
    await rig.node()
    await rig.submit(token="ada", hold=True)
    await rig.submit(token="ada", dependencies=on("afterok:1"))
    before = (await rig.call(api.JOB, job_id=1)).spec
    for fields, error, cause in [
        ({"qos": "best"}, InvalidRequest, "no QoS"),
        ({"partitions": ("gpu",)}, InvalidRequest, "no partition"),
        ({"constraint": "ssd"}, InvalidRequest, "none has the feature"),
        ({"name": ""}, InvalidRequest, "empty"),
        ({"dependencies": on("afterok:9")}, NotFound, "no job 9"),
        ({"dependencies": on("afterok:2")}, InvalidRequest, "job 2"),
        ({"nice": -1}, PermissionDenied, "negative"),
        ({"token": "bob"}, PermissionDenied, "another user"),
    ]:
        with pytest.raises(error, match=cause):
            await rig.update(1, **{"comment": "changed", "token": "ada"} | fields)
    assert (await rig.call(api.JOB, job_id=1)).spec == before
    assert {entry.comment for entry in await rig.call(api.QUEUE)} == {""}


async def test_an_update_that_could_have_no_effect_is_refused(rig):
    await rig.submit()
    node = await rig.node()
    attempt = await node.start()
    with pytest.raises(InvalidRequest, match="say what to change"):
        await rig.update(1)
    with pytest.raises(Conflict, match="one that has started keeps its time limit"):
        await rig.update(1, time_limit_s=60)
    await node.end(attempt)
    with pytest.raises(Conflict, match="job 1 has ended"):
        await rig.update(1, nice=1)
    await rig.create()
    with pytest.raises(InvalidRequest, match="is interactive, so its name is fixed"):
        await rig.update(2, name="other")


async def test_lifting_a_dependency_and_a_begin_time_frees_the_job(rig):
    await rig.submit(hold=True)
    await rig.submit(dependencies=on("afterok:1"), begin_at=time.time() + 3600)
    node = await rig.node()
    await rig.update(2, dependencies=Dependencies())
    assert await rig.queue(ids=("2",)) == [(2, None, State.PENDING, "BeginTime")]
    await rig.update(2, begin_at=time.time())
    assert (await node.start()).job_id == 2


async def test_updates_at_once_all_take_effect(rig):
    await rig.create()
    changes = {"nice": 3}, {"comment": "why"}, {"qos": "low"}
    await asyncio.gather(*(rig.update(1, **change) for change in changes))
    node = await rig.node()
    await node.start()
    spec = node.definitions[1].spec
    assert (spec.nice, spec.comment, spec.qos) == (3, "why", "low")
