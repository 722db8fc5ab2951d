"""Where a layer's chunks begin and end."""

import random

import pytest

from dsec.fsmount.trees.stored import put_tree, read_tree
from dsec.store.keys import digest_of
from dsec.store.layers import LayerStore
from dsec.units import KIB, MIB
from tests.support.stores import folder_store
from tests.support.trees import folder


@pytest.fixture
def store(tmp_path):
    return LayerStore(folder_store(tmp_path))


def content(size_bytes):
    return random.Random(size_bytes).randbytes(size_bytes)


def test_a_folders_small_files_share_a_chunk_with_nothing_that_sorts_between_them(store):
    a, x, c, d = (content(size * KIB) for size in (40, 80, 600, 32))
    tree = folder({"a": a, "b": {"x": x}, "c": c, "d": d, "e": b""})
    wanted = [a + d, c, x]
    chunks = store.describe(put_tree(store, tree)).data
    assert [chunk.digest for chunk in chunks] == list(map(digest_of, wanted))


def test_a_large_file_has_the_same_chunks_whatever_lies_around_it(store):
    big = content(3 * MIB + 1)
    alone = store.describe(put_tree(store, folder({"big": big})))
    layer = put_tree(store, folder({"a": content(5), "big": big, "z": {"y": content(7)}}))
    among = store.describe(layer)
    ((first, last),) = among.files
    assert among.chunks[first : last + 1] == alone.data
    assert b"".join(read_tree(store, layer).children[b"big"].read()) == big
