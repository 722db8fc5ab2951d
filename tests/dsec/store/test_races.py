"""A sweep beside a build of the very layer that it wants to delete, in every order of steps."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from dsec.errors import StorageFailed, Unavailable
from dsec.store import claims
from dsec.store.folder import FolderStore
from dsec.store.keys import CHUNKS, LAYERS, NOTICES, digest_in
from dsec.store.layers import LayerStore
from dsec.store.sweep import sweep
from tests.support.stores import folder_store, whole_image
from tests.support.waiting import wait_until

METADATA, DATA = bytes(4096), b"data"


def is_whole(objects, layer):
    return whole_image(LayerStore(objects), layer) == METADATA + DATA


def build(objects):
    store = LayerStore(objects)
    if not (layer := store.recall("recipe")):
        store.remember("recipe", layer := store.put(METADATA, [DATA]))
    return layer


def next_tick(objects):
    then_ns = objects.now_ns()
    wait_until(lambda: objects.now_ns() > then_ns)
    return objects.now_ns()


class Turns:
    """Lets one of two parties at a time make a call to the store, in an order that a seed gives."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._changed = threading.Condition()
        self._live = {"build", "sweep"}
        self._turn = self._random.choice(sorted(self._live))
        self._switching = self._random.choice([0.05, 0.15, 0.4])

    def step(self, party):
        with self._changed:
            if self._turn == party and self._random.random() < self._switching:
                self._pass_on(party)
            self._changed.wait_for(lambda: self._turn == party)

    def run(self, party, root, work):
        store = FolderStore(root)
        store.concurrency = 1
        for name in ("read", "stat", "scan", "publish", "delete"):
            setattr(store, name, self._stepping(party, getattr(store, name)))
        try:
            return work(store)
        finally:
            with self._changed:
                self._live.remove(party)
                self._pass_on(party)

    def _stepping(self, party, call):
        return lambda *arguments: self.step(party) or call(*arguments)

    def _pass_on(self, party):
        self._turn = min(self._live - {party}, default=party)
        self._changed.notify_all()


def race(root, seed, building, sweeping):
    turns = Turns(seed)
    with ThreadPoolExecutor() as pool:
        built = pool.submit(turns.run, "build", root, building)
        pool.submit(turns.run, "sweep", root, sweeping).result()
        return built.result()


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.mark.usefixtures("hurried")
@pytest.mark.parametrize("building", [build, lambda each: LayerStore(each).put(METADATA, [DATA])])
def test_a_build_that_a_sweep_knows_of_always_gets_a_whole_layer(tmp_path, building):
    for seed in range(40):
        objects = folder_store(tmp_path / str(seed))
        build(objects)
        now_ns = next_tick(objects)
        layer = race(objects.root, seed, building, lambda s, t=now_ns: sweep(s, [], [], 0, t))
        assert is_whole(objects, layer), seed


def test_a_sweep_that_begins_just_before_a_descriptor_is_written_spares_its_chunks(objects):
    publish = objects.publish

    def sweep_and_publish(key, data):
        if key.startswith(LAYERS):
            sweep(objects, [], [], 0, next_tick(objects))
        publish(key, data)

    objects.publish = sweep_and_publish
    assert is_whole(objects, build(objects))


def test_a_build_waits_for_deletions_that_can_no_longer_be_stopped(objects):
    build(objects)
    delete, stat, is_waiting, built = objects.delete, objects.stat, threading.Event(), []

    def watch(key):
        if key.startswith(NOTICES):
            is_waiting.set()
        return stat(key)

    def build_and_delete(*keys):
        if keys and keys[0].startswith(CHUNKS):
            built.append(pool.submit(build, objects))
            wait_until(lambda: is_waiting.is_set() or built[0].done())
        delete(*keys)

    objects.delete, objects.stat = build_and_delete, watch
    with ThreadPoolExecutor() as pool:
        assert sweep(objects, [], [], 0, next_tick(objects)).layers == 1
    assert is_whole(objects, built[0].result())


def test_a_sweep_that_was_cut_off_holds_builds_up_until_its_notice_is_lifted(objects, monkeypatch):
    build(objects)
    delete = objects.delete

    def fail(*keys):
        if any(key.startswith(CHUNKS) for key in keys):
            raise StorageFailed("cut off")
        delete(*keys)

    objects.delete, objects.straggle_s = fail, 0
    with suppress(StorageFailed):
        sweep(objects, [], [], 0, next_tick(objects))
    monkeypatch.setattr(claims, "_WAIT_S", 0)
    with pytest.raises(Unavailable, match="gc is stuck"):
        build(objects)
    claims.lift_notices(objects)
    assert is_whole(objects, build(objects))


def test_a_clock_of_whole_seconds_costs_a_build_nothing(s3):
    (objects := s3.open()).mark()
    layer = build(objects)
    written_ns = min(listed.written_ns for listed in objects.scan(LAYERS))
    # The build began, as far as anyone can tell, half a second into that second.
    sweep(objects, [], [], idle_s=1.5, now_ns=written_ns + 2 * 10**9)
    assert [digest_in(listed.key) for listed in objects.scan(LAYERS)] == [layer]
    assert is_whole(objects, layer)


def test_a_sweep_whose_controller_has_lost_its_place_deletes_nothing(tmp_path):
    layer = build(objects := folder_store(tmp_path))
    with pytest.raises(Unavailable, match="given up"):
        sweep(objects, [], [], 0, next_tick(objects), may_go_on=lambda: False)
    assert is_whole(objects, layer)
    assert not list(objects.scan(NOTICES))
