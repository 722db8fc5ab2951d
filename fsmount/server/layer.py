"""One layer that the server shows: where its chunks lie, and how they have been read."""

import os
import time
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import itemgetter

import msgspec

from dsec.fsmount.server.messages import Failure
from dsec.fsmount.server.waits import Waits
from dsec.store.chunks import Chunk
from dsec.store.layers import Descriptor

# A trace is of this much of a layer's life from its first read of data, and of this many chunks.
_TRACE_S, _MAX_TRACE_CHUNKS = 60, 4096
# One chunk is read ahead for every so many that were read in a row, so at most a ninth is wasted.
_RUN_PER_CHUNK_AHEAD, _MAX_CHUNKS_AHEAD = 8, 16
# Within one file, this many are for each.
_AHEAD_IN_FILE = 3
_MAX_RUNS = 64


class Layer:
    def __init__(self, digest: str, descriptor: Descriptor, file: int) -> None:
        self.digest = digest
        self.file = file
        # Nobody can guess it, so a path with a dead server's pid leads to no other file.
        self.name = os.urandom(16).hex()
        self.metadata = descriptor.metadata
        self.chunks = descriptor.chunks
        self._ends = array("Q", accumulate([chunk.size_bytes for chunk in self.chunks]))
        self.size_bytes = self._ends[-1]
        self._large_files = descriptor.files
        self.table_bytes = 0
        self.open_count = 0
        self.wanted_at = time.monotonic()
        self.waits = Waits()
        # Then the kernel reads in its own name, and a failure is that of all who have the layer.
        self.is_on_loop_device = False
        self.failure: Failure | None = None
        # Whether the last start's trace has been looked for, since it was last unmounted.
        self.is_prefetched = False
        self._trace: dict[int, None] = {}
        self._trace_until = 0.0
        self._known_trace: set[int] = set()
        self._has_news = False
        # How many chunks were read in a row up to each of the latest.
        self._runs: dict[int, int] = {}

    def table(self) -> bytes:
        """As `layers.c` reads it."""
        digests = "".join([chunk.digest for chunk in self.chunks]).encode()
        return array("Q", [len(self.chunks)]).tobytes() + self._ends.tobytes() + digests

    def pieces(self, offset: int, size_bytes: int) -> Iterator[tuple[int, slice]]:
        """The index of each chunk that the range lies in, with its part of that."""
        end = min(offset + size_bytes, self.size_bytes)
        if offset < end:
            for index in range(bisect_right(self._ends, offset), bisect_left(self._ends, end) + 1):
                start = self._ends[index] - self.chunks[index].size_bytes
                yield index, slice(max(offset - start, 0), end - start)

    def note_read(self, index: int) -> tuple[Chunk, ...]:
        """Returns the chunks to read ahead."""
        if index < len(self.metadata) or index in self._runs:
            return ()
        now = time.monotonic()
        if not self._trace:
            self._trace_until = now + _TRACE_S
        if now < self._trace_until and len(self._trace) < _MAX_TRACE_CHUNKS:
            self._trace[index] = None
            self._has_news = self._has_news or index not in self._known_trace
        run = self._runs[index] = self._runs.get(index - 1, 0) + 1
        if len(self._runs) > _MAX_RUNS:
            del self._runs[next(iter(self._runs))]
        return self.chunks[index + 1 : index + 1 + min(self._ahead(index, run), _MAX_CHUNKS_AHEAD)]

    def _ahead(self, index: int, run: int) -> int:
        place = bisect_right(self._large_files, index, key=itemgetter(0))
        first, last = self._large_files[place - 1] if place else (0, 0)
        if index >= last:
            return run // _RUN_PER_CHUNK_AHEAD
        # A file that is read from its start is most often read to its end.
        in_file = min(run, index - first + 1)
        return min(_AHEAD_IN_FILE * in_file, last - index) if in_file > 1 or index == first else 0

    def begin_trace(self) -> None:
        """For a new mount, which has no page cache to hide its reads."""
        self.is_prefetched, self._has_news = True, False
        self._trace, self._runs = {}, {}

    def follow_trace(self, trace: bytes) -> list[Chunk]:
        """The chunks that it names. One that makes no sense names none."""
        try:
            indices = msgspec.json.decode(trace, type=list[int])[:_MAX_TRACE_CHUNKS]
        except msgspec.DecodeError:
            return []
        self._known_trace = set(indices)
        return [self.chunks[index] for index in indices if 0 <= index < len(self.chunks)]

    def take_new_trace(self) -> bytes | None:
        """None unless a chunk was read that the store's trace lacks."""
        has_news, self._has_news = self._has_news, False
        if not has_news or self._known_trace.issuperset(self._trace):
            return None
        self._known_trace = set(self._trace)
        return msgspec.json.encode(list(self._trace))


def within(chunks: Sequence[Chunk], most_bytes: int) -> Sequence[Chunk]:
    """As many of the first as fit."""
    totals = list(accumulate(chunk.size_bytes for chunk in chunks))
    return chunks[: bisect_right(totals, most_bytes)]
