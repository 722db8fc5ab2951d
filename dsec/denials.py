"""Counts what a sandbox was refused, in bounded memory. The names come from inside."""

from collections import Counter

from dsec.spec import KEPT_DENIALS, NO_DENIALS, Denials

_MAX_TARGET_LENGTH = 300


class Tally:
    def __init__(self) -> None:
        self.total = 0
        self.targets: dict[str, int] = {}

    def add(self, target: str) -> None:
        self.total += 1
        target = target[:_MAX_TARGET_LENGTH].encode("unicode_escape").decode()
        if target in self.targets or len(self.targets) < KEPT_DENIALS:
            self.targets[target] = self.targets.get(target, 0) + 1


def added(*parts: Denials) -> Denials:
    parts = tuple(part for part in parts if part.connections or part.files)
    if len(parts) < 2:
        return parts[0] if parts else NO_DENIALS
    return Denials(
        connections=sum(part.connections for part in parts),
        files=sum(part.files for part in parts),
        targets=dict(sum((Counter(part.targets) for part in parts), Counter())),
    )
