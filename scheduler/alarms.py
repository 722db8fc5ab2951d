"""Times at which something is due, with no event to announce it."""

from heapq import heapify, heappop, heappush
from itertools import count
from typing import Generic, TypeVar

Key = TypeVar("Key")


class Alarms(Generic[Key]):
    def __init__(self) -> None:
        self.times: dict[Key, float] = {}
        # It also holds entries that were cleared or set anew since.
        self._heap: list[tuple[float, int, Key]] = []
        self._tiebreak = count()

    def set(self, key: Key, at: float) -> None:
        if self.times.get(key) != at:
            self.times[key] = at
            heappush(self._heap, (at, next(self._tiebreak), key))
        if len(self._heap) > 2 * len(self.times) + 64:
            self._heap = [(at, next(self._tiebreak), key) for key, at in self.times.items()]
            heapify(self._heap)

    def clear(self, key: Key) -> None:
        self.times.pop(key, None)

    def next(self) -> float | None:
        while self._heap and self.times.get(self._heap[0][2]) != self._heap[0][0]:
            heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def pop_due(self, now: float) -> list[Key]:
        due = []
        while (at := self.next()) is not None and at <= now:
            due.append(heappop(self._heap)[2])
            del self.times[due[-1]]
        return due
