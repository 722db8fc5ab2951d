"""Sets of array indices, kept as runs so that a waiting array costs the same at any size."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Self

from dsec.errors import InvalidRequest, LimitExceeded

# The highest MaxArraySize that Slurm accepts allows this index.
MAX_INDEX = 4_000_000

_PART = re.compile(r"(\d{1,18})(?:-(\d{1,18})(?::(\d{1,18}))?)?", re.ASCII)


class IndexSet:
    """A sorted set of indices. Its text form is Slurm's: `0-9,15,20-40:5`."""

    __slots__ = ("_count", "_edges")

    def __init__(self, indices: Iterable[int] = ()) -> None:
        # Start, stop, start, stop... An index is in the set if an odd number of edges are <= it.
        edges: list[int] = []
        if isinstance(indices, range) and indices.step == 1:
            edges = [indices.start, indices.stop] if indices else []
        else:
            for index in sorted(indices):
                _append_run(edges, index, index + 1)
        self._set(edges)

    def _set(self, edges: list[int]) -> Self:
        self._edges = edges
        self._count = sum(edges[1::2]) - sum(edges[::2])
        return self

    @classmethod
    def parse(cls, text: str) -> Self:
        runs: list[tuple[int, int]] = []
        for part in text.split(",") if text else ():
            match = _PART.fullmatch(part.strip())
            if not match:
                raise InvalidRequest(f"{part!r} is not an index or a range such as 0-99 or 0-99:2")
            first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
            if last < first or step == 0:
                raise InvalidRequest(f"the range {part!r} must count upwards")
            if last > MAX_INDEX:
                raise LimitExceeded(f"index {last} is above the highest allowed, {MAX_INDEX}")
            if step == 1:
                runs.append((first, last + 1))
            elif len(runs) + (last - first) // step > MAX_INDEX // 4:
                raise LimitExceeded(f"ranges with steps may name {MAX_INDEX // 4} indices at most")
            else:
                runs.extend((index, index + 1) for index in range(first, last + 1, step))
        edges: list[int] = []
        for start, stop in sorted(runs):
            _append_run(edges, start, stop)
        return cls()._set(edges)

    def runs(self) -> Iterator[range]:
        return map(range, self._edges[::2], self._edges[1::2])

    @property
    def first(self) -> int:
        return self._edges[0]

    @property
    def last(self) -> int:
        return self._edges[-1] - 1

    def add(self, index: int) -> None:
        if index not in self:
            self._flip(index)
            self._count += 1

    def discard(self, index: int) -> None:
        if index in self:
            self._flip(index)
            self._count -= 1

    def _flip(self, index: int) -> None:
        for edge in (index, index + 1):
            at = bisect_right(self._edges, edge)
            if at and self._edges[at - 1] == edge:
                del self._edges[at - 1]
            else:
                self._edges.insert(at, edge)

    def _combine(self, other: "IndexSet", keep: Callable[[bool, bool], bool]) -> "IndexSet":
        if not (self._count and other._count):
            whole = self if self._count else other
            kept = whole._count and keep(whole is self, whole is other)
            copy = IndexSet.__new__(IndexSet)
            copy._edges, copy._count = (whole._edges[:], whole._count) if kept else ([], 0)
            return copy
        edges: list[int] = []
        for edge in sorted({*self._edges, *other._edges}):
            if keep(edge in self, edge in other) != len(edges) % 2:
                edges.append(edge)
        return IndexSet()._set(edges)

    def __or__(self, other: "IndexSet") -> "IndexSet":
        return self._combine(other, lambda mine, theirs: mine or theirs)

    def __and__(self, other: "IndexSet") -> "IndexSet":
        return self._combine(other, lambda mine, theirs: mine and theirs)

    def __sub__(self, other: "IndexSet") -> "IndexSet":
        return self._combine(other, lambda mine, theirs: mine and not theirs)

    def __contains__(self, index: int) -> bool:
        return bisect_right(self._edges, index) % 2 == 1

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.runs())

    def __len__(self) -> int:
        return self._count

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IndexSet) and self._edges == other._edges

    def __repr__(self) -> str:
        return f"IndexSet.parse({str(self)!r})"

    def __str__(self) -> str:
        runs = list(self.runs())
        if len(runs) > 2 and len(runs) == self._count:
            step = runs[1].start - self.first
            if self._edges[::2] == list(range(self.first, self.last + 1, step)):
                return f"{self.first}-{self.last}:{step}"
        return ",".join(f"{run.start}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)


def _append_run(edges: list[int], start: int, stop: int) -> None:
    if edges and start <= edges[-1]:
        edges[-1] = max(edges[-1], stop)
    else:
        edges += (start, stop)
