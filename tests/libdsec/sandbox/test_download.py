"""Downloads from an agent that lies, which no real sandbox here can be made to do."""

import os

import pytest

from dsec import calls
from dsec.calls import CHUNK_BYTES, Entry, Listing
from libdsec import LimitExceeded, SandboxOSError
from libdsec.sandbox.download import download
from libdsec.sandbox.files import read_file


class Liar:
    """Every folder holds `entries`, and every file reads as `read` says."""

    def __init__(self, entries=(), read=lambda offset: Entry(path=b"f", data=b"x"), endless=False):
        self._entries, self._read, self._endless = list(entries), read, endless

    async def call(self, call, _):
        if isinstance(call, calls.Stat):
            return Entry(path=call.path, kind="folder")
        if isinstance(call, calls.ListFolder):
            more = self._endless or not call.position
            return Listing(entries=self._entries if more else [], position=1)
        return self._read(call.offset)


async def fetch(liar, folder):
    await download(liar, b"/top", os.fsencode(folder / "dst"), 10 * CHUNK_BYTES, 1000)


@pytest.mark.parametrize("name", [b"..", b".", b"../escaped", b"/escaped", b"a\0b"])
async def test_a_name_that_leads_elsewhere_is_refused(tmp_path, name):
    with pytest.raises(SandboxOSError, match="not a file name"):
        await fetch(Liar([Entry(path=name)]), tmp_path)
    assert list(tmp_path.rglob("*")) == [tmp_path / "dst"]


async def test_a_listing_without_end_is_bounded(tmp_path):
    with pytest.raises(LimitExceeded, match="max_entries"):
        await fetch(Liar([Entry(path=b"same")], endless=True), tmp_path)


async def test_a_file_without_end_is_bounded_and_leaves_no_part(tmp_path):
    liar = Liar([Entry(path=b"f")], lambda _: Entry(path=b"f", data=bytes(CHUNK_BYTES)))
    with pytest.raises(LimitExceeded, match="max_bytes"):
        await fetch(liar, tmp_path)
    assert list(tmp_path.rglob("*")) == [tmp_path / "dst"]


async def test_short_reads_leave_no_gap():
    data = bytes(range(251)) * 20_000

    def read(offset):
        piece = data[offset : offset + CHUNK_BYTES - offset % 2 - (offset == 0)]
        return Entry(path=b"f", data=piece, size_bytes=len(data))

    assert await read_file(Liar(read=read), b"f", len(data)) == data
