import json
import os
import random
import stat
import subprocess
import tarfile
from functools import partial

import pytest

from dsec.errors import InvalidRequest
from dsec.fsmount.composition import compose, read_fitted
from dsec.fsmount.trees.model import WHITEOUT, Metadata, Special, find
from dsec.fsmount.trees.stored import put_tree, read_tree
from dsec.spec import Stack
from dsec.stacks import Diff, Export
from tests.support.oci import Blobs, member, tar
from tests.support.trees import file, folder, link, list_tree, scan

ROOTLESS = os.geteuid() != 0
BASE = tar(
    member("usr/", mode=0o751),
    member("usr/lib/", mode=0o775, uid=3),
    member("usr/lib/libc", b"c", pax_headers={"mtime": "5.000000001"}),
    member("usr/lib/twin", hard_link="usr/lib/libc"),
    member("lib", symlink="usr/lib"),
    member("usr/up", symlink="../../../usr/lib"),
    member("tmp/", mode=0o1777),
    "tmp/d/",
    "tmp/d/old",
    "tmp/old",
)
LAYERS = {
    "whiteouts": ["usr/lib/.wh.libc", ".wh.tmp", ".wh.never", "none/.wh.f"],
    "opaque first": ["tmp/", "tmp/.wh..wh..opq", "tmp/d/", "tmp/d/new"],
    "opaque last": ["tmp/", "tmp/d/", "tmp/d/new", "tmp/.wh..wh..opq"],
    "opaque root": ["tmp/", "tmp/new", ".wh..wh..opq"],
    "deleted and made again": [".wh.tmp", "tmp/", "tmp/new"],
    "whiteout of its own file": ["tmp/new", "tmp/.wh.new", "tmp/d/x", "tmp/.wh.d"],
    "unlisted parents": ["usr/lib/new", "tmp/d/new"],
    "through symlinks below": ["lib/a", "usr/up/b", "lib/.wh.twin"],
    "hard link to below": [member("third", hard_link="lib/libc")],
    "one of two links replaced": [member("usr/lib/libc", b"new")],
    "types replaced": ["lib/", "lib/x", member("tmp", b"file"), "usr/lib/libc/"],
    "folders in the place of symlinks": ["lib/", "lib/x", "usr/", "usr/up/"],
    "listed twice": [member("tmp", b"file"), "tmp/", member("/f", b"1"), member("./f", b"2")],
}


def comparable(tree):
    """umoci loses the times of folders that it changes in passing, and without root the owners."""
    listing = {}
    for path, (kind, content, mode, *owners, mtime_ns, xattrs, first) in list_tree(tree).items():
        xattrs.pop(b"user.rootlesscontainers", None)
        mtime_ns = None if kind == stat.S_IFDIR else mtime_ns
        listing[path] = (kind, content, mode, ROOTLESS or owners, mtime_ns, xattrs, first)
    return listing


def umoci(layout, tag="latest"):
    argv = ["umoci", "unpack", *["--rootless"] * ROOTLESS, "--image", f"{layout}:{tag}"]
    subprocess.run([*argv, layout / "bundle"], check=True, umask=0o022)
    return comparable(scan(layout / "bundle/rootfs"))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_the_effect_that_it_has_in_umoci(builder, tmp_path, name):
    blobs = Blobs()
    blobs.image(BASE, tar(*LAYERS[name]))
    layers = builder.archive(blobs.archive()).layers
    composition = compose(builder.store, layers, False, {}, partial(read_tree, builder.store))
    ours = read_fitted(builder.store, composition.fitted, False)
    assert comparable(ours) == umoci(blobs.layout(tmp_path / "layout"))


@pytest.mark.parametrize("seed", range(5))
def test_random_layers_have_the_effect_that_they_have_in_umoci(builder, tmp_path, seed):
    rng, layers, blobs = random.Random(seed), [], Blobs()
    for _ in range(6):
        members = []
        for _ in range(8):
            parent = "".join(rng.choice(["a/", "b/"]) for _ in range(rng.randrange(3)))
            members += [member(parent[:end], uid=rng.randrange(3)) for end in (2, 4) if parent]
            name = rng.choice(["f", "g", "a/", "b", ".wh.f", ".wh.a", ".wh..wh..opq"])
            data = rng.randbytes(3) if name in "fgb" else b""
            members.append(member(parent + name, data))
        layers.append(tar(*members))
    blobs.image(*layers)
    ours = builder.tree(builder.archive(blobs.archive()))
    assert comparable(ours) == umoci(blobs.layout(tmp_path / "layout"))


def test_a_layer_that_relies_on_its_base_is_converted_for_each_base(builder):
    for mode in (0o700, 0o1777):
        blobs = Blobs()
        blobs.image(tar(member("tmp/", mode=mode)), tar("tmp/f"))
        assert find(builder.tree(builder.archive(blobs.archive())), (b"tmp",)).metadata.mode == mode


@pytest.fixture
def snapshot(builder):
    twice = file(b"2", mode=0o4755, uid=7, mtime_ns=10**18 + 1, xattrs={b"user.a": b"\xff\x00"})
    below = {"old": {"f": b"1", "g": b""}, "cache": {"x": b""}, "etc": {"motd": b"", "same": b""}}
    top = {
        "old": WHITEOUT,
        "new": folder({"g": WHITEOUT}, redirect=b"/old"),
        "cache": folder({"a": twice, b"\xe9" * 200: twice}, opaque=True, mode=0o750),
        "etc": folder(
            {"motd": link("none"), "pipe": Special(Metadata(), stat.S_IFIFO)}, mtime_ns=5
        ),
    }
    layers = tuple(put_tree(builder.store, folder(tree)) for tree in (below, top))
    return Stack(image="", layers=layers, env={"A": "1"}, workdir="/new", user="7:7")


def test_an_export_is_the_same_tree_to_umoci_skopeo_and_the_builder(builder, tmp_path, snapshot):
    exported = builder.file(Export(stack=snapshot, tag="step:3"))
    (archive := tmp_path / "export.tar").write_bytes(exported)
    expected = builder.tree(snapshot)
    with tarfile.open(archive) as packed:
        packed.extractall(tmp_path / "direct")
    assert umoci(tmp_path / "direct", "3") == comparable(expected)
    process = json.loads((tmp_path / "direct/bundle/config.json").read_text())["process"]
    assert (process["cwd"], process["user"]["uid"], "A=1" in process["env"]) == ("/new", 7, True)
    for kind in ("oci-archive", "docker-archive"):
        subprocess.check_output(["skopeo", "copy", f"{kind}:{archive}", f"oci:{tmp_path / kind}:x"])
        assert umoci(tmp_path / kind, "x") == comparable(expected)

    again = builder.archive(exported)
    assert list_tree(builder.tree(again)) == list_tree(expected)
    assert (again.env, again.workdir, again.user) == ({"A": "1"}, "/new", "7:7")


def test_what_an_oci_image_cannot_hold_is_not_exported(builder):
    layers = (put_tree(builder.store, folder({".wh.mine": b""})),)
    with pytest.raises(InvalidRequest, match="lies on the image `host`"):
        builder.run(Export(stack=Stack(on_host=True, layers=layers), tag="a"))
    with pytest.raises(InvalidRequest, match=r"'/\.wh\.mine' would mean a deletion"):
        builder.run(Export(stack=Stack(layers=layers), tag="a"))


def test_a_diff_lists_what_the_top_layer_changes(builder, snapshot):
    listed = json.loads(builder.file(Diff(before=snapshot.layers[:1], after=snapshot.layers)))
    assert [(each["change"], each["path"][:14]) for each in listed] == [
        ("changed", "/cache"),
        ("added", "/cache/a"),
        ("deleted", "/cache/x"),
        ("added", "/cache/\\xe9\\xe"),
        ("changed", "/etc/motd"),
        ("added", "/etc/pipe"),
        ("added", "/new"),
        ("added", "/new/f"),
        ("deleted", "/old"),
    ]


def test_a_diff_on_the_host_image_knows_its_files(builder):
    layer = put_tree(builder.store, folder({"etc": {"passwd": b"", "group": WHITEOUT}}))
    assert json.loads(builder.file(Diff(before=(), after=(layer,), on_host=True))) == [
        {"change": "deleted", "path": "/etc/group"},
        {"change": "changed", "path": "/etc/passwd"},
    ]


def test_a_diff_of_unrelated_stacks_leaves_out_what_is_equal(builder):
    trees = (folder({"same": b"1", "link": link("same"), "other": data}) for data in (b"a", b"b"))
    before, after = ((put_tree(builder.store, tree),) for tree in trees)
    listed = json.loads(builder.file(Diff(before=before, after=after)))
    assert listed == [{"change": "changed", "path": "/other"}]
