import pytest

from dsec import api
from dsec.errors import Conflict, InvalidRequest, LimitExceeded, NotFound, PermissionDenied
from dsec.states import State
from dsec.units import GIB
from tests.dsecctld.projects.lab import change, create, enrol, found_lab, listed


async def test_projects_members_and_defaults_outlast_a_restart(rig):
    await found_lab(rig, shares=3, quota={"cpu_millis": 8000}, qos=("normal", "low"))
    await change(rig, "lab/solve", "ada", shares=2, quota={"sandboxes": 5}, description="agents")
    await rig.call(api.SET_DEFAULT_PROJECT, project="lab/solve", token="eve")
    before = await listed(rig, "eve")
    await rig.restart()
    assert await listed(rig, "eve") == before
    assert list(before) == ["default", "lab/solve"]
    solve = before["lab/solve"]
    assert solve.share_fraction == pytest.approx(3 / 4 * 2 / 3)
    assert solve.effective_quota == {"cpu_millis": 8000, "sandboxes": 5}
    assert (solve.qos, solve.description) == (["normal", "low"], "agents")
    await rig.submit(token="eve")
    assert [task.project for task in await rig.tasks()] == ["lab/solve"]


async def test_a_manager_hands_on_no_more_than_they_have(rig):
    await found_lab(rig, quota={"cpu_millis": 8000}, qos=("normal", "low"))
    await create(rig, "lab/solve/deep", "ada", quota={"cpu_millis": 8000}, qos=("low",))
    with pytest.raises(InvalidRequest, match="lab has a quota of 8 CPUs"):
        await change(rig, "lab/solve/deep", "ada", quota={"cpu_millis": 8001})
    with pytest.raises(PermissionDenied, match="may not use the QoS 'high'"):
        await change(rig, "lab/solve", "ada", qos=("high",))
    for project in ("lab", "default"):
        with pytest.raises(PermissionDenied, match="owner and root"):
            await change(rig, project, "ada", quota={"cpu_millis": None})
    with pytest.raises(PermissionDenied, match="owner and root"):
        await create(rig, "other", "ada")

    await enrol(rig, "lab/solve", "eve", "manager", token="ada")
    await change(rig, "lab/solve/deep", "eve", shares=9)
    with pytest.raises(PermissionDenied, match="manager of lab "):
        await change(rig, "lab/solve", "eve", shares=9)
    with pytest.raises(PermissionDenied, match="manager of lab/build"):
        await create(rig, "lab/build/mine", "bob")
    with pytest.raises(PermissionDenied, match="manager of lab/build"):
        await enrol(rig, "lab/build", "bob", "manager", token="bob")


async def test_a_job_needs_a_place_in_its_project_and_a_qos_that_it_may_use(rig):
    await found_lab(rig, qos=("high", "low"))
    await enrol(rig, "lab", "zoe")
    for project, user in (("lab/build", "eve"), ("lab", "eve"), ("lab/solve", "zoe"), ("x", "eve")):
        with pytest.raises(PermissionDenied, match=f"{user} is in no project '{project}'"):
            await rig.submit(project=project, token=user)
    [created] = await rig.create({"project": "lab/build"}, token="eve")
    assert "in no project" in created.error.message
    with pytest.raises(PermissionDenied, match="it has high, low"):
        await rig.submit(project="lab/solve", qos="normal", token="eve")
    job_id = await rig.submit(project="lab/solve", token="eve")
    assert (await rig.call(api.JOB, job_id=job_id)).spec.qos == "low"


async def test_a_quota_lowered_below_its_use_stops_nothing_and_starts_nothing(rig):
    await found_lab(rig, quota={"sandboxes": 2, "memory_bytes": 4 * GIB})
    node = await rig.node(cpus=8)
    with pytest.raises(InvalidRequest, match="quota"):
        await rig.submit(project="lab/solve", memory_bytes=5 * GIB, token="eve")
    await rig.submit(project="lab/build", array="0-1", token="bob")
    first, second = await node.start(), await node.start()
    await rig.submit(project="lab/solve", token="eve")
    await change(rig, "lab", quota={"sandboxes": 1})
    assert (await listed(rig))["lab"].used["sandboxes"] == 2
    await node.end(first)
    [(_, _, state, reason)] = await rig.queue(token="eve")
    assert (state, reason[:8]) == (State.PENDING, "AssocGrp")

    await rig.restart()
    node = await rig.node(cpus=8, like=node, has=[second])
    assert await rig.queue(token="eve") == [(2, None, State.PENDING, reason)]
    await change(rig, "lab", quota={"sandboxes": None})
    assert (await node.start()).job_id == 2


async def test_bad_names_and_too_many_projects_are_refused(new_rig):
    rig = await new_rig("[limits]\nprojects = 1\n")
    for name in ("", "Lab", "lab/", "/lab", "a//b", "a/../b", "a b", "a\n", "a/" * 8 + "a"):
        with pytest.raises(InvalidRequest, match="no name for a project"):
            await create(rig, name)
    with pytest.raises(InvalidRequest, match="none below it"):
        await create(rig, "default/mine")
    with pytest.raises(NotFound, match="no project 'lab'"):
        await create(rig, "lab/evals")
    with pytest.raises(InvalidRequest, match="no QoS 'urgent'"):
        await create(rig, "lab", qos=("urgent",))
    await create(rig, "lab")
    with pytest.raises(Conflict, match="exists"):
        await create(rig, "lab")
    with pytest.raises(LimitExceeded):
        await create(rig, "other")


async def test_a_qos_that_was_taken_away_does_not_come_back_with_a_requeue(rig):
    await found_lab(rig)
    await rig.submit(project="lab/solve", qos="high", token="eve")
    await rig.steer("cancel", 1)
    await rig.call(api.SET_PROJECT, project="lab", qos=("normal",))
    with pytest.raises(Conflict, match="may no longer use the QoS 'high'"):
        await rig.steer("requeue", 1, token="eve")
