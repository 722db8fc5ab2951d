import pytest

from dsec import api
from dsec.dependencies import parse_dependencies as on
from dsec.errors import NotFound, PermissionDenied
from dsec.spec import Dependencies, Dependency
from dsec.states import State

WAITS, NEVER = (State.PENDING, "Dependency"), (State.PENDING, "DependencyNeverSatisfied")


async def test_a_dependency_on_what_is_not_there_or_not_ones_own_is_refused(rig):
    await rig.add_users("ada")
    await rig.submit(array="0-3")
    with pytest.raises(NotFound, match="the dependency can't be met: there is no job 2"):
        await rig.submit(dependencies=on("afterok:2"))
    with pytest.raises(NotFound, match="there is no task 1_4"):
        await rig.submit(dependencies=on("afterok:1_4"))
    with pytest.raises(PermissionDenied, match="job 1 belongs to another user"):
        await rig.submit(dependencies=on("afterany:1"), token="ada")
    assert len(await rig.queue()) == 1


@pytest.mark.parametrize("submitted", ["before the end", "after the end"])
async def test_dependencies_are_judged_by_how_tasks_ended_before_a_restart(rig, submitted):
    async def submit_dependents():
        for text in ("afterok:1", "afternotok:1", "afterok:1_0"):
            await rig.submit(dependencies=on(text), hold=True)
        await rig.submit(dependencies=on("aftercorr:1"), array="0-1", hold=True)

    await rig.submit(array="0-1")
    if submitted == "before the end":
        await submit_dependents()
    node = await rig.node(cpus=1)
    await node.run()
    await node.run(State.FAILED)
    if submitted == "after the end":
        await submit_dependents()
    else:
        await rig.restart()
        node = await rig.node(cpus=1, like=node)
    await rig.steer("release", 2, 3, 4, 5)
    assert [(await node.run())[:2] for _ in range(3)] == [(3, 0), (4, 0), (5, 0)]
    assert await rig.queue() == [(2, None, *NEVER), (5, "1", *NEVER)]
    await rig.steer("retry", 1)
    assert [(await node.run())[:2] for _ in range(3)] == [(1, 1), (2, 0), (5, 1)]


async def test_a_start_frees_a_job_and_the_queue_shows_what_is_still_awaited(rig):
    await rig.submit()
    await rig.submit(hold=True)
    await rig.submit(dependencies=on("after:1,afterany:2"))
    await rig.submit(dependencies=on("after:1"))
    node = await rig.node()
    assert [(await node.start()).job_id for _ in range(2)] == [1, 4]
    [entry] = await rig.call(api.QUEUE, ids=("3",))
    assert (entry.state, entry.reason, entry.dependency) == (*WAITS, "afterany:2")


async def test_a_delay_counts_from_a_start_that_is_in_the_history(rig):
    await rig.submit()
    node = await rig.node()
    await node.run()  # It began 10 seconds ago.
    for delay_s in (60, 5):
        after = Dependency(kind="after", job_id=1, delay_s=delay_s)
        await rig.submit(dependencies=Dependencies(on=(after,)))
    assert (await node.run()).job_id == 3
    assert await rig.queue() == [(2, None, *WAITS)]


async def test_a_job_that_is_retried_still_heeds_its_dependencies(rig):
    await rig.submit()
    await rig.submit(dependencies=on("afterok:1"))
    await rig.submit(dependencies=on("afternotok:1"))
    await rig.steer("cancel", 2, 3)
    node = await rig.node()
    await node.run()
    await rig.steer("retry", 2, 3)
    assert (await node.run()).job_id == 2
    assert await rig.queue() == [(3, None, *NEVER)]
