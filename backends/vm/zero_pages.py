"""Takes the empty pages out of what QEMU has saved.

It lists each, and checks each on a restore, though new memory is empty anyway. That takes longer
the more memory a guest has, used or not. The format is that of QEMU's `migration/ram.c`.
"""

import re
import struct
from collections.abc import Iterator
from pathlib import Path

_WORD = struct.Struct(">Q")
_PAGE_BYTES = 4096
# A record starts with a word: the offset of a page, and in its low bits what follows.
_ZERO, _DATA, _END, _SAME_BLOCK = 0x02, 0x08, 0x10, 0x20
_GUEST_MEMORY = b"pc.ram"
_START = re.compile(rb"\x01(.{4})\x03ram.{8}", re.DOTALL)
# Bounded, since a match takes memory for each turn.
_EMPTY_RUN = re.compile(rb"(?:.{7}\x22\x00){1,4096}", re.DOTALL)


def drop(path: Path) -> None:
    """For a machine that was halted before it was saved, so each page is listed once. It blocks."""
    state, start, draft = path.read_bytes(), 0, path.with_suffix(".new")
    draft.touch(0o600)
    with draft.open("wb") as kept:
        for first, end in (*_empty_runs(state), (len(state), len(state))):
            kept.write(memoryview(state)[start:first])
            start = end
    draft.replace(path)


def _empty_runs(state: bytes) -> Iterator[tuple[int, int]]:
    """It stops at the first thing that it does not know, so the rest stays as it is."""
    if not (start := _START.search(state, 0, _PAGE_BYTES)):
        return
    # The end of one part of the memory's section, and the start of the next.
    seam = _WORD.pack(_END) + b"\x7e" + start[1] + b"\x02" + start[1]
    at, block = state.find(seam, start.end(), 4 * _PAGE_BYTES), b""
    while 0 <= at <= len(state) - _WORD.size:
        flags = _WORD.unpack_from(state, at)[0] % _PAGE_BYTES
        if state.startswith(seam, at):
            at += len(seam)
            continue
        if (kind := flags & ~_SAME_BLOCK) not in (_ZERO, _DATA):
            return
        at += _WORD.size
        if not flags & _SAME_BLOCK:
            block = state[at + 1 : at + 1 + state[at]]
            at += 1 + len(block)
        at += _PAGE_BYTES if kind == _DATA else 1
        while block == _GUEST_MEMORY and (run := _EMPTY_RUN.match(state, at)):
            yield run.span()
            at = run.end()
