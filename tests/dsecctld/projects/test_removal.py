import asyncio

import pytest

from dsec import api, link
from dsec.errors import Conflict, DSecError, InvalidRequest, PermissionDenied, Unauthenticated
from dsec.states import State
from tests.dsecctld.projects.lab import create, enrol, found_lab, issue, listed
from tests.dsecctld.rig import submission


async def test_a_removed_member_loses_tasks_tokens_and_default_but_not_the_history(rig):
    await found_lab(rig)
    await issue(rig, "bound", project="lab/solve", token="eve")
    await rig.call(api.SET_DEFAULT_PROJECT, project="lab/solve", token="eve")
    await rig.submit(token="eve")
    await rig.submit(project="default", token="eve")
    await rig.submit(project="lab/solve", token="ada")
    with pytest.raises(Conflict, match="eve has the unfinished job 1 in lab/solve;"):
        await enrol(rig, "lab/solve", "eve", None, token="ada")
    await rig.call(api.PROJECTS, project="lab/solve", token="bound")

    await enrol(rig, "lab/solve", "eve", None, force=True, token="ada")
    for _ in range(2):
        assert await rig.states() == [State.CANCELLED, State.PENDING, State.PENDING]
        assert await rig.states(token="eve") == [State.CANCELLED, State.PENDING]
        assert [(n, p.is_default) for n, p in (await listed(rig, "eve")).items()] == [
            ("default", True)
        ]
        with pytest.raises(Unauthenticated):
            await rig.queue(token="bound")
        for user in ("eve", "ada"):
            with pytest.raises((Conflict, PermissionDenied), match="lab/solve"):
                await rig.steer("retry", 1, token=user)
        await rig.restart()


async def test_a_manager_who_becomes_a_member_loses_only_the_projects_below(rig):
    await found_lab(rig)
    await enrol(rig, "lab/build", "ada")
    for project in ("lab", "lab/build", "lab/solve"):
        await rig.submit(project=project, token="ada")
    await rig.submit(project="lab/build", token="bob")
    await enrol(rig, "lab", "ada", "member", force=True)
    assert await rig.states(token="ada") == [State.PENDING, State.PENDING, State.CANCELLED]


async def test_no_submission_that_races_with_a_removal_stays_in_the_queue(rig):
    await found_lab(rig)

    async def flood(submit):
        with pytest.raises(DSecError, match="lab/solve"):  # noqa: PT012
            while True:
                await submit()
                flowing.set()

    def submit():
        return rig.submit(project="lab/solve", token="eve")

    def create_one():
        return rig.create({"project": "lab/solve"}, together=True, token="eve")

    flowing = asyncio.Event()
    floods = asyncio.gather(*map(flood, [submit, create_one] * 8))
    await flowing.wait()
    await enrol(rig, "lab/solve", "eve", None, force=True)
    await floods
    assert set(await rig.states()) == {State.CANCELLED}


async def test_a_project_goes_once_it_is_empty_and_its_successor_inherits_nothing(rig):
    await found_lab(rig)
    await issue(rig, "bound", project="lab/solve", token="eve")
    node = await rig.node()
    await rig.submit(token="bound")
    attempt = await node.start()
    with pytest.raises(InvalidRequest, match="can't be removed"):
        await rig.call(api.REMOVE_PROJECT, project="default")
    with pytest.raises(Conflict, match="below lab first"):
        await rig.call(api.REMOVE_PROJECT, project="lab", force=True)
    with pytest.raises(PermissionDenied):
        await rig.call(api.REMOVE_PROJECT, project="lab/solve", force=True, token="eve")
    with pytest.raises(Conflict, match="--force"):
        await rig.call(api.REMOVE_PROJECT, project="lab/solve", token="ada")

    removal = rig.call(api.REMOVE_PROJECT, project="lab/solve", force=True, token="ada")
    removing = asyncio.create_task(removal)
    await node.expect(link.Stop)
    with pytest.raises(Conflict, match="being removed"):
        await rig.submit(token="bound")
    await node.report_end(attempt, State.CANCELLED)
    await removing

    await create(rig, "lab/solve", "ada")
    await enrol(rig, "lab/solve", "zoe", "manager")
    await rig.restart()
    assert [member.user for member in (await listed(rig))["lab/solve"].members] == ["zoe"]
    seen = [await rig.states(token=user) for user in ("ada", "eve", "zoe")]
    assert seen == [[State.CANCELLED], [State.CANCELLED], []]
    with pytest.raises(Unauthenticated):
        await rig.queue(token="bound")


async def test_no_job_or_schedule_of_a_removed_project_runs_in_its_successor(rig):
    await found_lab(rig)
    await rig.submit(project="lab/solve", token="eve")
    nightly = api.Scheduling(cron="17 3 29 2 *", submission=submission(project="lab/solve"))
    await rig.call(api.ADD_SCHEDULE, nightly, token="eve")
    await rig.steer("cancel", 1)
    with pytest.raises(Conflict, match="lab/solve has schedules"):
        await rig.call(api.REMOVE_PROJECT, project="lab/solve")
    await rig.call(api.REMOVE_PROJECT, project="lab/solve", force=True)
    await create(rig, "lab/solve")
    await enrol(rig, "lab/solve", "eve")
    assert await rig.call(api.SCHEDULES) == []
    with pytest.raises(Conflict, match="lab/solve has been removed"):
        await rig.steer("retry", 1, token="eve")
