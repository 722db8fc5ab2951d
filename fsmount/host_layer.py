"""The image `host` as one layer, for guests. Only its metadata is written; data stays where it is.

Usage: python -m dsec.fsmount.host_layer FOLDER. That writes an index there, and prints its name.
"""

import gc
import os
import sys
from bisect import bisect_right
from functools import partial
from typing import NamedTuple

import msgspec

from dsec.errors import StorageFailed
from dsec.files import replace_file
from dsec.fsmount.erofs.structures import BLOCK_BYTES
from dsec.fsmount.erofs.writer import find_places
from dsec.fsmount.skeleton import own_etc_files
from dsec.fsmount.trees.host import HostFile, host_tree
from dsec.fsmount.trees.model import File, Folder, Metadata, walk
from dsec.store.keys import digest_of

PREFIX = "host-"
MARKS_SUFFIX = ".marks"
# Files in /etc change far more often than programs do, so those up to this size are copied.
_MAX_KEPT_BYTES = 1 << 20


class Place(NamedTuple):
    """Where one file's content lies in the image."""

    offset: int
    size_bytes: int
    # Its path. With no mark, its content.
    source: bytes
    mark: tuple[int, int, int] | None


class HostLayer(msgspec.Struct, frozen=True):
    metadata: bytes
    places: list[Place]

    @property
    def size_bytes(self) -> int:
        end = sum(self.places[-1][:2])
        return end + -end % BLOCK_BYTES

    def read(self, offset: int, size_bytes: int) -> bytes:
        """It blocks. Past the end it gives zeros."""
        end = offset + size_bytes
        data = bytearray(self.metadata[offset:end].ljust(size_bytes, b"\0"))
        first = max(bisect_right(self.places, offset, key=lambda place: place.offset) - 1, 0)
        for place in map(self.places.__getitem__, range(first, len(self.places))):
            if place.offset >= end:
                break
            start, stop = max(offset, place.offset), min(end, place.offset + place.size_bytes)
            if start < stop:
                content = _content(place, start - place.offset, stop - start)
                data[start - offset : stop - offset] = content
        return bytes(data)


def load(index_path: str) -> HostLayer:
    with open(index_path, "rb") as file:
        return msgspec.msgpack.decode(file.read(), type=HostLayer)


def is_current(index_path: str) -> bool:
    """By the times of all folders, and of the files in /etc. It blocks."""
    try:
        with open(index_path + MARKS_SUFFIX, "rb") as file:
            marks = msgspec.msgpack.decode(file.read(), type=list[tuple[bytes, int]])
        return all(os.lstat(path).st_mtime_ns == mtime_ns for path, mtime_ns in marks)
    except OSError:
        return False


def write(folder: str) -> str:
    root = host_tree()
    marks = [
        (b"/" + b"/".join(path), entry.metadata.mtime_ns)
        for path, entry in walk(root)
        if (isinstance(entry, Folder) or (isinstance(entry, File) and path[0] == b"etc"))
        and entry.metadata.mtime_ns
    ]
    etc = root.children[b"etc"]
    assert isinstance(etc, Folder)
    for name, (data, mode) in own_etc_files().items():
        etc.children[name.encode()] = File(Metadata(mode), len(data), partial(iter, (data,)))
    metadata, files = find_places(root)
    layer = HostLayer(metadata, [_place(at, file) for at, file in files if isinstance(file, File)])
    own = (place.source for place in layer.places if not place.mark)
    name = PREFIX + digest_of(b"".join((metadata, *own))).partition(":")[2]
    replace_file(f"{folder}/{name}", msgspec.msgpack.encode(layer))
    replace_file(f"{folder}/{name}{MARKS_SUFFIX}", msgspec.msgpack.encode(marks))
    return name


def _place(offset: int, file: File) -> Place:
    is_small = file.size_bytes <= _MAX_KEPT_BYTES
    if isinstance(file, HostFile) and not (is_small and file.path.startswith(b"/etc/")):
        return Place(offset, file.size_bytes, file.path, _mark(file.status))
    return Place(offset, file.size_bytes, b"".join(file.read()).ljust(file.size_bytes, b"\0"), None)


def _mark(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_mtime_ns, status.st_mode


def _content(place: Place, offset: int, size_bytes: int) -> bytes:
    if place.mark is None:
        return place.source[offset : offset + size_bytes]
    path = place.source.decode(errors="backslashreplace")
    try:
        descriptor = os.open(place.source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            # Another file may have taken its place, and may be private.
            is_same = _mark(os.fstat(descriptor)) == place.mark
            data = os.pread(descriptor, size_bytes, offset) if is_same else b""
        finally:
            os.close(descriptor)
    except OSError as error:
        raise StorageFailed(f"{path}: {error.strerror}") from None
    if len(data) != size_bytes:
        raise StorageFailed(f"{path} has changed since the sandbox started")
    return data


if __name__ == "__main__":
    gc.disable()  # All that is made is kept to the end.
    print(write(sys.argv[1]), flush=True)
    os._exit(0)
