"""Copies a local file or folder into a sandbox, with its modes, times, owners and links."""

import logging
import os
import posixpath
import stat
from collections.abc import Generator, Iterator
from contextlib import suppress

from msgspec.structs import replace

from dsec import calls
from dsec.calls import CHUNK_BYTES, Entry
from dsec.errors import InvalidRequest
from libdsec.sandbox.channel import Channel
from libdsec.sandbox.files import CHUNKS_IN_FLIGHT, send_entries
from libdsec.sandbox.pipeline import DiskThread, Pipeline

_ENTRIES_PER_CALL = 512

# Entries, and whether they must follow all before them and precede all after them.
_Batch = tuple[list[Entry], bool]


async def upload(channel: Channel, source: bytes, destination: bytes) -> None:
    contents_only = names_contents(source)
    if not contents_only and (destination.endswith(b"/") or await _is_folder(channel, destination)):
        destination = posixpath.join(destination, os.path.basename(source.rstrip(b"/")))
    keeps_top = contents_only and await _is_folder(channel, destination)
    batches = _batched(_Tree().entries(source, destination, keeps_top=keeps_top))
    disk = DiskThread()
    try:
        async with Pipeline[None](CHUNKS_IN_FLIGHT) as sent:
            while batch := await disk.run(lambda: next(batches, None)):
                await send_entries(channel, sent, batch[0], stands_alone=batch[1])
            await sent.drain()
    finally:
        await disk.finish(batches.close)


def names_contents(source: bytes) -> bool:
    """As for cp, `folder/.` is what the folder holds."""
    return source.rstrip(b"/").rpartition(b"/")[2] in (b"", b".", b"..")


async def _is_folder(channel: Channel, path: bytes) -> bool:
    try:
        return (await channel.call(calls.Stat(path=path), Entry)).kind == "folder"
    except FileNotFoundError:
        return False


def _batched(entries: Iterator[tuple[Entry, bool]]) -> Generator[_Batch]:
    batch: list[Entry] = []
    size_bytes, ordered = 0, False
    for entry, is_ordered in entries:
        if batch and (
            len(batch) == _ENTRIES_PER_CALL or size_bytes + len(entry.data) > CHUNK_BYTES
        ):
            yield batch, ordered
            batch, size_bytes, ordered = [], 0, False
        batch.append(entry)
        size_bytes += len(entry.data) + len(entry.path)
        ordered |= is_ordered
    if batch:
        yield batch, ordered


class _Tree:
    """Reads a local tree as entries, each with whether its order matters."""

    def __init__(self) -> None:
        self._uid = os.geteuid()
        self._gids = {os.getegid(), *os.getgroups()}
        self._first_links: dict[tuple[int, int], bytes] = {}

    def entries(
        self, source: bytes, destination: bytes, *, keeps_top: bool
    ) -> Iterator[tuple[Entry, bool]]:
        top = os.stat(os.fsdecode(source))
        if not (stat.S_ISDIR(top.st_mode) or stat.S_ISREG(top.st_mode)):
            raise InvalidRequest(f"{os.fsdecode(source)!r} is neither a file nor a folder")
        links: list[Entry] = []
        folders: list[Entry] = []
        ahead = [(source, destination, top)]
        while ahead:
            local, path, status = ahead.pop()
            if stat.S_ISDIR(status.st_mode):
                if not (keeps_top and status is top):
                    yield Entry(path=path, kind="folder"), False
                    folders.append(self._described(Entry(path=path, kind="folder"), status))
                with os.scandir(local) as children:
                    ahead += [
                        (each.path, posixpath.join(path, each.name), os.lstat(each.path))
                        for each in children
                    ]
            elif stat.S_ISLNK(status.st_mode):
                link = Entry(path=path, kind="symlink", data=os.readlink(local))
                yield replace(self._described(link, status), mode=None), False
            elif not stat.S_ISREG(status.st_mode):
                logging.getLogger("libdsec").warning(
                    "upload leaves out %r, which is a socket, pipe or device", os.fsdecode(local)
                )
            elif (first := self._first_link(path, status)) != path:
                links.append(Entry(path=path, kind="hardlink", data=first))
            else:
                yield from self._parts(local, path, status)
        # A folder's time and mode come after all that is written into it, the deepest first.
        for entry in (*links, *reversed(folders)):
            yield entry, True

    def _first_link(self, path: bytes, status: os.stat_result) -> bytes:
        if status.st_nlink == 1:
            return path
        return self._first_links.setdefault((status.st_dev, status.st_ino), path)

    def _parts(
        self, local: bytes, path: bytes, status: os.stat_result
    ) -> Iterator[tuple[Entry, bool]]:
        with open(os.fsdecode(local), "rb") as file:
            data, offset = file.read(CHUNK_BYTES), 0
            while len(data) == CHUNK_BYTES and (following := file.read(CHUNK_BYTES)):
                yield Entry(path=path, data=data, offset=offset), offset == 0
                data, offset = following, offset + CHUNK_BYTES
            last = Entry(path=path, data=data, offset=offset, capabilities=_capabilities(local))
        yield self._described(last, status), offset > 0

    def _described(self, entry: Entry, status: os.stat_result) -> Entry:
        is_own = status.st_uid == self._uid
        return replace(
            entry,
            mode=stat.S_IMODE(status.st_mode),
            mtime_ns=status.st_mtime_ns,
            uid=None if is_own else status.st_uid,
            gid=None if is_own and status.st_gid in self._gids else status.st_gid,
        )


def _capabilities(path: bytes) -> bytes:
    if hasattr(os, "getxattr"):
        with suppress(OSError):
            return os.getxattr(path, "security.capability")
    return b""
