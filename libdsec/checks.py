"""Checks a caller's arguments before they are sent, so that the error names the argument."""

import math
import os
from collections.abc import Mapping
from numbers import Real

from dsec.errors import InvalidRequest

StrPath = str | os.PathLike[str]
Data = bytes | bytearray | memoryview | str

_MAX_KEY_LENGTH = 256
_MAX_PATH_BYTES = 4095
# The longest time that the wire carries, some thirty years.
_FOREVER_S = 10**9


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"{what} must be a str, not {type(value).__name__}")
    if "\0" in value:
        raise InvalidRequest(f"{what} holds a NUL character, which no program can be given")
    if not value.isascii():
        _utf8(what, value)
    return value


def data(what: str, value: object) -> bytes:
    if isinstance(value, str):
        return _utf8(what, value)
    if not isinstance(value, bytes | bytearray | memoryview):
        raise InvalidRequest(f"{what} must be bytes or a str, not {type(value).__name__}")
    return bytes(value)


def _utf8(what: str, value: str) -> bytes:
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{what} has a lone surrogate at position {error.start}") from None


def word(what: str, value: object) -> str:
    """Text that may not be empty. A path object counts as its text."""
    checked = text(what, os.fspath(value) if isinstance(value, os.PathLike) else value)
    if not checked:
        raise InvalidRequest(f"{what} is empty")
    return checked


def path(what: str, value: object) -> bytes:
    if not isinstance(value, str | bytes | os.PathLike):
        raise InvalidRequest(f"{what} must be a path, not {type(value).__name__}")
    try:
        encoded = os.fsencode(value)
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{what} has a lone surrogate at position {error.start}") from None
    if not 0 < len(encoded) <= _MAX_PATH_BYTES or b"\0" in encoded:
        raise InvalidRequest(f"{what} must be a path of 1 to {_MAX_PATH_BYTES} bytes, with no NUL")
    return encoded


def pairs(what: str, value: object) -> dict[str, str]:
    """Variables or labels."""
    if not isinstance(value, Mapping):
        raise InvalidRequest(f"{what} must be a dict, not {type(value).__name__}")
    for name in value:
        if "=" in word(f"a name in {what}", name):
            raise InvalidRequest(f"the name {name!r} in {what} holds an =")
    return {name: text(f"{what}[{name!r}]", item) for name, item in value.items()}


def user(what: str, value: object) -> str:
    return word(what, str(value) if type(value) is int else value)


def switch(what: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidRequest(f"{what} must be True or False, not {value!r}")
    return value


def number(what: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise InvalidRequest(f"{what} must be a number from {low:,} to {high:,}, not {value!r}")
    return float(value)


def integer(what: str, value: object, low: int, high: int) -> int:
    if not number(what, value, low, high).is_integer():
        raise InvalidRequest(f"{what} must be a whole number, not {value!r}")
    return int(value)  # type: ignore[call-overload,no-any-return]


def timeout_s(value: object) -> float | None:
    if value is None or value == math.inf:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise InvalidRequest(f"timeout must be a positive number of seconds or None, not {value!r}")
    return min(float(value), _FOREVER_S)


def key(value: object) -> str:
    if len(checked := word("key", value)) > _MAX_KEY_LENGTH:
        raise InvalidRequest(f"key is longer than {_MAX_KEY_LENGTH} characters")
    return checked


def key_or_random(value: object) -> str:
    return os.urandom(12).hex() if value is None else key(value)
