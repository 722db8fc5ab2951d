"""Quotas need the sizes of layers, and only the store has those."""

import threading

import pytest

from dsec import api, link
from dsec.errors import Unavailable
from dsec.spec import Stack
from dsec.store.folder import FolderStore
from tests.dsecctld.images.shelf import ended, imported, names, put_layer, start_import
from tests.dsecctld.projects.lab import change, found_lab, issue, listed
from tests.support.sandboxes import eventually
from tests.support.waiting import scaled

LAYER_BYTES = 12288


class Outage:
    """Of every read from the store."""

    def __init__(self, monkeypatch, hangs):
        self.met, self.over = threading.Event(), threading.Event()
        self.outlasted = False
        read = FolderStore._read

        def failing(store, *arguments):
            if not self.over.is_set():
                self.met.set()
                if not hangs:
                    raise store.away("for a test")
                self.outlasted |= not self.over.wait(scaled(10))
            return read(store, *arguments)

        monkeypatch.setattr(FolderStore, "_read", failing)

    async def is_met(self):
        return self.met.is_set()


@pytest.fixture
async def node(rig):
    await found_lab(rig)
    await issue(rig, "builder", project="lab/build", token="ada")
    await change(rig, "lab", quota={"storage_bytes": LAYER_BYTES + 100})
    return await rig.node()


@pytest.mark.parametrize("hangs", [False, True])
async def test_a_build_that_ends_in_an_outage_stops_no_job_and_is_held_to_its_quota(
    rig, node, monkeypatch, hangs
):
    await imported(rig, node, "first", token="builder")
    build_id = await start_import(rig, "second", token="builder")
    await node.expect(link.Build)
    stack = Stack(layers=(put_layer(rig, "second"),))
    outage = Outage(monkeypatch, hangs)
    await node.send(link.Built(build_id=build_id, stack=stack))
    await eventually(outage.is_met)
    await rig.submit(image="first", token="builder")
    outage.over.set()
    assert not outage.outlasted
    assert "no room for 'second'" in (await ended(rig, build_id, "builder")).error


async def test_a_name_is_not_given_on_a_guess_while_the_store_is_away(rig, node, monkeypatch):
    await imported(rig, node, "public")
    outage = Outage(monkeypatch, hangs=False)
    sharing = api.Sharing(name="public", to="lab/build", new_name="ours")
    with pytest.raises(Unavailable, match="is away"):
        await rig.call(api.SHARE, sharing)
    outage.over.set()
    assert "ours" not in await names(rig, "builder")
    await rig.call(api.SHARE, sharing)
    assert (await listed(rig))["lab"].used["storage_bytes"] == LAYER_BYTES


async def test_a_layer_that_was_missing_counts_again_once_it_is_back(rig, node):
    await imported(rig, node, "first", token="builder")
    (descriptor,) = rig.home.store.glob("layers/*/*")
    aside = descriptor.rename(rig.home.store / "aside")
    await rig.restart()
    assert (await listed(rig))["lab"].used["storage_bytes"] == 0
    aside.rename(descriptor)
    assert (await listed(rig))["lab"].used["storage_bytes"] == LAYER_BYTES
