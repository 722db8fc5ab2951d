import pytest

from dsec.errors import InvalidRequest
from dsec.fsmount.trees.changes import changes_alone
from dsec.fsmount.trees.depth import MAX_IMAGE_LAYERS, MAX_SNAPSHOT_LAYERS, add_layer, fold_image
from dsec.fsmount.trees.host import host_tree
from dsec.fsmount.trees.merge import merge
from dsec.fsmount.trees.model import WHITEOUT, find
from dsec.fsmount.trees.relocate import relocate
from dsec.fsmount.trees.stored import put_tree, read_stack
from dsec.store.layers import LayerStore
from tests.support.stores import folder_store
from tests.support.trees import contents, folder, link

DEBIAN = folder(
    {
        "lib": link("usr/lib"),
        "run": {},
        "tmp": folder(mode=0o1777),
        "usr": {"lib": folder({"libc.so": b"c"}, mode=0o751)},
        "var": {"run": link("/run"), "gone": link("../nowhere"), "loop": link("loop")},
    }
)


@pytest.fixture
def store(tmp_path):
    return LayerStore(folder_store(tmp_path))


def over_debian(layer):
    return merge([DEBIAN, relocate(layer, merge([DEBIAN]))])


def test_a_folder_goes_where_the_images_symlink_leads():
    tree = over_debian(folder({"lib": {"x": {"new.so": b"n"}}, "var": {"run": {"pid": b"1"}}}))
    added = {"usr/lib/x/new.so": b"n", "run/pid": b"1"}
    assert contents(tree) == contents(DEBIAN) | added
    assert find(tree, (b"usr", b"lib")).metadata.mode == 0o751


def test_a_layer_that_fits_is_left_as_it_is():
    layer = folder({"opt": {"tool": b""}, "var": {"gone": {"x": b""}}, "lib": folder(opaque=True)})
    assert relocate(layer, merge([DEBIAN])) is layer


def test_a_folder_on_the_way_to_a_workspace_keeps_its_mode():
    tree = over_debian(folder({"tmp": {"work": {"f": b""}}}))
    assert find(tree, (b"tmp",)).metadata.mode == 0o1777


def test_files_that_would_land_on_each_other_are_refused():
    with pytest.raises(InvalidRequest, match="two of its files would be /usr/lib/a"):
        over_debian(folder({"lib": {"a": b"1"}, "usr": {"lib": {"a": b"2"}}}))
    with pytest.raises(InvalidRequest, match="/var/loop leads through a loop"):
        over_debian(folder({"var": {"loop": {"a": b""}}}))


def test_a_layer_is_fitted_to_the_host_image():
    fitted = relocate(folder({"var": {"run": {"pid": b"1"}}}), merge([host_tree()]))
    assert contents(fitted) == {"run/pid": b"1"}


def test_the_host_tree_has_only_public_files():
    etc = find(host_tree(), (b"etc",)).children
    assert b"root:" in b"".join(etc[b"passwd"].read())
    assert b"shadow" not in etc


def test_changes_alone_hide_nothing_of_another_image():
    below = merge([folder({"old": {"f": b"1"}, "cache": {"stale": b""}})])
    layer = {
        "opt": folder({"mine": b""}, opaque=True),
        "cache": folder(opaque=True),
        "new": folder(redirect=b"old"),
        "old": WHITEOUT,
    }
    other = folder({"opt": {"theirs": b""}, "cache": {"x": b""}})
    merged = merge([other, changes_alone(below, folder(layer))])
    assert contents(merged) == {"opt/mine": b"", "opt/theirs": b"", "new/f": b"1"}


def test_a_long_chain_stays_shallow_and_is_seldom_rewritten(store, monkeypatch):
    # Only the merging is at issue, and the disk would take most of the time.
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    image = put_tree(store, folder({"big": bytes(64 << 20), "0": b""}))
    layers, made = (image,), set()
    for step in range(1, 601):
        top = put_tree(
            store, folder({f"kept{step}": b"x", str(step): b"", str(step - 1): WHITEOUT})
        )
        layers = add_layer(store, layers, top)
        assert (layers[0], layers[-1]) == (image, top)
        assert len(layers) <= MAX_SNAPSHOT_LAYERS
        made.update(layers[1:])
    made_bytes = sum(store.describe(layer).size_bytes for layer in set(made))
    assert made_bytes < 4 * 600 * store.describe(top).size_bytes
    names = {name.decode() for name in read_stack(store, layers, False).children}
    assert names == {"big", "600", *(f"kept{step}" for step in range(1, 601))}


def test_a_deep_image_is_folded_around_its_large_layers(store):
    sizes = [100_000 if number in (0, 17) else 1 for number in range(40)]
    layers = [put_tree(store, folder({str(n): b"x" * size})) for n, size in enumerate(sizes)]
    folded = fold_image(store, layers)
    assert len(folded) == MAX_IMAGE_LAYERS
    assert {layers[0], layers[17]} < set(folded)
    assert contents(read_stack(store, folded, False)) == contents(read_stack(store, layers, False))


def test_a_chain_of_long_symlinks_is_not_followed_for_minutes():
    image = folder({f"l{n}": link(f"l{n + 1}" + "/a" * 2000) for n in range(3)})
    with pytest.raises(InvalidRequest, match="too long"):
        relocate(folder({"l0": {"file": b""}}), merge([image]))
