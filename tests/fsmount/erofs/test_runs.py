"""Where a layer's chunks begin and end."""

import random

import pytest

from dsec.fsmount.trees.model import IMPLIED, File, Folder
from dsec.fsmount.trees.stored import put_tree, read_tree
from dsec.store.folder import FolderStore
from dsec.store.keys import digest_of
from dsec.store.layers import LayerStore
from dsec.units import KIB, MIB


@pytest.fixture
def store(tmp_path):
    (objects := FolderStore(tmp_path / "store")).mark()
    return LayerStore(objects)


def content(size_bytes):
    return random.Random(size_bytes).randbytes(size_bytes)


def folder(**children):
    """A number stands for a file of that size."""

    def entry(child):
        is_file = isinstance(child, int)
        return File(IMPLIED, child, lambda: iter([content(child)])) if is_file else child

    return Folder(IMPLIED, {name.encode(): entry(child) for name, child in children.items()})


def test_a_folders_small_files_share_a_chunk_with_nothing_that_sorts_between_them(store):
    tree = folder(a=20 * KIB, b=folder(x=40 * KIB), c=300 * KIB, d=16 * KIB, e=0)
    wanted = [content(20 * KIB) + content(16 * KIB), content(300 * KIB), content(40 * KIB)]
    chunks = store.describe(put_tree(store, tree)).data
    assert [chunk.digest for chunk in chunks] == list(map(digest_of, wanted))


def test_a_large_file_has_the_same_chunks_whatever_lies_around_it(store):
    alone = store.describe(put_tree(store, folder(big=3 * MIB + 1)))
    layer = put_tree(store, folder(a=5, big=3 * MIB + 1, z=folder(y=7)))
    among = store.describe(layer)
    ((first, last),) = among.files
    assert among.chunks[first : last + 1] == alone.data
    assert b"".join(read_tree(store, layer).children[b"big"].read()) == content(3 * MIB + 1)
