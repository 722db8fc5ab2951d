"""Chunks: the pieces of layers, cut by content so that layers built apart share them."""

import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from dsec.errors import NotFound, StorageFailed, Unavailable
from dsec.store import zstd
from dsec.store.interface import Store
from dsec.store.keys import CHUNKS, DAMAGED, content_key, digest_of
from dsec.units import KIB, MIB

# Files start on block boundaries, so one that is added shifts the rest by whole blocks.
_BLOCK_BYTES = 4 * KIB
# About 1M on average: worth a request of its own, and little to store again around a change.
_MIN_BYTES, _MAX_BYTES, _CUT_ONE_IN = 512 * KIB, 2 * MIB, 128
LARGE_FILE_BYTES = _MIN_BYTES
# A shorter run shares its chunk with the next, since a request costs more than its bytes do.
_MIN_RUN_BYTES = 64 * KIB
# The fastest level already removes the padding of small files, and keeps up with a disk.
_ZSTD_LEVEL = 1


class Chunk(Struct, frozen=True, array_like=True):
    """Both fields are of the content before it is compressed."""

    digest: str
    size_bytes: int

    @property
    def key(self) -> str:
        return content_key(CHUNKS, self.digest)

    @property
    def damage_key(self) -> str:
        """Of the mark that a read leaves when it finds the chunk damaged."""
        return content_key(DAMAGED, self.digest)


class Run(NamedTuple):
    """What is most often read together: one large file, or the other files of a folder."""

    start: int
    end: int
    is_file: bool


def _seams(runs: Iterable[Run]) -> list[int]:
    """A large file has chunks of its own, so it is fetched and shared by itself."""
    seams = [0]
    for run in runs:
        if run.is_file and run.start > seams[-1]:
            seams.append(run.start)
        if run.end - seams[-1] >= _MIN_RUN_BYTES:
            seams.append(run.end)
    return seams[1:]


def cut(pieces: Iterable[bytes], runs: Iterable[Run] = ()) -> Iterator[bytes]:
    """The same bytes, cut between `runs`, and after each block whose checksum says so."""
    seams = [sys.maxsize, *reversed(_seams(runs))]
    pending, start, end = bytearray(), 0, _MIN_BYTES
    for piece in pieces:
        pending += piece
        while (end := min(end, room := seams[-1] - start)) <= len(pending):
            is_marked = zlib.crc32(pending[end - _BLOCK_BYTES : end]) % _CUT_ONE_IN == 0
            if end in (room, _MAX_BYTES) or (is_marked and room - end >= _MIN_BYTES):
                yield bytes(pending[:end])
                del pending[:end]
                if end == room:
                    seams.pop()
                start, end = start + end, _MIN_BYTES
            else:
                end += _BLOCK_BYTES
    if pending:
        yield bytes(pending)


def put_chunk(store: Store, chunk: Chunk, content: bytes) -> None:
    """A copy that is already there is used if it is sound, and replaced if not. Claim it first."""
    if _unpack(store, chunk) != content:
        store.publish(chunk.key, zstd.compress(content, _ZSTD_LEVEL))


def read_chunk(store: Store, chunk: Chunk) -> bytes:
    content = _unpack(store, chunk)
    if content is not None and digest_of(content) == chunk.digest:
        return content
    with suppress(StorageFailed, Unavailable):
        store.publish(chunk.damage_key, b"")
    raise StorageFailed(f"{chunk.key} in the store is damaged or missing")


def _unpack(store: Store, chunk: Chunk) -> bytes | None:
    with suppress(NotFound, zstd.ZstdError):
        return zstd.ZstdDecompressor().decompress(store.read(chunk.key), chunk.size_bytes)
    return None
