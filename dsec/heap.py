"""Tunes glibc's allocator for programs that live long. Other C libraries are left as they are."""

import ctypes

from dsec.units import MIB

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")


def use_one_arena() -> None:
    """Before any thread starts. Else each keeps a heap as large as the most that it ever held."""
    if _IS_GLIBC:
        _libc.mallopt(_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """Else each chunk is given fresh pages, and their faults cost as much as decompressing it."""
    if _IS_GLIBC:
        _libc.mallopt(_MMAP_THRESHOLD, 4 * MIB)
        _libc.mallopt(_TRIM_THRESHOLD, 32 * MIB)


def return_freed_memory() -> None:
    if _IS_GLIBC:
        _libc.malloc_trim(0)
