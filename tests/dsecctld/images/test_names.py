import pytest

from dsec import api, link
from dsec.dsecctld.images import browse
from dsec.errors import Conflict, InvalidRequest, LimitExceeded, NotFound, PermissionDenied
from dsec.stacks import Diff, FromArchive
from dsec.store.folder import FolderStore
from dsec.store.keys import digest_of
from dsec.store.uploads import Upload, upload_key
from dsec.units import MIB
from tests.dsecctld.images.shelf import build, ended, imported, names, start_import, upload


async def test_an_upload_is_verified_and_bounded(new_rig):
    rig = await new_rig('[limits]\nupload_bytes = "3M"\nrequest_bytes = "1M"')
    content = bytes(range(256)) * (MIB // 100)
    digest = digest_of(content)
    with pytest.raises(InvalidRequest, match="has the digest"):
        await upload(rig, b"other", digest=digest)
    with pytest.raises(LimitExceeded, match=r"limits\.upload_bytes"):
        await upload(rig, bytes(3 * MIB + 1))
    assert not (await rig.call(api.UPLOADED, digest=digest)).present
    assert not list(FolderStore(rig.home.store).scan("uploads"))
    await upload(rig, content)
    assert (await rig.call(api.UPLOADED, digest=digest)).present
    assert FolderStore(rig.home.store).read(upload_key(digest)) == content


async def test_a_digest_does_not_open_another_users_upload_or_build(rig):
    await rig.add_users("ann", "eve")
    build_id, digest = await start_import(rig, "secret", token="ann"), digest_of(b"secret")
    assert not (await rig.call(api.UPLOADED, digest=digest, token="eve")).present
    with pytest.raises(NotFound, match="no upload"):
        await rig.call(api.IMPORT, name="mine", source=FromArchive(upload=digest), token="eve")
    with pytest.raises(NotFound, match="no upload"):
        await rig.submit(workspace=f"folder@{digest}", token="eve")
    with pytest.raises(NotFound, match="no toolkit"):
        await rig.submit(toolkits=("secret",), token="eve")
    with pytest.raises(NotFound, match="no build"):
        await rig.call(api.BUILD, build_id=build_id, token="eve")


async def test_an_admins_names_are_shared_and_a_users_own_come_first(rig):
    await rig.add_users("ann", "bob")
    node = await rig.node()
    shared = await imported(rig, node, "app", b"admin's")
    own = await imported(rig, node, "app", b"ann's", token="ann")
    for user, layer in (("ann", own), ("bob", shared)):
        await rig.submit(image="app", token=user)
        assert (await node.expect(link.Start)).stack.layers == (layer,)
    assert (await names(rig, "ann"), await names(rig, "bob")) == (["app", "app"], ["app"])
    with pytest.raises(PermissionDenied, match="shared"):
        await rig.call(api.REMOVE, names=("app",), token="bob")
    with pytest.raises(PermissionDenied):
        await rig.call(api.GC, token="bob")


@pytest.mark.parametrize(
    "name", ["", "host", "host:latest", "a b", "-a", "a:b:c", "folder@x", "a\n"]
)
async def test_a_bad_name_is_refused(rig, name):
    with pytest.raises(InvalidRequest, match="name"):
        await start_import(rig, name, b"tar")


async def test_names_are_listed_in_pages_and_shown_with_their_layers(rig, monkeypatch):
    monkeypatch.setattr(browse, "PAGE_NAMES", 2)
    node = await rig.node()
    layer = await imported(rig, node, "c:latest", user="dev")
    await imported(rig, node, "b", at="/")
    await imported(rig, node, "a", at="/src")
    first = await rig.call(api.IMAGES)
    last = await rig.call(api.IMAGES, cursor=first.cursor)
    assert [(image.name, image.kind) for image in first.images + last.images] == [
        ("a", "workspace"),
        ("b", "toolkit"),
        ("c", "image"),
    ]
    assert not last.cursor
    shown = await rig.call(api.IMAGE, name="c")
    assert shown.layers == [api.LayerInfo(digest=layer, size_bytes=4096 + 8192)]
    assert (shown.run_as, shown.source) == ("dev", "archive")
    assert 8192 < shown.stored_bytes < shown.size_bytes


async def test_a_removal_takes_all_its_names_or_none_and_an_import_under_way_too(rig):
    node = await rig.node()
    await imported(rig, node, "a")
    coming = await start_import(rig, "b")
    with pytest.raises(NotFound, match="'c'"):
        await rig.call(api.REMOVE, names=("a", "b", "c"))
    with pytest.raises(InvalidRequest, match="not a snapshot"):
        await rig.call(api.REMOVE, names=("a",), only_snapshots=True)
    assert await names(rig) == ["a"]
    for _ in range(2):
        await rig.call(api.REMOVE, names=("a", "b"), key="k")
    await build(rig, node)
    await ended(rig, coming)
    assert await names(rig) == []


async def test_a_diff_and_an_export_are_built_on_a_node_and_read_from_the_store(rig):
    node = await rig.node()
    layer = await imported(rig, node, "app", depth=2)
    diff = await rig.call(api.DIFF, name="app")
    assert (await node.expect(link.Build)).work == Diff(before=(layer,), after=(layer, layer))
    with pytest.raises(Conflict, match="has not ended"):
        await rig.call(api.BUILT_FILE, build_id=diff.build_id)
    export = await rig.call(api.EXPORT, name="app")
    assert (await node.expect(link.Build)).work.stack.layers == (layer, layer)
    file = Upload(FolderStore(rig.home.store), digest_of(b"oci"))
    file.write(b"oci")
    file.commit()
    file.close()
    await node.send(link.Built(build_id=export.build_id, file=digest_of(b"oci")))
    await ended(rig, export.build_id)
    await rig.restart()
    await rig.call(api.GC)
    assert await rig.call(api.BUILT_FILE, build_id=export.build_id) == b"oci"


async def test_shared_bytes_count_only_names_that_the_caller_can_list(rig):
    await rig.add_users("ann", "eve")
    node = await rig.node()

    async def shared_bytes(user):
        return (await rig.call(api.IMAGE, name="app", token=user)).shared_bytes

    await imported(rig, node, "app", token="ann")
    await start_import(rig, "app", token="eve")
    assert await shared_bytes("eve") == 0
    await start_import(rig, "copy", b"app", token="ann")
    assert (await shared_bytes("eve"), await shared_bytes("ann") > 8192) == (0, True)
