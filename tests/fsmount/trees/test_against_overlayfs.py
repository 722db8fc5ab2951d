"""Random changes in a real overlay, each round packed as a layer for the next."""

import os
import random
import shutil
from contextlib import suppress

import pytest

from dsec.fsmount.trees.changes import changes, changes_alone
from dsec.fsmount.trees.depth import merge_stored
from dsec.fsmount.trees.merge import lay_over
from dsec.fsmount.trees.model import WHITEOUT, Folder, walk
from dsec.fsmount.trees.stored import put_tree, read_stack, read_tree
from dsec.store.layers import LayerStore
from tests.support.mounts import with_mounts
from tests.support.stores import folder_store
from tests.support.trees import folder, list_folder, list_tree, needs_mounts, scan

pytestmark = [pytest.mark.kernel, needs_mounts]


def change_something(rng, root):
    """Symlinks lead nowhere, so nothing here can reach outside `root`."""
    paths = sorted(root.rglob("*"))
    folders = [root, *(path for path in paths if path.is_dir())]
    new = rng.choice(folders) / rng.choice("abcd")
    old, old_folder = rng.choice(paths or [new]), rng.choice(folders[1:] or [new])
    steps = [
        *[new.mkdir] * 3,
        *[lambda: new.is_symlink() or new.write_bytes(rng.randbytes(rng.randrange(5000)))] * 2,
        *[lambda: old_folder.rename(new)] * 3,
        lambda: old.rename(new),
        lambda: new.symlink_to("missing/target"),
        lambda: os.link(old, new, follow_symlinks=False),
        lambda: old.chmod(rng.randrange(0o10000)),
        lambda: os.setxattr(old, "user.note", rng.randbytes(3)),
        lambda: os.lchown(old, rng.randrange(3), rng.randrange(3)),
        old.unlink,
        lambda: (shutil.rmtree(old_folder), rng.random() < 0.5 and old_folder.mkdir()),
    ]
    with suppress(OSError):
        rng.choice(steps)()


@pytest.mark.parametrize("seed", range(6))
def test_merging_shows_what_overlayfs_shows(tmp_path, seed):
    rng, store = random.Random(seed), LayerStore(folder_store(tmp_path))
    start = {a: {b: {"c": b"1", "d": {"a": b"2"}} for b in "abc"} for a in "abc"}
    layers = [put_tree(store, folder(start))]

    def play(mounts):
        for _ in range(6):
            root, upper = mounts.overlay(layers)
            below = read_stack(store, layers, on_host=False)
            before = list_folder(root)
            assert before == list_tree(below)
            for _ in range(25):
                change_something(rng, root)
            layers.append(put_tree(store, scan(upper)))
            top = read_tree(store, layers[-1])
            after = list_tree(lay_over(below, top))
            # An overlay that is in use may number one file's hard links apart.
            assert {p: e[:-1] for p, e in list_folder(root).items()} == {
                p: e[:-1] for p, e in after.items()
            }

            alone = changes_alone(below, top)
            assert not any(isinstance(e, Folder) and e.redirect for _, e in walk(alone))
            assert list_tree(lay_over(below, alone)) == after
            listed = list(changes(below, lay_over(below, top)))
            added = {b"/".join(path) for kind, path in listed if kind == "added"}
            assert added == after.keys() - before.keys()

        for first, end in [(0, 7), (1, 7), (2, 5), (1, 4), (4, 7)]:
            shallow = [*layers[:first], merge_stored(store, layers[first:end]), *layers[end:]]
            assert list_folder(mounts.overlay(shallow)[0]) == after
            assert list_tree(read_stack(store, shallow, on_host=False)) == after

    with_mounts(store, tmp_path, play)
    trees = [read_tree(store, layer) for layer in layers]
    assert any(isinstance(e, Folder) and e.redirect for tree in trees for _, e in walk(tree))


def test_a_whiteout_with_nothing_below_it_is_not_listed(tmp_path):
    store = LayerStore(folder_store(tmp_path))
    layer = put_tree(store, folder({"only": {"gone": WHITEOUT, "kept": b""}}))
    names = with_mounts(store, tmp_path, lambda m: os.listdir(m.overlay([layer])[0] / "only"))
    assert names == ["kept"]
