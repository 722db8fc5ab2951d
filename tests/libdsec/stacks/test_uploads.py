import os

import pytest

from dsec.errors import LimitExceeded
from libdsec.stacks import digests
from libdsec.stacks.folder_tar import FolderTar
from libdsec.stacks.uploads import upload_folder
from libdsec.transport.blocking import Connection
from tests.support.waiting import wait_until


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (folder := tmp_path / "folder").mkdir()
    (folder / "file").write_text(os.urandom(8).hex())
    return folder


def upload(cluster, folder):
    """The digest, and what had to be done for it."""
    verbs = set()
    wait_until(lambda: digests.is_settled(FolderTar(str(folder)).last_change_ns))
    with Connection(cluster.url, token="") as connection:
        digest = upload_folder(
            connection, None, str(folder), lambda verb, *_: verbs.add(verb), print
        )
    return digest, verbs


def test_an_unchanged_folder_is_neither_read_nor_sent_again(cluster, folder):
    digest, verbs = upload(cluster, folder)
    assert verbs == {"Reading", "Uploading"}
    assert upload(cluster, folder) == (digest, set())


def test_an_edit_that_keeps_size_and_time_is_still_seen(cluster, folder):
    digest, _ = upload(cluster, folder)
    before = (folder / "file").stat()
    (folder / "file").write_text(os.urandom(8).hex())
    os.utime(folder / "file", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert upload(cluster, folder)[0] != digest


def test_a_folder_may_hold_the_cache(cluster, folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    upload(cluster, folder)
    digest, _ = upload(cluster, folder)
    assert upload(cluster, folder) == (digest, set())


def test_a_damaged_cache_costs_only_a_reading(cluster, folder, tmp_path):
    digest, _ = upload(cluster, folder)
    (entry,) = (tmp_path / "cache").glob("dsec/folders/*/*")
    entry.write_bytes(b"\xff{")
    assert upload(cluster, folder) == (digest, {"Reading"})


def test_a_folder_past_the_limit_is_refused_before_it_is_read(cluster, folder):
    os.truncate(folder / "file", 2**40)
    with pytest.raises(LimitExceeded, match=r"at most 64G \(limits.upload_bytes\)"):
        upload(cluster, folder)
