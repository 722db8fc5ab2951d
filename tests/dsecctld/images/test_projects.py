import asyncio

import pytest

from dsec import api, link
from dsec.errors import Conflict, InvalidRequest, LimitExceeded, NotFound, PermissionDenied
from dsec.spec import Stack
from dsec.stacks import FOLDER_PREFIX, FromArchive, Packed
from dsec.store.folder import FolderStore
from dsec.store.keys import digest_of
from tests.dsecctld.images.shelf import (
    build,
    ended,
    gc,
    imported,
    is_whole,
    names,
    pack,
    put_layer,
    start_import,
    upload,
)
from tests.dsecctld.projects.lab import change, enrol, found_lab, issue, listed
from tests.support.sandboxes import eventually

LAYER_BYTES = 12288


@pytest.fixture
async def node(rig):
    """The tokens `builder` and `solver` are both ada's."""
    await found_lab(rig)
    await issue(rig, "builder", project="lab/build", token="ada")
    await issue(rig, "solver", project="lab/solve", token="ada")
    return await rig.node()


async def stored(rig, project="lab"):
    return (await listed(rig))[project].used["storage_bytes"]


async def snapshot(rig, node, job_id, name="", token=""):
    await rig.ready(job_id)
    asked = rig.call(api.SNAPSHOT, job_id=job_id, index=0, name=name, token=token)
    return (await asyncio.gather(asked, pack(rig, node)))[0]


async def test_nothing_that_a_builder_made_opens_to_a_solver_of_the_same_user(rig, node):
    await imported(rig, node, "private", token="ada")
    build_id = await start_import(rig, "tests", token="builder")
    await build(rig, node)
    await ended(rig, build_id, "builder")
    await rig.create(token="builder")
    await node.start()
    reference = (await snapshot(rig, node, 1, token="builder")).name
    export = await rig.call(api.EXPORT, name="tests", token="builder")
    digest = digest_of(b"tests")

    assert (await names(rig, "bob", project="lab/build"), await names(rig, "bob")) == (
        ["tests"],
        [],
    )
    assert await names(rig, "solver") == await names(rig, "ada", project="lab") == []
    assert not (await rig.call(api.UPLOADED, digest=digest, token="solver")).present
    for name in ("tests", "private", reference, FOLDER_PREFIX + digest):
        with pytest.raises(NotFound):
            await rig.submit(toolkits=(name,), token="solver")
        for route in (api.IMAGE, api.DIFF, api.EXPORT):
            with pytest.raises(NotFound):
                await rig.call(route, name=name, token="solver")
            with pytest.raises(PermissionDenied):
                await rig.call(route, name=name, project="lab/build", token="solver")
    for refused in (
        rig.call(api.IMPORT, name="mine", source=FromArchive(upload=digest), token="solver"),
        rig.call(api.BUILD, build_id=build_id, token="solver"),
        rig.call(api.BUILT_FILE, build_id=export.build_id, token="solver"),
        rig.call(api.REMOVE, names=("tests",), token="solver"),
    ):
        with pytest.raises(NotFound):
            await refused
    with pytest.raises(NotFound, match="solve; dimage list -A"):  # And suggests nothing.
        await rig.submit(toolkits=("test",), token="solver")
    with pytest.raises(PermissionDenied):
        await rig.call(api.SNAPSHOT, job_id=1, index=0, name="mine", token="solver")


async def test_merged_creations_each_find_the_names_of_their_own_project(rig, node):
    wanted = [
        await imported(rig, node, "env", token.encode(), token=token)
        for token in ("builder", "solver")
    ]
    specs = [{"image": "env", "project": project} for project in ("lab/build", "lab/solve")]
    await rig.create(*specs, token="ada")
    starts = sorted([await node.expect(link.Start) for _ in specs], key=lambda s: s.attempt)
    assert [start.stack.layers[0] for start in starts] == wanted


async def test_someone_in_both_projects_shares_a_name_as_it_is_now(rig, node):
    first = await imported(rig, node, "task", b"first", token="builder")
    sharing = api.Sharing(project="lab/build", name="task", to="lab/solve")
    for token in ("builder", "solver", "bob", "eve"):
        with pytest.raises(PermissionDenied):
            await rig.call(api.SHARE, sharing, token=token)
    with pytest.raises(InvalidRequest, match="to itself"):
        await rig.call(api.SHARE, name="task", to="lab/build", token="builder")
    await rig.call(api.SHARE, sharing, token="ada")
    assert await stored(rig) == await stored(rig, "lab/solve") == LAYER_BYTES

    await imported(rig, node, "task", b"second", token="builder")
    await gc(rig)
    shown = await rig.call(api.IMAGE, name="task", project="lab/solve", token="eve")
    assert (shown.layers[0].digest, shown.shared_from) == (first, "lab/build")
    assert is_whole(rig, first)
    await rig.call(api.REMOVE, names=("task",), project="lab/solve", token="ada")
    assert (await names(rig, "solver"), await names(rig, "builder")) == ([], ["task"])


async def test_no_snapshot_takes_a_name_that_was_shared(rig, node):
    await imported(rig, node, "task", token="builder")
    await rig.call(api.SHARE, project="lab/build", name="task", to="lab/solve")
    await rig.submit(snapshot="base")
    attempt = await node.start()
    public = await imported(rig, node, "base")
    for name, token in (("task", "solver"), ("base", "")):
        with pytest.raises(Conflict, match="dimage rm"):
            await rig.submit(snapshot=name, token=token)
    with pytest.raises(Conflict, match="shared with everyone"):
        await rig.call(api.SNAPSHOT, job_id=1, index=0, name="base")

    await node.end(attempt, snapshot=Packed(stack=Stack(layers=(put_layer(rig, "late"),))))
    assert await names(rig, snapshots=True) == ["base"]
    assert (await rig.call(api.IMAGE, name="base", token="solver")).layers[0].digest == public


async def test_a_tasks_snapshot_goes_to_its_project_and_outlasts_its_users_place(rig, node):
    await rig.submit(project="lab/build", snapshot="built", token="bob")
    await node.run(snapshot=Packed(stack=Stack(layers=(put_layer(rig, "built"),))))
    await enrol(rig, "lab/build", "bob", None)
    assert (await names(rig, "builder"), await names(rig, "bob")) == (["built"], [])

    with pytest.raises(Conflict, match="has images or snapshots"):
        await rig.call(api.REMOVE_PROJECT, project="lab/build")
    await rig.call(api.REMOVE_PROJECT, project="lab/build", force=True)
    assert (await stored(rig), (await gc(rig)).layers) == (0, 1)


async def test_what_would_pass_a_storage_quota_is_refused_as_soon_as_that_is_known(rig, node):
    await change(rig, "lab", quota={"storage_bytes": LAYER_BYTES + 100})
    await imported(rig, node, "first", token="builder")
    with pytest.raises(LimitExceeded, match="no room for an upload of 101B: the project lab "):
        await rig.call(api.UPLOADED, digest=digest_of(b""), size_bytes=101, token="solver")
    with pytest.raises(LimitExceeded, match="no room for an upload"):
        await upload(rig, b"x" * 101, "solver")

    build_id = await start_import(rig, "second", token="solver")
    await build(rig, node)
    assert "no room for 'second' of 12K" in (await ended(rig, build_id, "solver")).error
    with pytest.raises(LimitExceeded, match="no room for 'second'"):
        await start_import(rig, "second", token="solver")
    await rig.create(token="solver")
    await node.start()
    with pytest.raises(LimitExceeded, match="no room for 'step'"):
        await snapshot(rig, node, 1, "step", "solver")
    assert (await names(rig, "solver"), await stored(rig)) == ([], LAYER_BYTES)

    await imported(rig, node, "first", b"as large", token="builder")
    await change(rig, "lab", quota={"storage_bytes": 0})
    await rig.call(api.SHARE, project="lab/build", name="first", to="lab/solve")
    with pytest.raises(LimitExceeded, match="no room for a snapshot"):
        await rig.submit(snapshot="late", token="solver")
    await rig.submit(image="first", token="solver")


async def test_uploads_count_from_their_first_byte_until_they_are_used(rig, node):
    await change(rig, "lab/solve", quota={"storage_bytes": 1000})
    content, go_on = b"x" * 600, asyncio.Event()

    async def slowly():
        yield content[:1]
        await go_on.wait()
        yield content[1:]

    async def is_counted():
        return await stored(rig) == 600

    url = "http://controller" + api.UPLOAD.path.format(digest=digest_of(content))
    headers = {"Authorization": "Bearer solver", "Content-Length": "600"}
    sending = asyncio.ensure_future(rig.session.put(url, data=slowly(), headers=headers))
    await eventually(is_counted)
    with pytest.raises(LimitExceeded):
        await upload(rig, b"y" * 600, "solver")
    go_on.set()
    async with await sending as response:
        assert response.status == 200
    assert await is_counted()
    assert len(list(FolderStore(rig.home.store).scan("uploads"))) == 1
    await rig.submit(toolkits=(FOLDER_PREFIX + digest_of(content),), token="solver")
    assert await stored(rig) == 0
