import asyncio
from contextlib import suppress

import aiohttp
import pytest

from dsec import api, link
from dsec.errors import NotFound
from dsec.spec import Stack
from dsec.states import State
from dsec.store.folder import FolderStore
from dsec.store.keys import CHUNKS, digest_of
from tests.dsecctld.images.shelf import (
    age,
    ended,
    gc,
    imported,
    is_whole,
    layers,
    put_layer,
    start_import,
    upload,
)
from tests.support.sandboxes import eventually


async def test_what_was_just_removed_is_freed_and_is_built_anew_when_asked_for(rig):
    node = await rig.node()
    kept = await imported(rig, node, "kept")
    await imported(rig, node, "gone")
    await rig.call(api.REMOVE, names=("gone",))
    freed = await gc(rig)
    assert (freed.layers, freed.uploads) == (1, 2)
    assert freed.freed_bytes > 8192
    assert is_whole(rig, kept)
    assert is_whole(rig, await imported(rig, node, "gone"))


async def test_a_job_keeps_its_layers_until_it_ends_and_a_retry_then_says_what_is_gone(rig):
    node = await rig.node()
    await imported(rig, node, "app")
    await rig.submit(image="app", hold=True)
    await rig.call(api.REMOVE, names=("app",))
    assert (await gc(rig)).layers == 0
    await rig.steer("release", 1)
    attempt = await node.start()
    assert (await gc(rig)).layers == 0
    await node.end(attempt, State.FAILED)
    await rig.steer("retry", 1)
    assert (await gc(rig)).layers == 0
    await node.run(State.FAILED)
    assert (await gc(rig)).layers == 1
    with pytest.raises(NotFound, match="task 1 can't run again: dimage gc has deleted app"):
        await rig.steer("retry", 1)
    assert await rig.states() == [State.FAILED]


async def test_an_upload_is_kept_while_it_is_fresh(rig):
    digest = await upload(rig, b"tar")
    await rig.restart()
    assert (await gc(rig)).uploads == 0
    rig.sql("UPDATE uploads SET fresh_until = 1")
    assert (await gc(rig)).uploads == 1
    with pytest.raises(NotFound, match="send it again"):
        await rig.submit(workspace=f"folder@{digest}")


async def test_a_build_under_way_keeps_its_upload_and_what_it_has_written(rig):
    build_id = await start_import(rig, "app")
    assert (await gc(rig)).uploads == 0
    node = await rig.node()
    await node.expect(link.Build)
    await rig.restart()
    layer = put_layer(rig, "half of it")
    await rig.restart()
    assert await rig.call(api.GC) == api.Freed(layers=0, uploads=0, freed_bytes=0)
    assert (await rig.call(api.UPLOADED, digest=digest_of(b"app"))).present
    node = await rig.node(like=node)
    await node.send(link.Built(build_id=build_id, stack=Stack(layers=(layer,))))
    assert (await ended(rig, build_id)).state == "done"
    assert is_whole(rig, layer)


async def test_a_submission_that_races_rm_and_gc_is_refused_or_keeps_its_layers(rig):
    node = await rig.node()

    async def release(name):
        await rig.call(api.REMOVE, names=(name,))
        await rig.call(api.GC)

    async def submit_until_refused(name):
        with suppress(NotFound):
            while True:
                await rig.submit(toolkits=(name,), hold=True)

    for name in "abcde":
        layer = await imported(rig, node, name, at="/")
        age(rig)
        await asyncio.gather(release(name), submit_until_refused(name), submit_until_refused(name))
        pinned = any(layer.encode() in pin for (pin,) in rig.sql("SELECT pin FROM job_stacks"))
        assert layers(rig).claim([layer]) == pinned


async def test_a_kill_in_the_middle_of_a_sweep_breaks_nothing_and_the_next_ends_it(new_rig):
    rig = await new_rig(as_process=True)
    node, store = await rig.node(), FolderStore(rig.home.store)
    kept = await imported(rig, node, "kept")
    await imported(rig, node, "gone")
    await rig.call(api.REMOVE, names=("gone",))
    for number in range(2000):
        path = store.root / CHUNKS / "00" / f"{number:064x}"
        path.parent.mkdir(exist_ok=True)
        path.touch()
    sweeping = asyncio.create_task(gc(rig))

    async def has_begun():
        return len(list(path.parent.iterdir())) < 2000

    await eventually(has_begun)
    await rig.restart()
    with suppress(aiohttp.ClientError):
        await sweeping
    assert is_whole(rig, kept)
    assert is_whole(rig, await imported(rig, await rig.node(like=node), "gone"))
    await gc(rig)
    assert len(list(store.scan(CHUNKS))) == 3
