import os
import random
import stat

import pytest

from dsec.errors import Conflict, LimitExceeded
from dsec.fsmount.trees.model import File, Folder, Metadata, Special, Symlink, walk
from dsec.fsmount.trees.stored import put_tree, read_tree
from dsec.store.layers import LayerStore
from dsec.store.sharing import room
from tests.support.mounts import with_mounts
from tests.support.stores import folder_store, whole_image
from tests.support.trees import file, folder, list_folder, list_tree, needs_mounts

NAME_BYTES = bytes(set(range(1, 256)) - set(b"/"))
# cap_net_raw=ep
CAPABILITY = bytes.fromhex("0100000200200000000000000000000000000000")


@pytest.fixture
def store(tmp_path):
    return LayerStore(folder_store(tmp_path))


def random_tree(rng, depth=0, files=None):
    """Its sizes lie around the edges of blocks."""
    files = [] if files is None else files

    def metadata(*names):
        xattrs = {
            n: rng.randbytes(rng.choice([0, 1, 7, 3950, 9000])) for n in names if rng.random() < 0.1
        }
        mtime_ns = rng.choice([0, -(10**15) - 1, rng.randrange(2**62)])
        return Metadata(rng.randrange(0o10000), *rng.choices(range(65536), k=2), mtime_ns, xattrs)

    def entry():
        kind = rng.randrange(10)
        if kind == 0 and depth < 2:
            return random_tree(rng, depth + 1, files)
        if kind == 1:
            return Symlink(metadata(b"trusted.l"), b"x" * rng.choice([1, 100, 4032, 4033, 4095]))
        if kind == 2:
            device = os.makedev(rng.randrange(1, 4096), rng.randrange(2**20))
            kinds = [(stat.S_IFIFO, 0), (stat.S_IFSOCK, 0), (stat.S_IFCHR, device)]
            return Special(metadata(), *rng.choice(kinds))
        if kind != 3 or not files:
            data = rng.randbytes(rng.choice([0, 1, 4095, 4096, 4097, 20000]))
            files.append(File(metadata(b"user.a", b"trusted.bc"), len(data), lambda: [data]))
            return files[-1]
        return rng.choice(files)

    count = rng.choice([0, 1, 3, 60] if depth else [100])
    names = {bytes(rng.choices(NAME_BYTES, k=rng.choice([1, 2, 9, 255]))) for _ in range(count)}
    return Folder(metadata(b"user.d"), {name: entry() for name in sorted(names - {b".", b".."})})


@pytest.mark.parametrize("seed", range(6))
def test_a_tree_reads_back_as_it_was_written(store, seed):
    tree = random_tree(random.Random(seed))
    layer = put_tree(store, tree)
    assert list_tree(read_tree(store, layer)) == list_tree(tree)
    assert put_tree(store, read_tree(store, layer)) == layer


@pytest.mark.kernel
@needs_mounts
@pytest.mark.parametrize("seed", range(4))
def test_the_kernel_shows_the_tree_that_was_written(store, tmp_path, seed):
    tree = random_tree(random.Random(seed))
    tree.children[b"ping"] = file(b"x", xattrs={b"security.capability": CAPABILITY})
    layer = put_tree(store, tree)
    assert with_mounts(store, tmp_path, lambda m: list_folder(m.layer(layer))) == list_tree(tree)


def test_the_order_in_which_a_tree_was_made_does_not_matter(store):
    one, other = {"a": b"1", "b": b"2"}, {"b": b"2", "a": b"1"}
    assert put_tree(store, folder(one)) == put_tree(store, folder(other))


def test_a_whole_tree_is_listed_without_its_data(store):
    layer = put_tree(store, folder({"d": {str(n): bytes([n]) * 9000 for n in range(200)}}))
    for chunk in store.describe(layer).data:
        store.objects.delete(chunk.key)
    assert len(list(walk(read_tree(store, layer)))) == 201


def test_images_that_differ_by_a_file_at_the_front_share_their_chunks(store):
    rng = random.Random(1)
    files = {f"f{n}": rng.randbytes(int(rng.lognormvariate(9, 1.5))) for n in range(1000)}
    first = put_tree(store, folder(files))
    second = put_tree(store, folder(files | {"a": rng.randbytes(50_001)}))
    one, both = (room(store.objects, each, ()).stored_bytes for each in ([first], [first, second]))
    assert one < both < 1.1 * one
    assert len(whole_image(store, second)) == store.describe(second).size_bytes


@pytest.mark.parametrize("claimed", [2, 4])
def test_a_file_whose_size_changes_is_refused(store, claimed):
    with pytest.raises(Conflict, match="/log changed its size"):
        put_tree(store, folder({"log": File(Metadata(), claimed, lambda: [b"abc"])}))


def test_what_the_format_cannot_hold_is_refused_by_name(store):
    deep = folder()
    for _ in range(257):
        deep = folder({"d": deep})
    with pytest.raises(LimitExceeded, match=r"/d/d/d.* at most 256 names"):
        put_tree(store, deep)
    with pytest.raises(LimitExceeded, match="/f: extended attributes"):
        put_tree(store, folder({"f": file(xattrs={b"user.a": bytes(65536)})}))
