"""Which layers a job's tasks start from, as far as placement looks: in 16 bytes a stack."""

from array import array
from collections.abc import Sequence

from dsec.link import mark_of

# The top ones tell stacks apart: toolkits, the workspace, and what an image adds to its base.
_WIDTH = 4

Marks = frozenset[int]
NO_MARKS: Marks = frozenset()


class StackLayers:
    __slots__ = ("_marks",)

    def __init__(self, stack_count: int) -> None:
        self._marks = array("I", [0]) * (_WIDTH * stack_count)

    def note(self, number: int, layers: Sequence[str]) -> None:
        for place, layer in enumerate(layers[-_WIDTH:], number * _WIDTH):
            self._marks[place] = mark_of(layer)

    def of(self, number: int) -> Marks:
        """Empty if it has none, or none has been noted."""
        return frozenset(filter(None, self._marks[number * _WIDTH : (number + 1) * _WIDTH]))
