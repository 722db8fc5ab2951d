import asyncio

import pytest
from msgspec.structs import replace

from dsec import api, link
from dsec.errors import InvalidRequest, LimitExceeded, NotFound, PermissionDenied
from dsec.spec import Stack
from dsec.stacks import Credentials, FromFolder
from dsec.states import State
from tests.dsecctld.images.shelf import build, imported, names, row, start_import, upload
from tests.dsecctld.rig import submission
from tests.support.sandboxes import eventually


async def test_only_a_sealed_job_has_a_stack_and_by_default_that_is_the_host(rig):
    node = await rig.node()
    await rig.submit()
    assert (await node.expect(link.Start)).stack == Stack(on_host=True)
    await rig.submit(image=None, workdir="/srv", submit_dir="/srv")
    assert (await node.expect(link.Start)).stack is None


async def test_image_workspace_and_toolkits_are_stacked_in_order(rig):
    node = await rig.node(cpus=8)
    image = await imported(rig, node, "base:1", env={"A": "1"}, workdir="/app", user="dev")
    repo = await imported(rig, node, "repo", at="/testbed/")
    tools = [await imported(rig, node, name, at="/") for name in ("t1", "t2")]
    parts = {"image": "base:1", "workspace": "repo:latest", "toolkits": ("t2", "t1")}
    whole = Stack(
        image="base:1",
        layers=(image, repo, tools[1], tools[0]),
        env={"A": "1"},
        workdir="/testbed",
        user="dev",
    )
    await rig.submit(**parts)
    assert (await node.expect(link.Start)).stack == whole
    await rig.create(parts, {"image": "base:1"}, {"toolkits": ("t1",)})
    assert [(await node.expect(link.Start)).stack for _ in range(3)] == [
        whole,
        replace(whole, layers=(image,), workdir="/app"),
        Stack(on_host=True, layers=(tools[0],)),
    ]


async def test_each_row_gets_its_own_stack_and_each_stack_is_stored_once(rig):
    node = await rig.node(cpus=8)
    layer = {name: await imported(rig, node, name) for name in "ab"}
    await rig.submit(image="{image}", rows=[row(image=name) for name in "abba"], hold=True)
    assert rig.sql("SELECT count(*) FROM job_stacks") == [(2,)]
    await rig.restart()
    node = await rig.node(cpus=8, like=node)
    await rig.steer("release", 1)
    for name in "abba":
        assert (await node.expect(link.Start)).stack.layers == (layer[name],)


async def test_a_job_keeps_its_layers_when_the_name_moves_or_goes(rig):
    node = await rig.node()
    first = await imported(rig, node, "app", b"first")
    await rig.submit(image="app", hold=True)
    second = await imported(rig, node, "app", b"second")
    await rig.submit(image="app", hold=True)
    await rig.call(api.REMOVE, names=("app",))
    await rig.steer("release", 1, 2)
    assert [(await node.expect(link.Start)).stack.layers for _ in "12"] == [(first,), (second,)]


async def test_first_use_imports_once_however_many_ask_and_names_the_image(rig, registry):
    node, image = await rig.node(cpus=8), f"{registry.host}/app:1"
    await asyncio.gather(*(rig.submit(image=image) for _ in range(3)), rig.create({"image": image}))
    assert {entry[2:] for entry in await rig.queue()} == {(State.PENDING, "Importing")}
    assert {task.reason for task in await rig.tasks()} == {"Importing"}
    assert [box.reason for box in (await rig.call(api.SANDBOXES)).sandboxes] == ["Importing"]
    stack = await build(rig, node)
    assert {(await node.expect(link.Start)).stack.layers for _ in range(4)} == {stack.layers}
    assert await names(rig) == [image]
    asked = registry.asked.total()
    registry.version = 2
    await rig.submit(image=f"docker://{image}")
    assert (await node.expect(link.Start)).stack.layers == stack.layers
    assert registry.asked.total() == asked


async def test_a_tag_is_pinned_at_submission_though_it_moves_before_the_build(rig, registry):
    image = f"{registry.host}/app:1"
    await rig.submit(image=image)
    registry.version = 2
    await rig.call(api.IMPORT, name=image, source=image)
    node = await rig.node()
    old, new = await node.expect(link.Build), await node.expect(link.Build)
    assert old.work.manifest != new.work.manifest
    named, pinned = await build(rig, node, new), await build(rig, node, old)
    assert (await node.expect(link.Start)).stack.layers == pinned.layers
    assert (await rig.call(api.IMAGE, name=image)).layers[0].digest == named.layers[0]


async def test_tasks_that_wait_for_an_import_hold_up_no_other(rig):
    node = await rig.node(cpus=1)
    await start_import(rig, "slow")
    await node.expect(link.Build)
    await rig.submit(rows=[row(image="slow"), row()])
    await rig.submit()
    assert [await node.run(), await node.run()] == [(1, 1, 1), (2, 0, 1)]


async def test_an_image_that_is_not_there_ends_only_its_own_tasks(rig, registry):
    node, missing = await rig.node(), f"{registry.host}/app:missing"
    await rig.submit(rows=[row(image=missing), row(), row(workspace="nowhere")])
    assert await node.run() == (1, 1, 1)
    assert (await rig.call(api.PROGRESS, job_id=1, wait_s=20)).done
    bad, good, lost = await rig.tasks()
    assert (bad.state, good.state, lost.state) == ("BOOT_FAIL", "COMPLETED", "BOOT_FAIL")
    assert "no such image or tag" in bad.reason
    assert "no workspace 'nowhere'" in lost.reason
    with pytest.raises(NotFound, match="app:missing"):
        await rig.submit(image=missing)
    [refused, created] = await rig.create({"image": missing}, {})
    assert (refused.error.code, created.id) == (NotFound.code, "2")


async def test_many_references_are_resolved_side_by_side_within_a_bound(rig, registry):
    registry.open.clear()
    rows = [row(image=f"{registry.host}/app:{number % 50}") for number in range(100)]
    submitting = asyncio.create_task(rig.submit(rows=rows))

    async def is_busy():
        return registry.busy >= 32

    await eventually(is_busy)
    assert await rig.submit(toolkits=(f"folder@{await upload(rig, b'tar')}",)) == 1
    registry.open.set()
    assert await submitting == 2
    assert (registry.most_busy, len(registry.asked), registry.asked.total()) == (32, 50, 50)


async def test_a_trial_orders_nothing(rig, registry):
    await rig.submit(image=f"{registry.host}/app:1", test_only=True)
    assert rig.sql("SELECT * FROM builds") == rig.sql("SELECT * FROM imports") == []


async def test_a_login_reaches_the_node_and_no_file_and_opens_nothing_to_others(new_rig, registry):
    rig = await new_rig(as_process=True)
    await rig.add_users("eve")
    node, image = await rig.node(), f"{registry.host}/private:1"
    login = Credentials(username="me", password="correct-horse")
    request = replace(submission(image=image), credentials={registry.host: login})
    await rig.call(api.SUBMIT, request, key="k")
    order = await node.expect(link.Build)
    assert order.credentials == login
    await build(rig, node, order)
    await node.run()
    with pytest.raises(PermissionDenied, match="needs a login"):
        await rig.submit(image=image, token="eve")
    assert (await rig.call(api.SUBMIT, submission(image=image), key="k")).job_id == 1
    files = [path for path in rig.home.path.rglob("*") if path.is_file()]
    assert not [path for path in files if b"correct-horse" in path.read_bytes()]


async def test_a_folder_is_built_once_and_lies_where_its_role_puts_it(rig):
    node, digest = await rig.node(), await upload(rig, b"tar")
    await rig.submit(workspace=f"folder@{digest}")
    order = await node.expect(link.Build)
    assert order.work == FromFolder(upload=digest, at="/workspace")
    await build(rig, node, order)
    first = await node.expect(link.Start)
    assert first.stack.workdir == "/workspace"
    await rig.create({"workspace": f"folder@{digest}"})
    assert (await node.expect(link.Start)).stack == first.stack
    await rig.submit(toolkits=(f"folder@{digest}",))
    assert (await node.expect(link.Build)).work == FromFolder(upload=digest, at="/")


async def test_a_stack_that_is_too_deep_or_has_too_many_toolkits_is_refused(new_rig):
    rig = await new_rig("[limits]\nstack_layers = 3\ntoolkits = 2")
    node = await rig.node()
    await start_import(rig, "deep")
    with pytest.raises(LimitExceeded, match=r"limits\.toolkits"):
        await rig.submit(rows=[row(toolkits=("deep",) * 3)])
    await rig.submit(image="deep", toolkits=("deep",))
    await build(rig, node, depth=2)
    assert (await rig.call(api.PROGRESS, job_id=1, wait_s=20)).states == {State.BOOT_FAIL: 1}
    assert "has 4 layers" in (await rig.tasks())[0].reason
    with pytest.raises(LimitExceeded, match=r"limits\.stack_layers"):
        await rig.submit(image="deep", toolkits=("deep",))


async def test_a_host_job_takes_no_part_of_a_stack(rig):
    with pytest.raises(InvalidRequest, match="a host job has no"):
        await rig.submit(image=None, workdir="/srv", submit_dir="/srv", toolkits=("t",))
