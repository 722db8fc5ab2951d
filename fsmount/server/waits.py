"""When the readers of a layer were waiting for the store, by the wall clock."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_MAX_SPANS = 4096


class Waits:
    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []
        self._count = 0
        self._since = 0.0

    @contextmanager
    def waiting(self) -> Iterator[None]:
        if not self._count:
            self._since = time.time()
        self._count += 1
        try:
            yield
        finally:
            self._count -= 1
            if not self._count:
                self._add(self._since, time.time())

    def spans(self) -> list[tuple[float, float]]:
        return [*self._spans, (self._since, time.time())] if self._count else self._spans

    def _add(self, start: float, end: float) -> None:
        self._spans.append((start, end))
        if len(self._spans) == _MAX_SPANS:
            # The older half is joined in pairs, which keeps how long they were and blurs when.
            old = self._spans[: _MAX_SPANS // 2]
            pairs = zip(old[::2], old[1::2], strict=True)
            self._spans[: len(old)] = [(c - (b - a), d) for (a, b), (c, d) in pairs]


def waited_s(all_waits: Iterable[Waits], start: float, end: float) -> float:
    """For how long between the two times there was any."""
    total_s, reached = 0.0, start
    for first, last in sorted(span for waits in all_waits for span in waits.spans()):
        if (last := min(last, end)) > (first := max(first, reached)):
            total_s, reached = total_s + last - first, last
    return total_s
