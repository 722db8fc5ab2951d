import bz2
import gzip
import io
import json
import lzma
import os
import random
import shutil
import stat
import subprocess
import tarfile
from contextlib import suppress

import pytest

from dsec.config import Limits
from dsec.errors import DSecError, InvalidRequest, LimitExceeded, StorageFailed
from dsec.fsmount.trees.model import find
from dsec.stacks import FromArchive, FromFolder
from dsec.store import zstd
from dsec.store.uploads import upload_key
from tests.support.oci import Blobs, digest, member, tar
from tests.support.trees import contents, list_folder, list_tree

ROOT = tar("etc/", member("etc/motd", b"hello" * 1000), "last")
MOTD = {"etc/motd": b"hello" * 1000, "last": b""}


def image(*layers, **more):
    blobs = Blobs()
    blobs.image(*layers, **more)
    return blobs


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstd.compress, lzma.compress, bz2.compress])
def test_a_root_imports_however_it_is_compressed(builder, pack):
    halves = pack(ROOT[:1000]) + pack(ROOT[1000:])
    assert contents(builder.tree(builder.archive(halves))) == MOTD
    with pytest.raises(InvalidRequest, match="damaged"):
        builder.archive(pack(ROOT)[:-20] if pack is not bytes else ROOT[:2000])


def test_a_root_that_is_cut_between_two_files_is_refused(builder):
    whole = tar(member("a", b"a" * 512), member("b", b"b"))
    with tarfile.open(fileobj=io.BytesIO(whole)) as archive:
        cut = archive.getmember("b").offset
    with pytest.raises(InvalidRequest, match="cut off"):
        builder.archive(whole[:cut])


def test_a_root_with_its_own_folder_around_it_gets_a_warning(builder):
    def warnings(*members):
        return builder.run(FromArchive(upload=builder.upload(tar(*members)))).warnings

    assert "all its files lie in /rootfs" in warnings("rootfs/", "rootfs/bin/")[0]
    assert not warnings("usr/", "usr/bin/")


def test_what_gnu_tar_packs_keeps_all_its_metadata(builder, tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / ("long" * 60)).mkdir(0o1777)
    (root / os.fsdecode(b"caf\xe9")).write_bytes(b"latin")
    (root / "link").symlink_to("x" * 300)
    os.mkfifo(root / "pipe")
    with open(root / "sparse", "wb") as sparse:
        os.pwrite(sparse.fileno(), b"middle", 3 << 20)
        sparse.truncate(5 << 20)
    os.link(root / "sparse", root / "twin")
    os.chmod(root / "twin", 0o6755)
    os.utime(root / "twin", ns=(0, 1_700_000_000_123_456_789))
    os.setxattr(root / "twin", "user.binary", b"\xff\x00\n=")
    argv = ["tar", "-c", "--posix", "--xattrs", "--sparse", "-C", root, "."]
    stack = builder.archive(subprocess.check_output(argv))
    assert list_tree(builder.tree(stack)) == list_folder(root)


def test_a_folder_lands_at_its_place_with_names_as_they_are(builder):
    upload = builder.upload(tar(member("./", mode=0o750), ".wh.plain", "src/a"))
    tree = builder.tree(builder.run(FromFolder(upload=upload, at="/opt/tool")).stack)
    assert contents(tree) == {"opt/tool/.wh.plain": b"", "opt/tool/src/a": b""}
    assert find(tree, (b"opt", b"tool")).metadata.mode == 0o750
    assert builder.tree(builder.run(FromFolder(upload=upload)).stack).metadata.mode == 0o755


def test_an_image_brings_its_defaults(builder):
    blobs = image(ROOT, Env=["A=b=c", "EMPTY=", "UNSET"], WorkingDir="app", User="1:2")
    stack = builder.archive(gzip.compress(blobs.archive(prefix="layout/")))
    assert (stack.env, stack.workdir, stack.user) == ({"A": "b=c", "EMPTY": ""}, "/app", "1:2")
    assert contents(builder.tree(stack)) == MOTD


def test_one_of_several_images_must_be_chosen(builder):
    blobs = image(tar("one"), tag="v1")
    foreign = blobs.image(tar("foreign"), architecture="mips", tag=None)
    blobs.index(foreign, blobs.image(tar("two"), tag=None), tag="v2")
    assert contents(builder.tree(builder.archive(blobs.archive(), "v2"))) == {"two": b""}
    with pytest.raises(InvalidRequest, match="choose one of 'v1, v2'"):
        builder.archive(blobs.archive())
    with pytest.raises(InvalidRequest, match="no image 'v3'; it has 'v1, v2'"):
        builder.archive(blobs.archive(), "v3")


def test_a_docker_archive_gives_the_same_layers_as_its_layout(builder, tmp_path):
    blobs = image(ROOT, tar(".wh.last"), ROOT, Env=["A=1"])
    layout, saved = blobs.layout(tmp_path / "layout"), tmp_path / "saved.tar"
    subprocess.check_output(["skopeo", "copy", f"oci:{layout}", f"docker-archive:{saved}:app:1"])
    stack = builder.archive(saved.read_bytes(), "app:1")
    assert stack == builder.archive(blobs.archive())


def test_an_old_docker_archive_may_link_to_a_layer_that_it_has_saved(builder):
    config = json.dumps({"rootfs": {"diff_ids": [digest(ROOT)] * 2}}).encode()
    name = f"{digest(config)[7:]}.json"
    listed = [{"Config": name, "RepoTags": None, "Layers": ["a/layer.tar", "b/layer.tar"]}]
    files = [member("a/layer.tar", ROOT), member("b/layer.tar", symlink="../a/layer.tar")]
    files += [member(name, config), member("manifest.json", json.dumps(listed).encode())]
    assert contents(builder.tree(builder.archive(tar(*files)))) == MOTD


def test_a_root_may_have_a_manifest_of_its_own(builder):
    stack = builder.archive(tar(member("manifest.json", b'{"name": "app"}')))
    assert list(contents(builder.tree(stack))) == ["manifest.json"]


@pytest.mark.parametrize(
    ("archive", "cause"),
    [
        (tar("a/../../up"), r"'a/\.\./\.\./up' has `\.\.`"),
        (tar(member("h", hard_link="../up")), r"'\.\./up' has `\.\.`"),
        (tar(member("l", symlink="/tmp"), "l/f"), "'/l/f' leads through its own symlink '/l'"),
        (tar("f", "f/g"), "'/f/g' leads through the file '/f'"),
        (tar(member("h", hard_link="none")), "hard link to '/none', which is not a file"),
        (tar(member("t", pax_headers={"mtime": "nan"})), "damaged"),
        (ROOT[:512] + b"x" * 512 + ROOT[1024:], "no header at byte 512"),
        (b"PK\x03\x04 a zip", "not a tar"),
        (b"", "is empty"),
        (
            image(ROOT, diff_ids=[digest(b"")]).archive(),
            "layer 1: its content has the wrong digest",
        ),
        (image(ROOT, diff_ids=[digest(ROOT)] * 2).archive(), "1 layers, but its config lists 2"),
        (image(ROOT, architecture="mips").archive(), "is for linux/mips"),
        (image(tar(".wh...")).archive(), "names no file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_is_refused_with_the_cause(builder, archive, cause):
    with pytest.raises(InvalidRequest, match=cause):
        builder.archive(archive)
    assert list(builder.scratch.iterdir()) == []


def test_a_blob_with_the_wrong_digest_is_refused_though_its_layer_is_known(builder):
    blobs = image(ROOT)
    builder.archive(blobs.archive())
    blobs[blobs.layers_of(blobs.tags["latest"])[0]] = gzip.compress(ROOT, 9)
    with pytest.raises(InvalidRequest, match="its blob has the wrong digest"):
        builder.archive(blobs.archive())


def test_a_damaged_header_is_never_a_crash(builder):
    rng = random.Random(0)
    xattr = {"SCHILY.xattr.user.a": "b", "mtime": "1.5", "size": "1", "GNU.sparse.map": "0,1"}
    sound = tar(member("d/f", b"x", pax_headers=xattr), member("l", symlink="d"))[:3072]
    refused = 0
    for _ in range(150):
        damaged = bytearray(sound)
        for at in rng.choices([*range(512, 600), 124, 125, 156, 1124, 1148, 1180, 2204], k=2):
            damaged[at] = rng.choice(b"-019e\xff\x80 SLKx3")
        for start in (0, 1024, 2048):
            damaged[start + 148 : start + 156] = b" " * 8
            damaged[start + 148 : start + 155] = b"%06o\0" % sum(damaged[start : start + 512])
        refused += 1
        with suppress(DSecError):
            builder.archive(bytes(damaged), limits=Limits(image_bytes=1 << 20))
            refused -= 1
    assert 0 < refused < 150


@pytest.mark.parametrize(
    ("archive", "cause"),
    [
        (gzip.compress(tar(member("zeros", bytes(2 << 20)))), "more than 1M.*image_bytes"),
        (
            tar(member("s", pax_headers={"GNU.sparse.map": "0,0", "GNU.sparse.size": "9" * 12})),
            "1M",
        ),
        (image(*(tar(member(n, bytes(600_000))) for n in "ab")).archive(), "layer 2: .*1M"),
        (tar(*map(str, range(11))), "more than 10 files.*layer_files"),
        (tar("d/" * 11), "more than 10 files"),
        (tar("d/" * 300), "at most 256 names"),
        (tar(member("h", pax_headers={"comment": "x" * (2 << 20)})), "header of more than 1M"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_past_a_limit_is_refused(builder, archive, cause):
    with pytest.raises(LimitExceeded, match=cause):
        builder.archive(archive, limits=Limits(image_bytes=1 << 20, layer_files=10))


def test_an_archive_cannot_forge_the_markers_of_overlayfs(builder):
    names = ["trusted.overlay.opaque", "user.overlay.opaque", "trusted.overlay.redirect", "user.a"]
    forged = member("etc/", pax_headers={f"SCHILY.xattr.{name}": "y" for name in names})
    tree = builder.tree(builder.archive(image(ROOT, tar(forged)).archive()))
    assert contents(tree) == MOTD
    assert find(tree, (b"etc",)).metadata.xattrs == {b"user.a": b"y"}


def test_an_id_that_sandboxes_lack_becomes_nobody_with_a_warning(builder):
    null = member("null", type=tarfile.CHRTYPE, devmajor=1, devminor=3)
    upload = builder.upload(tar(member("f", uid=10**6, gid=5, mode=0o6755), null))
    done = builder.run(FromArchive(upload=upload))
    listing = list_tree(builder.tree(done.stack))
    assert listing[b"f"][2:5] == (0o2755, 65534, 5)
    assert listing[b"null"][:2] == (stat.S_IFCHR, os.makedev(1, 3))
    assert done.warnings == (
        "ids above 65535 became 65534 (nobody) for 1 of its files, such as 'f'",
    )


def test_a_sparse_files_map_is_bounded(builder):
    count = 1_100_000
    headers = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0", "GNU.sparse.realsize": "0"}
    archive = tar(member("s", b"%d\n" % count + b"0\n0\n" * count, pax_headers=headers))
    with pytest.raises(LimitExceeded, match="more than 4M of headers"):
        builder.archive(archive)


def test_an_upload_that_the_store_has_damaged_is_dropped_so_that_it_is_sent_again(builder):
    upload = builder.upload(ROOT)
    (builder.store.objects.root / upload_key(upload)).write_bytes(ROOT.replace(b"hello", b"jello"))
    with pytest.raises(DSecError, match="damaged in the store; send it again"):
        builder.run(FromArchive(upload=upload))
    assert not builder.store.objects.stat(upload_key(upload))


def test_a_build_stops_before_it_fills_the_nodes_disk(builder):
    archive = gzip.compress(ROOT)
    with pytest.raises(StorageFailed, match="too little room"):
        builder.archive(archive, min_free_disk_bytes=shutil.disk_usage(builder.scratch).total)
    assert builder.archive(archive, min_free_disk_bytes=1).layers
