import errno
import io

import pytest

from dsec.errors import NotFound, StorageFailed
from dsec.ids import AttemptId
from dsec.store.folder import FolderStore
from dsec.store.keys import collected_key, output_key

KEY = "jobs/1/0.1.stdout"


class FailsMidway(io.BytesIO):
    def read(self, size=-1):
        if self.tell():
            raise OSError(errno.EIO, "Input/output error")
        return super().read(size)


def test_an_object_reads_back_as_last_put(tmp_path):
    store = FolderStore(tmp_path)
    store.put(KEY, io.BytesIO(b"a longer first try"))
    store.put(KEY, io.BytesIO(b"\xff\x00"))
    with store.open(KEY) as file:
        assert file.read() == b"\xff\x00"


def test_a_write_that_fails_leaves_nothing(tmp_path):
    store = FolderStore(tmp_path)
    with pytest.raises(StorageFailed, match="Input/output error"):
        store.put(KEY, FailsMidway(b"half"))
    with pytest.raises(NotFound):
        store.open(KEY)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_keys_stay_as_existing_stores_have_them():
    assert output_key(AttemptId(12, 3, 2), "stderr") == "jobs/12/3.2.stderr"
    assert collected_key(AttemptId(12, 3, 2)) == "jobs/12/3.2.tar"
