"""The fields of the frames that Python and the agent exchange. `wire.h` is the other side."""

import struct
from collections.abc import Iterable

# Length of the fields, request id, verb or errno, and how many ms the request may wait.
HEADER = struct.Struct("<IIII")

_NUMBER = struct.Struct("<q")
_LENGTH = struct.Struct("<I")
_EMPTY = _LENGTH.pack(0) + b"\0"


class BadFrame(ValueError):
    """The fields are not what the verb promises."""


def pack(*fields: int | str | bytes) -> bytes:
    parts: list[bytes] = []
    for field in fields:
        if isinstance(field, int):
            parts.append(_NUMBER.pack(field))
        elif not field:
            parts.append(_EMPTY)
        else:
            data = field.encode("utf-8", "surrogateescape") if isinstance(field, str) else field
            parts += (_LENGTH.pack(len(data)), data, b"\0")
    return b"".join(parts)


def string_list(strings: Iterable[str]) -> str:
    """Arguments or variables as one field."""
    return "\0".join((*strings, ""))


class Fields:
    """Reads fields in order. They come from inside a sandbox, so every length is checked."""

    __slots__ = ("_at", "_data")

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def number(self) -> int:
        try:
            number: int = _NUMBER.unpack_from(self._data, self._at)[0]
        except struct.error:
            raise BadFrame("a frame ends in the middle of a field") from None
        self._at += _NUMBER.size
        return number

    def count(self) -> int:
        """A number that can't be negative."""
        if (number := self.number()) < 0:
            raise BadFrame("a frame holds a negative count")
        return number

    def data(self) -> bytes:
        start = self._at + _LENGTH.size
        end = start + int.from_bytes(self._data[self._at : start], "little")
        # A NUL follows.
        self._at = end + 1
        if self._at > len(self._data):
            raise BadFrame("a frame ends in the middle of a field")
        return self._data[start:end]

    def text(self) -> str:
        return self.data().decode(errors="surrogateescape")
