"""Remembers the digest of each folder's tar, so that an unchanged folder is not read again.

It is only a cache, in the user's cache folder: whatever fails here costs a reading, and no more.
"""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from dsec import __version__
from dsec.stacks import Digest

# In each of 256 subfolders, which makes room for over 100,000 folders.
_MAX_ENTRIES = 512
# A file may change again within one tick of its filesystem's clock, and keep its times.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000


class _Entry(msgspec.Struct):
    version: str
    fingerprint: str
    digest: Digest
    size_bytes: int


def recall(folder: str, fingerprint: str) -> tuple[str, int] | None:
    """The tar's digest and size."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        entry = msgspec.json.decode(_place(folder).read_bytes(), type=_Entry)
        if (entry.version, entry.fingerprint) == (__version__, fingerprint):
            return entry.digest, entry.size_bytes
    return None


def is_settled(last_change_ns: int) -> bool:
    """Whether any change from now on will show in the folder's times. Ask before reading it."""
    tick_ns = _TICK_NS if last_change_ns % 10**9 else _COARSE_TICK_NS
    return time.time_ns() - last_change_ns > tick_ns


def remember(folder: str, fingerprint: str, digest: str, size_bytes: int) -> None:
    place = _place(folder)
    draft = place.with_suffix(f".{os.urandom(4).hex()}")
    with suppress(OSError):
        place.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.encode(_Entry(__version__, fingerprint, digest, size_bytes)))
        draft.replace(place)
        if len(entries := list(place.parent.iterdir())) > _MAX_ENTRIES:
            min(entries, key=os.path.getmtime).unlink()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dsec/folders")


def _place(folder: str) -> Path:
    name = hashlib.sha256(os.fsencode(folder)).hexdigest()
    return cache_folder() / name[:2] / name[2:]
