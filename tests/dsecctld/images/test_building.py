from msgspec.structs import replace

from dsec import api, link
from dsec.stacks import Credentials
from dsec.states import State
from tests.dsecctld.images.shelf import build, ended, names, row, start_import, upload
from tests.dsecctld.rig import submission
from tests.support.sandboxes import eventually


async def folders(rig, count):
    return [f"folder@{await upload(rig, b'%d' % number)}" for number in range(count)]


async def fail(node, error, lasting):
    order = await node.expect(link.Build)
    await node.send(link.Built(build_id=order.build_id, error=error, lasting=lasting))


async def test_an_import_shows_its_progress_and_is_named_only_at_its_end(rig):
    build_id = await start_import(rig, "app")
    assert (await rig.call(api.BUILD, build_id=build_id)).state == "waiting"
    node = await rig.node()
    order = await node.expect(link.Build)
    await node.send(link.BuildProgress(build_id=build_id, done_bytes=3, total_bytes=9))
    await node.sync()
    info = await rig.call(api.BUILD, build_id=build_id)
    assert (info.state, info.done_bytes, info.total_bytes) == ("running", 3, 9)
    assert await names(rig) == []
    await build(rig, node, order)
    assert (await ended(rig, build_id)).state == "done"
    assert await start_import(rig, "copy", b"app") == build_id
    assert await names(rig) == ["app", "copy"]


async def test_a_node_builds_a_few_at_a_time_and_requests_take_turns(new_rig):
    rig = await new_rig("[controller]\nbuilds_per_node = 1")
    await rig.submit(rows=[row(workspace=name) for name in await folders(rig, 5)], hold=True)
    late = await start_import(rig, "late")
    node = await rig.node()
    first = await node.expect(link.Build)
    assert rig.sql("SELECT count(*) FROM builds WHERE node IS NOT NULL") == [(1,)]
    await build(rig, node, first)
    assert (await node.expect(link.Build)).build_id == late


async def test_a_failed_build_ends_its_own_tasks_and_a_retry_builds_again(rig):
    node, [folder] = await rig.node(), await folders(rig, 1)
    await rig.submit(rows=[row(workspace=folder), row(), row(workspace=folder)], hold=True)
    await fail(node, "../x leaves the archive", lasting=True)
    page = await rig.call(api.RESULTS, job_id=1, wait_s=20)
    cause = "can't import the workspace folder: ../x leaves the archive"
    assert [(task.index, task.state, task.reason) for task in page.tasks] == [
        (0, State.BOOT_FAIL, cause),
        (2, State.BOOT_FAIL, cause),
    ]
    assert await rig.steer("retry", 1) == 2
    await build(rig, node)
    starts = [await node.start(), await node.start()]
    assert starts == [(1, 0, 1), (1, 2, 1)]
    await node.end(starts[0])
    assert [task.reason for task in await rig.tasks()] == ["", "JobHeldUser", ""]


async def test_a_build_that_the_platform_fails_is_tried_again_but_not_for_ever(new_rig):
    rig = await new_rig("[controller]\nmax_requeues = 1")
    node, build_id = await rig.node(), await start_import(rig, "app")
    for _ in range(2):
        await fail(node, "the builder was killed", lasting=False)
    info = await ended(rig, build_id)
    assert (info.state, info.error) == ("failed", "node a: the builder was killed")
    assert await names(rig) == []


async def test_a_build_is_repeated_after_a_reconnection_and_moves_when_its_node_is_lost(new_rig):
    rig = await new_rig("[controller]\nnode_timeout_s = 1.5")
    node, build_id = await rig.node(), await start_import(rig, "app")
    order = await node.expect(link.Build)
    await node.hang_up()
    node = await rig.node(like=node)
    assert await node.expect(link.Build) == order
    await node.hang_up()
    other = await rig.node("b")
    assert await other.expect(link.Build) == order
    node = await rig.node(like=node)
    await node.send(link.Built(build_id=build_id, error="stale", lasting=True))
    await node.sync()
    await build(rig, other, order)
    assert (await ended(rig, build_id)).state == "done"


async def test_builds_and_the_tasks_that_wait_for_them_outlive_a_kill(new_rig):
    rig = await new_rig("[controller]\nbuilds_per_node = 1", as_process=True)
    node, build_id = await rig.node(), await start_import(rig, "app")
    order = await node.expect(link.Build)
    await rig.submit(rows=[row(image="app"), row(workspace=(await folders(rig, 1))[0])])
    await rig.create({"image": "app"})
    await rig.restart()
    assert {entry[3] for entry in await rig.queue()} == {"Importing"}
    node = await rig.node(like=node)
    assert await node.expect(link.Build) == order
    stack = await build(rig, node, order)
    orders = [await node.expect(link.Start | link.Build) for _ in range(3)]
    assert {o.attempt: o.stack.layers for o in orders if isinstance(o, link.Start)} == {
        (1, 0, 1): stack.layers,
        (2, 0, 1): stack.layers,
    }
    await build(rig, node, next(o for o in orders if isinstance(o, link.Build)))
    assert await node.start() == (1, 1, 1)
    assert (await ended(rig, build_id)).state == "done"


async def test_a_build_that_lost_its_login_in_a_restart_says_so(rig, registry):
    login = {registry.host: Credentials(username="me", password="secret")}
    request = submission(image=f"{registry.host}/private:1")
    await rig.call(api.SUBMIT, replace(request, credentials=login))
    await rig.restart()
    await fail(await rig.node(), "it needs a login", lasting=True)
    [task] = (await rig.call(api.RESULTS, job_id=1, wait_s=20)).tasks
    assert "keeps no logins" in task.reason


async def test_a_build_is_dropped_once_no_task_waits_for_it(rig):
    await rig.submit(rows=[row(workspace=name) for name in await folders(rig, 3)])
    assert await rig.steer("cancel", "1_[0-1]") == 2
    node = await rig.node()
    await build(rig, node)
    assert await node.run() == (1, 2, 1)

    async def all_have_ended():
        return rig.sql("SELECT count(*) FROM builds WHERE ended_at IS NULL") == [(0,)]

    await eventually(all_have_ended)
    assert rig.sql("SELECT count(*) FROM builds WHERE node IS NOT NULL") == [(1,)]
