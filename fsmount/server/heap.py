"""Has glibc reuse the memory of one chunk for the next. Other C libraries are left as they are.

Left alone it maps and faults in fresh pages for each, which costs as much as decompressing it.
"""

import ctypes

from dsec.units import MIB

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_libc = ctypes.CDLL(None)


def keep_freed_memory() -> None:
    """Before any thread starts."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_ARENA_MAX, 1)
        _libc.mallopt(_MMAP_THRESHOLD, 4 * MIB)
        _libc.mallopt(_TRIM_THRESHOLD, 32 * MIB)


def return_freed_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
