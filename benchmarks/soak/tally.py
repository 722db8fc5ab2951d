"""Sets each result beside the one that was known beforehand, and counts the differences."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, TypeVar

Fault = Literal["lost", "doubled", "wrong"]
Key = TypeVar("Key")

# All are counted, and so many are described.
_MAX_COMPLAINTS = 100
_MAX_CHARACTERS = 300


class Tally:
    def __init__(self, complain: Callable[[str], None]) -> None:
        self.checked: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self._complain = complain

    def fault(self, fault: Fault, what: str) -> None:
        self.faults[fault] += 1
        if self.faults.total() <= _MAX_COMPLAINTS:
            self._complain(f"{fault}: {what}")

    def check(self, kind: str, what: str, expected: object, found: object) -> None:
        self.checked[kind] += 1
        if found != expected:
            self.fault("wrong", f"{what}: {_short(found)}, not {_short(expected)}")

    def match(
        self,
        kind: str,
        what: str,
        expected: Mapping[Key, object],
        found: Iterable[tuple[Key, object]],
    ) -> None:
        """Each expected key must be found once, with its value, and no other key at all."""
        values = defaultdict(list)
        for key, value in found:
            values[key].append(value)
        for key, value in expected.items():
            if key not in values:
                self.fault("lost", f"{what} {key}")
            elif len(values[key]) > 1:
                self.fault("doubled", f"{what} {key}, {len(values[key])} times")
            else:
                self.check(kind, f"{what} {key}", value, values[key][0])
        for key in values.keys() - expected.keys():
            self.fault("wrong", f"{what} {key}, which nobody asked for")

    def once_each(self, kind: str, what: str, expected: Iterable[str], lines: str) -> None:
        """`lines` is a file to which each piece of work adds its word whenever it runs."""
        self.match(kind, what, dict.fromkeys(expected), ((word, None) for word in lines.split()))


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}..."
