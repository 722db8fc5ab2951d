import io
import random
from contextlib import closing

import pytest

from dsec.errors import InvalidRequest, NotFound, StorageFailed
from dsec.store import zstd
from dsec.store.keys import CHUNKS, LAYERS, MEMOS, TRACES, UPLOADS, content_key, digest_of
from dsec.store.layers import LayerStore
from dsec.store.sharing import room
from dsec.store.sweep import sweep
from dsec.store.uploads import Upload, put_upload, upload_key
from tests.support.stores import whole_image
from tests.support.waiting import wait_until

METADATA = bytes(4096)
DATA, OTHER = (random.Random(seed).randbytes(3 << 20) for seed in (1, 2))


@pytest.fixture
def store(objects):
    return LayerStore(objects)


def sweep_now(store, layers=(), uploads=()):
    """All that was written so far counts as idle."""
    then_ns = store.objects.now_ns()
    wait_until(lambda: store.objects.now_ns() > then_ns)
    return sweep(store.objects, layers, uploads, idle_s=0)


def test_any_range_of_a_layer_reads_back(store):
    reader, rng = store.open(store.put(METADATA, [DATA[:5], DATA[5:]])), random.Random(0)
    for _ in range(30):
        offset, size = rng.randrange(len(DATA)), rng.randrange(1 << 20)
        assert reader.read(offset, size) == (METADATA + DATA)[offset : offset + size]


def test_a_layer_keeps_the_digest_that_existing_stores_have(store):
    layer = store.put(b"m", [b"d"])
    descriptor = (
        f'{{"version":1,"metadata":[["{digest_of(b"m")}",1]],"data":[["{digest_of(b"d")}",1]]}}'
    )
    assert layer == digest_of(descriptor.encode())
    assert store.objects.read(f"layers/{layer[7:9]}/{layer[7:]}") == descriptor.encode()


@pytest.mark.parametrize("damage", [b"", b"noise", zstd.compress(OTHER), None], ids=range(4))
def test_a_damaged_chunk_is_an_error_until_the_layer_is_put_again(store, damage):
    layer = store.put(METADATA, [DATA])
    key = store.describe(layer).data[1].key
    store.objects.delete(key) if damage is None else store.objects.publish(key, damage)
    with pytest.raises(StorageFailed, match=key):
        whole_image(store, layer)
    store.remember("recipe", layer)
    assert store.recall("recipe") is None
    assert whole_image(store, store.put(METADATA, [DATA])) == METADATA + DATA
    assert store.recall("recipe") == layer


def test_a_damaged_descriptor_is_an_error_and_stops_a_sweep(store):
    layer = store.put(METADATA, [DATA])
    store.objects.publish(content_key(LAYERS, layer), b'{"version":1}')
    with pytest.raises(StorageFailed, match=r"damaged.*no chunk was deleted"):
        sweep_now(store, [layer])


def test_an_upload_must_match_its_digest(store):
    with closing(Upload(store.objects, digest_of(b"a"))) as upload:
        upload.write(b"b")
        with pytest.raises(InvalidRequest, match="has the digest"):
            upload.commit()
    assert list(store.objects.scan(UPLOADS)) == []
    with pytest.raises(InvalidRequest, match="not a SHA-256 digest"):
        upload_key("sha256:../../token")


def test_a_sweep_keeps_only_what_is_needed_or_recent(store):
    kept, dropped = store.put(METADATA, [DATA]), store.put(METADATA, [DATA, OTHER])
    uploads = [put_upload(store.objects, io.BytesIO(data)) for data in (b"a", b"b")]
    store.remember("recipe", dropped)
    store.write_trace(kept, b"0")
    store.write_trace(dropped, b"0")
    assert sweep(store.objects, [], [], idle_s=3600) == (0, 0, 0)

    swept = sweep_now(store, [kept], uploads[:1])
    assert (swept.layers, swept.uploads) == (1, 1)
    assert swept.freed_bytes > len(OTHER)
    assert whole_image(store, kept) == METADATA + DATA
    assert [bool(store.objects.stat(upload_key(each))) for each in uploads] == [True, False]
    assert (store.recall("recipe"), list(store.objects.scan(MEMOS))) == (None, [])
    assert [each.key for each in store.objects.scan(TRACES)] == [content_key(TRACES, kept)]
    with pytest.raises(NotFound):
        store.describe(dropped)


def test_a_layer_that_a_node_derived_stays_while_its_sources_do(store):
    one, two, moved, merged = (store.put(METADATA, [bytes([n])]) for n in range(4))
    store.remember("fit", moved, sources=[one])
    store.remember("merge", merged, sources=[moved, two])
    assert sweep_now(store, [one, two]).layers == 0
    assert sweep_now(store, [one]).layers == 2
    assert (store.recall("fit"), store.recall("merge")) == (moved, None)


def test_layers_share_only_what_others_have_too(store):
    one, both = store.put(b"one".ljust(4096), [DATA]), store.put(METADATA, [DATA, OTHER])
    assert room(store.objects, [both], []).shared_bytes == 0
    stored_bytes, shared_bytes, _ = room(store.objects, [both], [one, digest_of(b"missing")])
    assert stored_bytes == pytest.approx(len(DATA + OTHER), rel=0.01)
    assert 0.8 * len(DATA) < shared_bytes < 1.01 * len(DATA)


@pytest.mark.parametrize("area", [LAYERS, CHUNKS])
def test_what_a_build_reuses_after_a_sweep_has_listed_it_stays(store, monkeypatch, area):
    layer = store.put(METADATA, [DATA])
    store.remember("recipe", layer)
    scan, reused = store.objects.scan, []

    def scan_then_build(scanned):
        listed = list(scan(scanned))
        if scanned == area and not reused:
            reused.append(store.recall("recipe") or store.put(METADATA, [DATA]))
        return listed

    monkeypatch.setattr(store.objects, "scan", scan_then_build)
    sweep_now(store)
    assert reused == [layer]
    assert whole_image(store, layer) == METADATA + DATA


def test_a_layer_whose_chunks_are_swept_under_it_does_not_appear(store):
    def data():
        yield DATA * 20
        wait_until(lambda: sweep_now(store).freed_bytes)

    with pytest.raises(StorageFailed, match="swept while"):
        store.put(METADATA, data())
    assert list(store.objects.scan(LAYERS)) == []
