"""What every driver of the store must do."""

import errno
import io
import random
import time
from contextlib import closing

import pytest

from dsec.errors import Conflict, NotFound, Unavailable
from dsec.home import Home
from dsec.ids import AttemptId
from dsec.store.keys import DRAFTS, MARK, OWNERS, collected_key, output_key
from dsec.store.ownership import adopt, check_owner
from dsec.store.threads import in_threads
from tests.support.waiting import wait_until

KEY = "jobs/1/0.1.stdout"
# More than two parts of a multipart upload.
LARGE = random.Random(0).randbytes(1 << 20) * 33 + b"end"


class FailsAtTheEnd(io.BytesIO):
    def read(self, size=-1):
        if not (piece := super().read(size)):
            raise OSError(errno.EIO, "Input/output error")
        return piece


def keys(store, folder):
    return sorted(listed.key for listed in store.scan(folder))


def take_mark(store):
    with pytest.raises(Unavailable):  # noqa: PT012
        store.delete(MARK)
        wait_until(lambda: not store.is_marked())
        store.stat(KEY)


@pytest.mark.parametrize("data", [b"", b"\xff\x00", LARGE], ids=len)
def test_an_object_reads_back_as_last_put(objects, data):
    objects.put(KEY, io.BytesIO(b"a longer first try"))
    objects.put(KEY, io.BytesIO(data))
    with objects.open(KEY) as file:
        assert b"".join(iter(lambda: file.read(1_000_003), b"")) == data
    assert objects.read(KEY) == data
    assert objects.stat(KEY)[:2] == (KEY, len(data))


def test_a_range_ends_where_the_object_does(objects):
    objects.publish(KEY, b"0123456789")
    ranges = [(2, 3), (8, 5), (10, 5), (20, 5), (4, 0), (7, None)]
    assert [objects.read(KEY, *each) for each in ranges] == [b"234", b"89", b"", b"", b"", b"789"]


def test_a_missing_object_is_not_found(objects):
    assert objects.stat(KEY) is None
    assert keys(objects, "jobs") == []
    objects.delete(KEY)
    for call in (objects.read, objects.open, lambda key: objects.read(key, 1, 1)):
        with pytest.raises(NotFound, match=KEY):
            call(KEY)


@pytest.mark.parametrize("data", [b"half", LARGE], ids=len)
def test_a_write_that_fails_leaves_what_was_there(objects, data):
    objects.publish(KEY, b"before")
    with pytest.raises(OSError, match="Input/output error"):
        objects.put(KEY, FailsAtTheEnd(data))
    assert (objects.read(KEY), keys(objects, "jobs"), keys(objects, DRAFTS)) == (
        b"before",
        [KEY],
        [],
    )


def test_of_two_drafts_the_last_to_be_published_stays(objects):
    with closing(objects.draft(KEY)) as one, closing(objects.draft(KEY)) as other:
        one.write(b"one")
        other.write(b"the other")
        assert objects.stat(KEY) is None
        other.publish()
        one.publish()
    assert objects.read(KEY) == b"one"


def test_a_scan_gives_all_below_a_folder_and_nothing_beside_it(objects):
    below = sorted(f"jobs/1/{number}.1.tar" for number in range(1005))
    list(in_threads(lambda key: objects.publish(key, b""), [*below, "jobs/10/0.1.tar"], 8))
    assert keys(objects, "jobs/1") == below
    objects.delete(*below)
    assert keys(objects, "jobs") == ["jobs/10/0.1.tar"]


def test_objects_are_dated_by_the_stores_clock(objects):
    before_ns = objects.now_ns()
    objects.publish(KEY, b"")
    [listed] = objects.scan("jobs")
    assert listed == objects.stat(KEY)
    rounding_ns = 10**9 if objects.location.startswith("s3://") else 0  # Swift rounds up.
    assert before_ns <= listed.written_ns <= objects.now_ns() <= time.time_ns() + rounding_ns


def test_a_store_without_its_mark_is_away_and_not_empty(objects):
    take_mark(objects)
    calls = objects.read, objects.open, objects.stat, objects.draft, objects.delete
    for call in (*calls, lambda _: keys(objects, "jobs"), lambda _: objects.now_ns()):
        with pytest.raises(Unavailable, match="as if it were not mounted"):
            call(KEY)


def test_a_store_belongs_to_the_first_cluster_that_adopts_it(objects, tmp_path):
    first, second = Home(tmp_path / "first"), Home(tmp_path / "second")
    first.create()
    second.create()
    assert not check_owner(first, objects)
    adopt(first, objects)
    adopt(first, objects)
    [owner] = keys(objects, OWNERS)
    with pytest.raises(Conflict, match=f"belongs to another cluster.*delete {owner}"):
        adopt(second, objects)
    assert check_owner(first, objects)

    take_mark(objects)
    with pytest.raises(Unavailable):
        adopt(first, objects)
    with pytest.raises(Conflict, match="is no store and is not empty"):
        adopt(second, objects)


def test_keys_stay_as_existing_stores_have_them():
    assert output_key(AttemptId(12, 3, 2), "stderr") == "jobs/12/3.2.stderr"
    assert collected_key(AttemptId(12, 3, 2)) == "jobs/12/3.2.tar"
