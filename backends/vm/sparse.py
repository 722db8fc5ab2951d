"""Files with holes, as machines' disks and memory are. All of it blocks."""

import errno
import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, starmap

from msgspec import Struct

from dsec.fsmount.trees.model import File, Metadata, read_range


class Layout(Struct, frozen=True):
    size_bytes: int
    # The offset and length of each part that has data.
    extents: tuple[tuple[int, int], ...]


def layout_of(file: int) -> Layout:
    extents, end = [], 0
    try:
        while True:
            start = os.lseek(file, end, os.SEEK_DATA)
            end = os.lseek(file, start, os.SEEK_HOLE)
            extents.append((start, end - start))
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
    return Layout(os.fstat(file).st_size, tuple(extents))


def copy(source_path: str, target_path: str) -> None:
    """Where the filesystem can, the two then share their blocks."""
    with open(source_path, "rb") as source, open(target_path, "wb") as target:
        layout = layout_of(source.fileno())
        try:
            _share(source.fileno(), layout, target.fileno())
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            unpack(packed(source.fileno(), layout).read(), layout, target.fileno())


def _share(source: int, layout: Layout, target: int) -> None:
    os.ftruncate(target, layout.size_bytes)
    for at, length in layout.extents:
        end = at + length
        while at < end:
            if not (count := os.copy_file_range(source, target, end - at, at, at)):
                raise OSError(errno.EIO, "A file shrank while it was copied")
            at += count


def link(source_path: str, target_path: str) -> None:
    """Or copy, where a filesystem or a quota lies between them. Anyone may read the result."""
    try:
        os.link(source_path, target_path)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EMLINK):
            raise
        copy(source_path, target_path)
    os.chmod(target_path, 0o644)


def packed(file: int, layout: Layout) -> File:
    """Its data, without the holes."""
    return File(
        Metadata(0o600),
        sum(length for _, length in layout.extents),
        lambda: chain.from_iterable(starmap(partial(read_range, file), layout.extents)),
    )


def unpack(pieces: Iterable[bytes], layout: Layout, target: int) -> None:
    os.ftruncate(target, layout.size_bytes)
    rest: Iterator[bytes] = iter(pieces)
    piece = memoryview(b"")
    for at, length in layout.extents:
        end = at + length
        while at < end:
            piece = piece or memoryview(next(rest))
            count = os.pwrite(target, piece[: end - at], at)
            at, piece = at + count, piece[count:]
