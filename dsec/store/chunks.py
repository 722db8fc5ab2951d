"""Chunks: the pieces of layers, cut by content so that layers built apart share them."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec import Struct

from dsec.errors import NotFound, StorageFailed
from dsec.store import zstd
from dsec.store.folder import FolderStore
from dsec.store.keys import CHUNKS, content_key, digest_of
from dsec.units import KIB, MIB

# Files start on block boundaries, so one that is added shifts the rest by whole blocks.
_BLOCK_BYTES = 4 * KIB
# About 384K on average: worth a request of its own, and little to store again around a change.
_MIN_BYTES, _MAX_BYTES, _CUT_ONE_IN = 128 * KIB, 2 * MIB, 64
# The fastest level already removes the padding of small files, and keeps up with a disk.
_ZSTD_LEVEL = 1
_DAMAGED = ".damaged"


class Chunk(Struct, frozen=True, array_like=True):
    """Both fields are of the content before it is compressed."""

    digest: str
    size_bytes: int

    @property
    def key(self) -> str:
        return content_key(CHUNKS, self.digest)


def cut(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, cut after each block whose checksum says so."""
    pending, end = bytearray(), _MIN_BYTES
    for piece in pieces:
        pending += piece
        while end <= len(pending):
            if (
                end >= _MAX_BYTES
                or zlib.crc32(pending[end - _BLOCK_BYTES : end]) % _CUT_ONE_IN == 0
            ):
                yield bytes(pending[:end])
                del pending[:end]
                end = _MIN_BYTES
            else:
                end += _BLOCK_BYTES
    if pending:
        yield bytes(pending)


def put_chunk(store: FolderStore, content: bytes) -> Chunk:
    """A copy that is already there is used if it is sound, and replaced if not."""
    chunk = Chunk(digest_of(content), len(content))
    with store.locked():
        present = store.touch(chunk.key)
    if not (present and _unpack(store, chunk) == content):
        store.publish(chunk.key, zstd.compress(content, _ZSTD_LEVEL))
    store.delete(chunk.key + _DAMAGED)
    return chunk


def read_chunk(store: FolderStore, chunk: Chunk) -> bytes:
    content = _unpack(store, chunk)
    if content is not None and digest_of(content) == chunk.digest:
        return content
    with suppress(StorageFailed):
        store.publish(chunk.key + _DAMAGED, b"")
    raise StorageFailed(f"{chunk.key} in the store is damaged or missing")


def seems_sound(store: FolderStore, chunk: Chunk) -> bool:
    """It is there, and no read has found it damaged."""
    return store.stat(chunk.key) is not None and store.stat(chunk.key + _DAMAGED) is None


def _unpack(store: FolderStore, chunk: Chunk) -> bytes | None:
    with suppress(NotFound, zstd.ZstdError):
        return zstd.ZstdDecompressor().decompress(store.read(chunk.key), chunk.size_bytes)
    return None
