import os
import shutil
import subprocess
import tarfile
from io import BytesIO

import pytest

from dsec.errors import Conflict
from libdsec.stacks.folder_tar import FolderTar

TIME_NS = 1_600_000_000_123_456_789


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "folder"
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/tool").write_bytes(os.urandom(3_000_001))
    (folder / "bin/tool").chmod(0o4755)
    os.utime(folder / "bin/tool", ns=(0, TIME_NS))
    os.link(folder / "bin/tool", folder / "same")
    (folder / "outside").symlink_to("/etc")
    (folder / os.fsdecode(b"caf\xe9" * 40)).touch()
    return folder


def tar_of(folder):
    return b"".join(FolderTar(str(folder)).pieces())


def test_tar_finds_no_difference_from_the_folder(folder, tmp_path):
    copy = tmp_path / "copy"
    copy.mkdir()
    subprocess.run(["tar", "-xp", "--no-same-owner", "-C", copy], input=tar_of(folder), check=True)
    listing = "find . -printf '%p %y %m %n %l %T@\\0' | sort -z; cksum same"
    assert len({subprocess.check_output(listing, shell=True, cwd=at) for at in (folder, copy)}) == 1
    assert (copy / "same").stat().st_mtime_ns == TIME_NS


def test_an_exact_copy_gives_the_same_bytes(folder, tmp_path):
    subprocess.run(["cp", "-a", folder, tmp_path / "copy"], check=True)
    assert tar_of(tmp_path / "copy") == tar_of(folder)


def test_the_callers_files_become_roots_and_others_keep_their_owner(folder, other_user):
    os.lchown(folder / "outside", other_user.uid, other_user.gid)
    with tarfile.open(fileobj=BytesIO(tar_of(folder))) as tar:
        owners = {member.name: (member.uid, member.gid) for member in tar}
    assert owners.pop("./outside") == (other_user.uid, other_user.gid)
    assert set(owners.values()) == {(0, 0)}


def test_a_pipe_is_left_out_and_named(folder):
    os.mkfifo(folder / "pipe")
    assert FolderTar(str(folder)).left_out == [str(folder / "pipe")]
    with tarfile.open(fileobj=BytesIO(tar_of(folder))) as tar:
        assert "./pipe" not in tar.getnames()


def test_a_file_that_changes_while_it_is_read_is_refused(folder):
    tar = FolderTar(str(folder))
    (folder / "same").write_text("shorter")
    with pytest.raises(Conflict, match="bin/tool changed while it was read"):
        list(tar.pieces())


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: (folder / "same").chmod(0o700),
        lambda folder: (folder / "same").rename(folder / "other"),
        lambda folder: shutil.rmtree(folder / "bin"),
    ],
)
def test_the_fingerprint_follows_changes(folder, change):
    before = FolderTar(str(folder)).fingerprint()
    assert FolderTar(str(folder)).fingerprint() == before
    change(folder)
    assert FolderTar(str(folder)).fingerprint() != before
