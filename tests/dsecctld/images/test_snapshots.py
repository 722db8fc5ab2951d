import asyncio

import pytest

from dsec import api, link
from dsec.errors import Conflict, InvalidRequest, NotFound, PermissionDenied, SandboxEnded
from dsec.spec import Stack
from dsec.stacks import Dropped, Packed, Packing
from dsec.states import State
from tests.dsecctld.images.shelf import gc, imported, is_whole, names, pack, put_layer, row

HOST_JOB = {"image": None, "workdir": "/srv", "submit_dir": "/srv"}


async def running(rig, node, token="", **spec):
    [created] = await rig.create(spec, token=token)
    attempt = await node.start()
    await rig.call(api.READY, ids=(created.id,), wait_s=20)
    return attempt


def snapshot(rig, **fields):
    return asyncio.create_task(rig.call(api.SNAPSHOT, **{"job_id": 1, "index": 0} | fields))


async def test_a_snapshot_is_taken_once_and_its_name_works_as_an_image(rig):
    node, dropped = await rig.node(), Dropped(count=1, paths={"/root/.netrc": "credentials"})
    await running(rig, node)
    twice = [snapshot(rig, name="step:1", key="k") for _ in range(2)]
    layer = await pack(rig, node, dropped=dropped)
    reply = api.SnapshotInfo(
        name="step:1", project="default", kind="image", size_bytes=12288, dropped=dropped
    )
    assert await asyncio.gather(*twice) == [reply, reply]
    await rig.submit(image="step:1")
    start = await node.expect(link.Start)
    assert start.stack == Stack(image="step:1", on_host=True, layers=(layer,))
    shown = await rig.call(api.IMAGE, name="step:1")
    assert (shown.task, shown.dropped) == ("1", dropped)
    assert (await names(rig, snapshots=True), await names(rig, snapshots=False)) == (["step:1"], [])
    with pytest.raises(InvalidRequest, match="host image"):
        await rig.call(api.EXPORT, name="step:1")
    with pytest.raises(InvalidRequest, match="--as toolkit"):
        await rig.submit(toolkits=("step:1",))


async def test_a_fork_has_the_sandboxs_settings_on_a_snapshot_that_expires(rig):
    node = await rig.node()
    base = await imported(rig, node, "base")
    await running(rig, node, image="base", toolkits=("base",), env={"A": "1"}, user="dev")
    asked = snapshot(rig, packing=Packing(keep_all=True))
    layer = await pack(rig, node, below=[base])
    reply = await asked
    assert (reply.spec.env, reply.spec.user) == ({"A": "1"}, "dev")
    assert (await gc(rig)).layers == 0
    await rig.call(api.CREATE, specs=[reply.spec], sandboxes=[api.WantedSandbox()])
    fork = await node.expect(link.Start)
    assert fork.stack.layers == (base, layer)
    assert await names(rig, snapshots=True) == []
    rig.sql("UPDATE names SET expires_at = 1 WHERE expires_at IS NOT NULL")
    with pytest.raises(NotFound, match="only an hour"):
        await rig.submit(image=reply.name)
    assert (await gc(rig)).layers == 0
    await node.end(fork.attempt)
    assert (await gc(rig)).layers == 1


async def test_a_snapshot_is_private_even_if_an_admin_took_it(rig):
    await rig.add_users("eve")
    node = await rig.node()
    await running(rig, node)
    with pytest.raises(PermissionDenied):
        await snapshot(rig, name="loot", token="eve")
    for name in ("Secret", ""):
        asked = snapshot(rig, name=name)
        await pack(rig, node)
        given = (await asked).name
        with pytest.raises((NotFound, InvalidRequest), match=r"no (image|snapshot)"):
            await rig.submit(image=given, token="eve")
        for route in (api.IMAGE, api.DIFF, api.EXPORT):
            with pytest.raises(NotFound):
                await rig.call(route, name=given, token="eve")
    assert await names(rig, "eve") == []


async def test_only_a_running_sealed_task_can_be_packed(rig):
    await rig.submit(**HOST_JOB)
    await rig.submit()
    with pytest.raises(InvalidRequest, match="--image host"):
        await snapshot(rig)
    for fields in ({"snapshot": "s"}, {"allow_snapshot": True}):
        with pytest.raises(InvalidRequest, match="--image host"):
            await rig.submit(**HOST_JOB, **fields)
    with pytest.raises(Conflict, match="not started"):
        await snapshot(rig, job_id=2)
    await rig.steer("cancel", 2)
    with pytest.raises(SandboxEnded):
        await snapshot(rig, job_id=2)


async def test_an_order_outlives_a_reconnection_but_not_the_loss_of_its_node(new_rig):
    rig = await new_rig("[controller]\nnode_timeout_s = 1.5")
    node = await rig.node()
    attempt = await running(rig, node)
    asked = snapshot(rig, name="s")
    order = await node.expect(link.Snapshot)
    await node.hang_up()
    node = await rig.node(like=node, has=[attempt])
    assert await node.expect(link.Snapshot) == order
    await node.hang_up()
    with pytest.raises(SandboxEnded, match="stopped responding"):
        await asked


async def test_gc_leaves_a_snapshot_under_way_and_what_it_lies_on(rig):
    node = await rig.node()
    base = await imported(rig, node, "base")
    attempt = await running(rig, node, image="base")
    await rig.call(api.REMOVE, names=("base",))
    await gc(rig)
    asked = snapshot(rig, name="s")
    order = await node.expect(link.Snapshot)
    await node.end(attempt)
    layer = put_layer(rig, "changes")
    await rig.call(api.GC)
    packed = Packed(stack=Stack(layers=(base, layer)))
    await node.send(link.Snapshotted(snapshot_id=order.snapshot_id, packed=packed))
    await asked
    assert is_whole(rig, base)
    assert is_whole(rig, layer)


async def test_each_task_that_completes_gives_its_snapshot_its_name(rig):
    node = await rig.node()
    with pytest.raises(InvalidRequest, match="tasks 0 and 1 would both"):
        await rig.submit(array="0-1", snapshot="same")
    await rig.submit(array="4,7", snapshot="{id}", rows=[row(snapshot="a"), row(snapshot="b")])
    starts = [await node.expect(link.Start) for _ in "ab"]
    assert all(start.snapshot for start in starts)
    layer = put_layer(rig, "changes")
    await rig.call(api.GC)
    packed = Packed(stack=Stack(on_host=True, layers=(layer,)))
    await node.end(starts[0].attempt, State.FAILED, snapshot=packed)
    await node.end(starts[1].attempt, snapshot=packed)
    assert [(i.name, i.task) for i in (await rig.call(api.IMAGES)).images] == [("b", "1_7")]
    assert is_whole(rig, layer)


async def test_a_sandbox_that_was_granted_it_names_snapshots_but_moves_no_other_name(new_rig):
    rig = await new_rig("[limits]\nown_snapshots = 1")
    node = await rig.node()
    await imported(rig, node, "grader")
    granted, plain = await running(rig, node, allow_snapshot=True), await running(rig, node)

    async def ask(attempt, name, request_id="refused", packs=False):
        await node.send(link.AskSnapshot(request_id=request_id, attempt=attempt, name=name))
        if packs:
            await pack(rig, node)
        answer = await node.expect(link.SnapshotAnswer)
        return answer.error.message if answer.error else answer.snapshot.name

    assert "--allow-snapshot" in await ask(plain, "mine")
    assert "is taken" in await ask(granted, "grader")
    assert "registry" in await ask(granted, "registry.example/grader")
    assert "can't be a name" in await ask(granted, "")
    assert await ask(granted, "mine", "1", packs=True) == "mine"
    assert await ask(granted, "mine", "1") == "mine"
    assert await ask(granted, "mine", "2", packs=True) == "mine"
    assert "limits.own_snapshots" in await ask(granted, "more")
    assert await names(rig, snapshots=True) == ["mine"]
