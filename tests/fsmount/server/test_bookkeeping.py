"""What the layer server reads ahead, remembers, evicts and counts as waiting."""

import asyncio
import threading

import pytest

from dsec.errors import StorageFailed
from dsec.fsmount.server import waits
from dsec.fsmount.server.chunk_cache import ChunkCache
from dsec.fsmount.server.fetcher import Fetcher
from dsec.fsmount.server.layer import Layer
from dsec.store.chunks import Chunk, put_chunk
from dsec.store.keys import digest_of
from dsec.store.layers import Descriptor, LayerStore
from tests.support.sandboxes import eventually
from tests.support.stores import folder_store

CONTENTS = [bytes([number]) * 4096 for number in range(200)]
CHUNKS = tuple(Chunk(digest_of(content), 4096) for content in CONTENTS)


@pytest.fixture
def layer():
    return Layer("", Descriptor(1, CHUNKS[:1], CHUNKS[1:]), 0)


def test_only_a_run_of_reads_is_read_ahead_of_and_only_so_far(layer):
    assert not any(layer.note_read(index) for index in (0, 1, 2, 190, 191, 180, 180, 180))
    ahead = [layer.note_read(index) for index in range(10, 150)]
    assert ahead[:8] == [()] * 7 + [CHUNKS[18:19]]
    assert ahead[-1] == CHUNKS[150:166]


def test_a_file_is_read_ahead_of_from_its_start_and_not_past_its_end():
    layer = Layer("", Descriptor(1, CHUNKS[:1], CHUNKS[1:], files=((10, 14), (20, 90))), 0)
    ahead = [layer.note_read(index) for index in (10, 11, 14, 50, 51)]
    assert ahead == [CHUNKS[11:14], CHUNKS[12:15], (), (), CHUNKS[52:58]]


def test_a_trace_keeps_its_order_and_is_replaced_only_by_one_with_news(layer):
    assert layer.follow_trace(b"[9,3,-1,200]") == [CHUNKS[9], CHUNKS[3]]
    layer.note_read(3)
    assert layer.take_new_trace() is None
    layer.note_read(2)
    assert [layer.take_new_trace(), layer.take_new_trace()] == [b"[3,2]", None]
    assert layer.follow_trace(b'{"not": "a trace"') == layer.follow_trace(b'["a"]') == []


def test_the_least_recently_used_chunk_goes_and_all_go_when_the_disk_is_short(tmp_path):
    cache = ChunkCache(tmp_path)
    cache.set_bounds(3 * 4096, 0)
    for number in range(4):
        assert cache.put(CHUNKS[number], CONTENTS[number])
        cache.touch(CHUNKS[0])
    assert [cache.get(chunk) for chunk in CHUNKS[:4]] == [CONTENTS[0], None, *CONTENTS[2:4]]
    cache.set_bounds(3 * 4096, 2**62)
    assert not cache.put(CHUNKS[4], CONTENTS[4])
    assert (cache.size_bytes, list(tmp_path.glob("*/*"))) == (0, [])


async def test_a_prefetch_ends_at_a_failure_and_takes_nothing_from_the_next(tmp_path):
    store, cache = LayerStore(folder_store(tmp_path / "store")), ChunkCache(tmp_path)
    cache.set_bounds(1 << 20, 0)
    for number in range(20, 100):
        put_chunk(store.objects, CHUNKS[number], CONTENTS[number])
    fetcher = Fetcher(store, cache)
    fetcher.prefetch(CHUNKS[:40])
    fetcher.prefetch(CHUNKS[40:100])
    loaded = await asyncio.gather(*(fetcher.load(CHUNKS[50]).content for _ in range(2)))
    assert loaded == [CONTENTS[50]] * 2
    with pytest.raises(StorageFailed, match="damaged or missing"):
        await fetcher.load(CHUNKS[0]).content
    await eventually(lambda: tuple(filter(cache.is_ready, CHUNKS)) == CHUNKS[40:100])
    assert fetcher.fetched_bytes == 60 * 4096


async def test_a_reader_does_not_wait_for_the_cache_and_the_chunk_is_fetched_once(tmp_path):
    class SlowCache(ChunkCache):
        def put(self, chunk, content):
            assert disk.wait(60)
            return super().put(chunk, content)

    disk, store = threading.Event(), LayerStore(folder_store(tmp_path / "store"))
    (cache := SlowCache(tmp_path)).set_bounds(1 << 20, 0)
    put_chunk(store.objects, CHUNKS[0], CONTENTS[0])
    fetcher = Fetcher(store, cache)
    assert [await fetcher.load(CHUNKS[0]).content for _ in range(2)] == [CONTENTS[0]] * 2
    assert not cache.is_ready(CHUNKS[0])
    end = fetcher.load(CHUNKS[0]).end
    disk.set()
    await end
    assert (cache.is_ready(CHUNKS[0]), fetcher.fetched_bytes) == (True, 4096)


def test_waits_count_once_where_they_overlap_and_their_sum_outlives_their_bound(monkeypatch):
    clock = iter([0, 4, 3, 6, *range(100, 100 + 2 * 10_000)])
    monkeypatch.setattr(waits, "time", type("Clock", (), {"time": clock.__next__}))
    first, second = waits.Waits(), waits.Waits()
    for each in (first, second):
        with each.waiting(), each.waiting():
            pass
    assert waits.waited_s([first, second], 1, 5) == 4
    for _ in range(10_000):
        with first.waiting():
            pass
    assert len(first.spans()) < 5000
    assert waits.waited_s([first], 0, 10**6) == 4 + 10_000
