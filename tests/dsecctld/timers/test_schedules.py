import asyncio
import time

import pytest

from dsec import api, link
from dsec.dsecctld.timers import clock, firing
from dsec.errors import InvalidRequest, LimitExceeded, NotFound, Unavailable
from dsec.spec import Dependencies, Dependency, Foreground
from dsec.stacks import FOLDER_PREFIX
from tests.dsecctld.images.shelf import build, gc, imported, upload
from tests.dsecctld.projects import lab
from tests.dsecctld.rig import submission
from tests.support.sandboxes import eventually

# No firing comes by itself while a test runs.
LEAP_DAY = "17 3 29 2 *"
WEEK_S = 7 * 86400


async def add(rig, cron=LEAP_DAY, token="", key=None, **fields):
    request = api.Scheduling(cron=cron, submission=submission(**fields))
    return await rig.call(api.ADD_SCHEDULE, request, token=token, key=key)


async def settled(rig, after):
    async def look():
        found = await rig.call(api.SCHEDULES)
        return all(info.next_run_at.timestamp() > after for info in found) and found

    return await eventually(look)


async def fire(rig, in_s=0):
    """Makes every schedule due, while the controller is down."""
    await rig.stop()
    rig.sql("UPDATE schedules SET due_at = ?", due_at := time.time() + in_s)
    await rig.start()
    return await settled(rig, max(due_at, time.time() - 60) + 1e-3)


async def test_a_schedule_submits_its_job_when_it_is_due_and_not_before(rig):
    added = await add(rig, rows=[{"n": 1}, {"n": "é"}], name="nightly")
    assert (added.schedule_id, added.task_count, added.last_job_id) == (1, 2, None)
    assert await rig.call(api.SCHEDULES) == [added]
    due_at = time.time() + 0.5
    (info,) = await fire(rig, in_s=0.5)
    assert (info.last_job_id, info.error, info.next_run_at) == (1, "", added.next_run_at)
    tasks = await rig.tasks(columns=("n",))
    assert [(task.name, task.columns["n"]) for task in tasks] == [("nightly", 1), ("nightly", "é")]
    assert tasks[0].submitted_at.timestamp() >= due_at


async def test_a_week_of_downtime_is_one_run_and_the_next_waits_for_that_to_end(rig):
    await add(rig, "@daily")
    assert (await fire(rig, in_s=-WEEK_S))[0].last_job_id == 1
    (info,) = await fire(rig)
    assert (info.last_job_id, info.error) == (1, "skipped, since job 1 had not ended")
    await rig.steer("cancel", 1)
    (info,) = await fire(rig)
    assert (info.last_job_id, info.error) == (2, "")
    assert len(await rig.tasks()) == 2


async def test_kills_among_the_firings_double_and_lose_none(new_rig):
    rig = await new_rig("[limits]\nschedules = 10000", as_process=True)
    added = cut_short = 0
    while cut_short < 2:  # On a busy machine a kill may come after the last firing.
        before, added = added, added + 30
        for number in range(before, added):
            await add(rig, name=f"s{number}")
        await rig.stop()
        rig.sql("UPDATE schedules SET due_at = 1 WHERE id > ?", before)
        starting = asyncio.create_task(rig.start())
        while len(rig.sql("SELECT id FROM jobs")) == before:
            await asyncio.sleep(0.001)
        starting.cancel()
        await rig.stop()
        cut_short += len(rig.sql("SELECT id FROM jobs")) < added
        # Else a second firing would be skipped, and so go unseen.
        rig.sql("UPDATE schedules SET last_job_id = NULL")
        await rig.start()
        await settled(rig, time.time())
    assert sorted(task.name for task in await rig.tasks()) == sorted(f"s{n}" for n in range(added))


@pytest.mark.sqlite
async def test_a_job_is_not_stored_unless_its_firing_is(rig, monkeypatch, caplog):
    monkeypatch.setattr(clock, "_RETRY_S", 0.01)
    await add(rig)
    await rig.stop()
    rig.sql("UPDATE schedules SET due_at = 1")
    rig.sql("CREATE TRIGGER broken BEFORE UPDATE ON schedules BEGIN SELECT * FROM nothing_; END")
    await rig.start()
    await eventually(lambda: "schedule 1 is put off" in caplog.text)
    assert await rig.tasks() == []
    rig.sql("DROP TRIGGER broken")
    await settled(rig, time.time())
    assert len(await rig.tasks()) == 1


async def test_an_outage_is_shown_and_the_run_comes_once_it_is_over(rig, monkeypatch):
    async def away(*_, **__):
        raise Unavailable("the registry is away")

    async def shown():
        return (await rig.call(api.SCHEDULES))[0].error == "the registry is away"

    monkeypatch.setattr(clock, "_RETRY_S", 0.01)
    await add(rig)
    rig.sql("UPDATE schedules SET due_at = 1")
    with monkeypatch.context() as outage:
        outage.setattr(firing, "submit", away)
        await rig.restart()
        await eventually(shown)
    (info,) = await settled(rig, time.time())
    assert (info.last_job_id, info.error) == (1, "")


async def test_each_run_pins_the_name_anew(rig):
    node = await rig.node()
    await imported(rig, node, "app", b"old")
    await add(rig, image="app")
    newer = await imported(rig, node, "app", b"new")
    await fire(rig)
    node = await rig.node(like=node)
    start = await node.expect(link.Start)
    assert start.stack.layers == (newer,)
    await node.end(start.attempt)


async def test_a_run_that_is_refused_says_why_and_the_schedule_stays(rig):
    await imported(rig, await rig.node(), "tools", at="/")
    await add(rig, toolkits=("tools",))
    await rig.call(api.REMOVE, names=("tools",))
    (info,) = await fire(rig)
    assert "there is no toolkit 'tools'" in info.error
    assert await rig.tasks() == []


async def test_gc_leaves_a_schedules_folder_until_the_schedule_goes(rig):
    await add(rig, workspace=FOLDER_PREFIX + await upload(rig, b"folder"))
    for _ in range(2):
        await fire(rig)
        node = await rig.node()
        await build(rig, node)
        await node.run()
        freed = await gc(rig)
        assert (freed.layers, freed.uploads) == (1, 0)
    await rig.call(api.REMOVE_SCHEDULE, schedule_id=1)
    assert (await gc(rig)).uploads == 1


async def test_a_schedule_runs_as_its_user_until_the_token_is_revoked(rig):
    await rig.add_users("ada", "bob")
    await add(rig, token="ada")
    assert await rig.call(api.SCHEDULES, token="bob") == []
    with pytest.raises(NotFound, match="you have no schedule 1"):
        await rig.call(api.REMOVE_SCHEDULE, schedule_id=1, token="bob")
    await fire(rig)
    assert [task.user for task in await rig.tasks()] == ["ada"]
    await rig.steer("cancel", 1)
    await rig.call(api.REVOKE_TOKENS, users=("ada",))
    assert "revoked" in (await fire(rig))[0].error
    assert len(await rig.tasks()) == 1


async def test_a_user_who_has_left_the_project_gets_no_run_and_its_manager_can_clear_up(rig):
    await lab.found_lab(rig)
    await add(rig, token="bob", project="lab/build")
    await lab.enrol(rig, "lab/build", "bob", None)
    assert "lab/build" in (await fire(rig))[0].error
    assert await rig.tasks() == []
    assert await rig.call(api.SCHEDULES, token="eve") == []
    await rig.call(api.REMOVE_SCHEDULE, schedule_id=1, token="ada")
    assert await rig.call(api.SCHEDULES) == []


async def test_a_schedule_whose_account_has_another_name_now_submits_nothing(rig):
    await add(rig)
    rig.sql("UPDATE schedules SET user_name = 'gone'")
    assert "gone no longer has the Unix account" in (await fire(rig))[0].error
    assert await rig.tasks() == []


async def test_adding_acts_once_and_within_the_limit(new_rig):
    rig = await new_rig("[limits]\nschedules = 1")
    assert (await add(rig, test_only=True)).schedule_id is None
    assert await add(rig, key="k") == await add(rig, key="k")
    with pytest.raises(LimitExceeded, match=r"limits\.schedules"):
        await add(rig)
    await rig.call(api.REMOVE_SCHEDULE, schedule_id=1)
    assert (await add(rig)).schedule_id == 2


async def test_what_could_never_run_is_refused_at_once(rig):
    await rig.node()
    after = Dependencies(on=(Dependency(kind="afterok", job_id=await rig.submit(hold=True)),))
    for cause, fields in {
        "no --begin": {"begin_at": 1.0},
        "singleton": {"dependencies": after},
        "foreground": {"foreground": Foreground()},
        "no node": {"cpu_millis": 10**6},
        "bad hour": {"cron": "0 24 * * *"},
    }.items():
        with pytest.raises(InvalidRequest, match=cause):
            await add(rig, **fields)
    assert await rig.call(api.SCHEDULES) == []
