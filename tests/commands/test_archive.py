import io
import os
import stat
import tarfile

import pytest

from dsec.commands.archive import Archive
from dsec.errors import InvalidRequest


def packed(name, **attributes):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        member = tarfile.TarInfo(name)
        for key, value in ({"size": 4} | attributes).items():
            setattr(member, key, value)
        tar.addfile(member, io.BytesIO(b"data"))
    return buffer.getvalue()


def unpack(data, root):
    archive = Archive(data)
    for name in archive.names:
        archive.extract(name, root, name)


def test_a_file_keeps_its_bytes_time_and_right_to_run_but_not_setuid(tmp_path):
    unpack(packed("a/b/run", mode=0o6755, mtime=1000), tmp_path / "new")
    path = tmp_path / "new/a/b/run"
    assert (path.read_bytes(), path.stat().st_mtime) == (b"data", 1000)
    assert path.stat().st_mode & (stat.S_ISUID | stat.S_ISGID | stat.S_IXUSR) == stat.S_IXUSR
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["../x", "a/../../x", "{folder}/x", "."])
def test_a_name_that_leads_outside_is_refused(tmp_path, name):
    with pytest.raises(InvalidRequest, match="leads outside"):
        unpack(packed(name.format(folder=tmp_path)), tmp_path / "new")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_only_regular_files_are_taken(kind):
    with pytest.raises(InvalidRequest, match="not a regular file"):
        Archive(packed("x", type=kind, linkname="y", size=0))


def test_a_symlink_that_is_already_there_is_not_followed(tmp_path):
    root, outside = tmp_path / "root", tmp_path / "outside"
    root.mkdir()
    outside.mkdir()
    os.symlink(outside, root / "folder")
    os.symlink(outside / "file", root / "file")
    with pytest.raises(InvalidRequest, match="folder is a file or a symlink"):
        unpack(packed("folder/x"), root)
    unpack(packed("file"), root)
    assert (root / "file").read_bytes() == b"data"
    assert list(outside.iterdir()) == []


def test_an_archive_that_was_cut_short_is_refused():
    with pytest.raises(InvalidRequest, match="damaged"):
        Archive(packed("x")[:514])
