import asyncio
import os

import pytest
from msgspec import Raw

from dsec import api, link
from dsec.errors import Conflict, InvalidRequest, LimitExceeded
from dsec.spec import Bind, InputFile, Row
from dsec.units import GIB
from tests.dsecctld.rig import submission

LIMITS = """
[limits]
array_tasks = 10
queued_tasks = 12
queued_jobs = 3
script_bytes = 100
row_bytes = 50
"""
PATCH = (InputFile(column="patch", path="fix.diff"),)


async def test_a_node_gets_the_job_with_defaults_and_each_task_its_row(new_rig):
    rig = await new_rig('[defaults]\ncpus = 0.5\ntime_limit_s = "1m"')
    node = await rig.node()
    odd = b'{"n": 1e999, "text": "$(touch x)\\u0000"}'
    rows = [Row(data=Raw(odd)), Row(data=Raw(b"{}"), memory_bytes=2 * GIB, time_limit_s=0)]
    await rig.submit(array="3,7", rows=rows)
    starts = [await node.expect(link.Start) for _ in rows]
    assert [(s.attempt, s.memory_bytes, s.time_limit_s, s.row) for s in starts] == [
        ((1, 3, 1), GIB, 60, odd),
        ((1, 7, 1), 2 * GIB, 0, b"{}"),
    ]
    job = node.definitions[1]
    assert (job.spec.cpu_millis, job.account.uid) == (500, os.geteuid())


async def test_a_bad_submission_is_refused_with_its_cause_and_leaves_nothing(new_rig):
    rig = await new_rig(LIMITS)
    await rig.node()
    inside = f"/{rig.home.path}/../{rig.home.path.name}/db"
    for fields, error, cause in [
        ({"array": "0-10"}, LimitExceeded, "11 tasks.*limits.array_tasks"),
        ({"array": ""}, InvalidRequest, "no index"),
        ({"script": b"#" * 101}, LimitExceeded, "limits.script_bytes"),
        ({"rows": [{}, {"a": "x" * 50}]}, LimitExceeded, "row 1.*limits.row_bytes"),
        ({"rows": [{}], "array": "0-1"}, InvalidRequest, "2 tasks, but 1 manifest"),
        ({"rows": [{}, [1]]}, InvalidRequest, "row 1 is not a JSON object"),
        ({"rows": [Row(data=Raw(b'{"a": "\xff"}'))]}, InvalidRequest, "row 0 is not a JSON"),
        ({"rows": [{"patch": 1}, {}], "inputs": PATCH}, InvalidRequest, "row 1 has no column"),
        ({"inputs": PATCH}, InvalidRequest, "no manifest"),
        ({"image": "Ubuntu"}, InvalidRequest, "no image 'Ubuntu'"),
        ({"image": None}, InvalidRequest, "needs both workdir and submit_dir"),
        ({"image": None, "workdir": inside, "submit_dir": "/"}, InvalidRequest, "own folder"),
        ({"binds": (Bind(source=inside, target="/x"),)}, InvalidRequest, "own folder"),
        ({"output": f"{inside}/%j"}, InvalidRequest, "own folder"),
        ({"nodelist": ("z",)}, InvalidRequest, "no node 'z'"),
        ({"exclude": ("a",)}, InvalidRequest, "excludes every node"),
        ({"args": ("x" * 131072,)}, LimitExceeded, "argument 1"),
        ({"env": {f"V{n}": "x" * 100_000 for n in range(21)}}, LimitExceeded, "environment"),
        ({"labels": {str(n): "x" * 1000 for n in range(5)}}, LimitExceeded, "labels"),
        ({"cpu_millis": 2500}, InvalidRequest, "largest that would fit is 2 CPUs and 8G"),
        ({"rows": [Row(data=Raw(b"{}"), memory_bytes=9 * GIB)]}, InvalidRequest, "1 CPU and 9G"),
    ]:
        with pytest.raises(error, match=cause):
            await rig.submit(**fields)
    assert await rig.submit(test_only=True) is None
    assert await rig.submit() == 1


async def test_a_job_that_touches_the_host_needs_a_node_that_can(rig):
    offer = link.Offer(
        cpu_millis=1000, memory_bytes=GIB, backends=("container",), only_uid=os.geteuid() + 1
    )
    await rig.node(offer=offer)
    with pytest.raises(InvalidRequest, match="run as another user"):
        await rig.submit(output="/srv/out")
    assert await rig.submit() == 1


async def test_the_queue_has_limits_that_submissions_at_once_cannot_pass(new_rig):
    rig = await new_rig(LIMITS)
    answers = await asyncio.gather(
        *(rig.submit(array="1-5") for _ in range(8)), return_exceptions=True
    )
    assert sorted(answer for answer in answers if not isinstance(answer, LimitExceeded)) == [1, 2]
    await rig.submit()
    with pytest.raises(LimitExceeded, match="queued_jobs"):
        await rig.submit()
    await rig.steer("cancel", 1)
    await rig.submit()
    with pytest.raises(LimitExceeded, match="queued_jobs"):
        await rig.steer("retry", 1)


async def test_a_request_sent_many_times_at_once_acts_once(rig):
    assert await asyncio.gather(*(rig.submit(key="same") for _ in range(20))) == [1] * 20
    assert len(await rig.queue()) == 1


async def test_a_key_is_for_one_request_of_one_caller(rig):
    await rig.add_users("ada")
    await rig.submit(key="same", rows=[{"n": 1}])
    with pytest.raises(Conflict, match="another request"):
        await rig.submit(key="same", rows=[{"n": 2}])
    assert await rig.submit(key="same", token="ada") == 2
    assert [(await rig.call(api.SUBMIT, submission(), key="")).job_id for _ in "ab"] == [3, 4]


async def test_old_receipts_are_dropped(rig, monkeypatch):
    monkeypatch.setattr("dsec.dsecctld.db.changes.KEPT_RECEIPTS", 2)
    for key in "abcd":
        await rig.submit(key=key)
    assert rig.sql("SELECT key FROM receipts ORDER BY id") == [("c",), ("d",)]
