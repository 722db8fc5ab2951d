"""Decompresses a stream by what its first bytes say it is."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TYPE_CHECKING

from dsec.errors import InvalidRequest
from dsec.store import zstd
from dsec.units import MIB

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_FORMATS: dict[bytes, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    rb"\x1f\x8b\x08": lambda source: gzip.GzipFile(fileobj=source),
    # A stream may start with a frame that is to be skipped.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.ZstdFile,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
    rb"BZh[1-9]1AY&SY": bz2.BZ2File,
}


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = filter(None, pieces)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target, rest = memoryview(buffer), self._rest or memoryview(next(self._pieces, b""))
        count = min(len(target), len(rest))
        target[:count], self._rest = rest[:count], rest[count:]
        return count


def is_compressed(start: bytes) -> bool:
    return any(re.match(magic, start) for magic in _FORMATS)


def decompress(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """What is not gzip, zstd, xz or bzip2 passes as it is."""
    source = io.BufferedReader(_Pieces(pieces), MIB)
    opener = next(
        (each for magic, each in _FORMATS.items() if re.match(magic, source.peek())), None
    )
    stream = opener(source) if opener else source
    try:
        while piece := stream.read(MIB):
            yield piece
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InvalidRequest(f"the archive is damaged or cut short: {error}") from None
