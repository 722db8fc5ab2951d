"""The ids of jobs, tasks and attempts, and the ways that users write them."""

import re
from typing import NamedTuple

from dsec.errors import InvalidRequest
from dsec.indices import IndexSet

_SELECTOR = re.compile(r"(\d{1,15})(?:_(?:(\d+)|\[([^\]%]+)(?:%\d+)?\]|\*))?", re.ASCII)
_SEPARATOR = re.compile(r"[,\s]+(?![^\[\]]*\])")


class AttemptId(NamedTuple):
    """One sandbox. A job without an array has the one task 0. `number` counts from 1."""

    job_id: int
    task_index: int
    number: int

    def __str__(self) -> str:
        return f"{self.job_id}_{self.task_index}.{self.number}"


class Selector(NamedTuple):
    """Some tasks of a job, or all of them where `indices` is None."""

    job_id: int
    indices: IndexSet | None


def task_id(job_id: int, index: int | None) -> str:
    return str(job_id) if index is None else f"{job_id}_{index}"


def parse_selectors(text: str) -> list[Selector]:
    """Read `12`, `12_3` and `12_[3-9]`, alone or separated by commas or spaces."""
    selectors = []
    for word in _SEPARATOR.split(text.strip().strip(",")):
        match = _SELECTOR.fullmatch(word)
        if not match:
            raise InvalidRequest(f"{word!r} is not an id; write it like 12, 12_3 or 12_[3-9]")
        indices = match[2] or match[3]
        selectors.append(Selector(int(match[1]), IndexSet.parse(indices) if indices else None))
    return selectors
