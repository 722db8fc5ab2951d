"""Copies a file or folder out of a sandbox, which may lie about all of it."""

import errno
import logging
import os
import posixpath
from contextlib import aclosing

from dsec import calls
from dsec.calls import CHUNK_BYTES, Entry
from dsec.errors import InvalidRequest, LimitExceeded
from libdsec.errors import os_error
from libdsec.sandbox.channel import Channel
from libdsec.sandbox.files import read_chunks
from libdsec.sandbox.landing import Landing, Place
from libdsec.sandbox.pipeline import DiskThread, Pipeline
from libdsec.sandbox.upload import names_contents

_FILES_IN_FLIGHT = 16
# A deeper tree would break the tools that recurse, such as the one that is to remove it.
_MAX_DEPTH = 128
_MAX_PATH_BYTES = 4095


async def download(
    channel: Channel, source: bytes, destination: bytes, max_bytes: int, max_entries: int
) -> None:
    top = await channel.call(calls.Stat(path=source), Entry)
    if top.kind not in ("file", "folder"):
        raise os_error(errno.EINVAL, f"{os.fsdecode(source)!r} is neither a file nor a folder")
    transfer = _Download(channel, source, max_bytes, max_entries)
    try:
        folder, place = await transfer.disk.run(_choose_place, source, destination)
        await transfer.disk.run(transfer.landing.open, folder)
        if top.kind == "folder":
            await transfer.copy_tree(place, top)
        elif place:
            await transfer.copy_file(source, place, top)
    finally:
        await transfer.disk.finish(transfer.landing.close)


def _choose_place(source: bytes, destination: bytes) -> tuple[bytes, Place]:
    """The local folder to stay within, and the copy's name there, if it is not that folder."""
    if os.path.islink(destination) and os.path.isdir(destination):
        # An earlier download may have planted it.
        raise InvalidRequest(
            f"{os.fsdecode(destination)!r} is a symlink; end it with / to download through it"
        )
    if names_contents(source):
        return destination, ()
    if destination.endswith(b"/") or os.path.isdir(destination):
        return destination, (posixpath.basename(source.rstrip(b"/")),)
    if os.path.lexists(destination) and not (
        os.path.isfile(destination) or os.path.islink(destination)
    ):
        # The copy is renamed into place, which as root would replace even /dev/null.
        raise InvalidRequest(f"{os.fsdecode(destination)!r} is neither a file nor a folder")
    folder, name = os.path.split(destination)
    return folder or b".", (name,)


class _Download:
    def __init__(self, channel: Channel, source: bytes, max_bytes: int, max_entries: int) -> None:
        self.disk = DiskThread()
        self.landing = Landing()
        self._channel = channel
        self._source = source
        self._max_bytes = max_bytes
        self._max_entries = max_entries
        self._total_bytes = self._entry_count = 0

    async def copy_tree(self, top_place: Place, top: Entry) -> None:
        ahead = [(self._source, top_place, top)]
        made: list[tuple[Place, Entry]] = []
        async with Pipeline[None](_FILES_IN_FLIGHT) as small_files:
            while ahead:
                path, place, entry = ahead.pop()
                if len(place) > _MAX_DEPTH or len(path) > _MAX_PATH_BYTES:
                    raise self._too_much(f"folders more than {_MAX_DEPTH} deep, or too long a path")
                if entry.kind == "folder":
                    if place:
                        await self.disk.run(self.landing.make_folder, place, entry)
                        made.append((place, entry))
                    children = (await self._list(path)).items()
                    ahead += [(posixpath.join(path, n), (*place, n), e) for n, e in children]
                elif entry.kind == "file" and entry.size_bytes < CHUNK_BYTES:
                    await small_files.make_room()
                    small_files.add(self.copy_file(path, place, entry))
                elif entry.kind == "file":
                    await self.copy_file(path, place, entry)
                elif entry.kind == "symlink" and entry.data and b"\0" not in entry.data:
                    await self.disk.run(self.landing.make_symlink, place, entry)
                else:
                    logging.getLogger("libdsec").warning(
                        "download leaves out %r, which is a special file", os.fsdecode(path)
                    )
            await small_files.drain()
        for place, entry in made:
            await self.disk.run(self.landing.set_time, place, entry)

    async def copy_file(self, path: bytes, place: Place, entry: Entry) -> None:
        # The size that it claims is counted first, to refuse early, and then whatever exceeds it.
        counted_bytes, received_bytes = max(entry.size_bytes, 0), 0
        self._count_bytes(counted_bytes)
        held = b""
        async with aclosing(read_chunks(self._channel, path)) as chunks:
            async for part in chunks:
                received_bytes += len(part.data)
                self._count_bytes(max(received_bytes - counted_bytes, 0))
                counted_bytes = max(counted_bytes, received_bytes)
                if held:
                    await self.disk.run(self.landing.write, place, entry, held, False)
                held = part.data
        await self.disk.run(self.landing.write, place, entry, held, True)

    async def _list(self, path: bytes) -> dict[bytes, Entry]:
        children: dict[bytes, Entry] = {}
        position = 0
        while True:
            call = calls.ListFolder(path=path, position=position)
            listing = await self._channel.call(call, calls.Listing)
            if not listing.entries:
                return children
            position = listing.position
            self._entry_count += len(listing.entries)
            if self._entry_count > self._max_entries:
                raise self._too_much(f"more than max_entries, which is {self._max_entries:,}")
            for entry in listing.entries:
                if entry.path in (b".", b"..") or b"/" in entry.path or b"\0" in entry.path:
                    raise os_error(errno.EINVAL, f"{os.fsdecode(entry.path)!r} is not a file name")
                children[entry.path] = entry

    def _count_bytes(self, more_bytes: int) -> None:
        self._total_bytes += more_bytes
        if self._total_bytes > self._max_bytes:
            raise self._too_much(f"more than max_bytes, which is {self._max_bytes:,}")

    def _too_much(self, what: str) -> LimitExceeded:
        return LimitExceeded(f"{os.fsdecode(self._source)!r} holds {what}")
