"""The columns of `dacct`: a task's own fields, its manifest row's, and its result's keys."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

from dsec.api import TaskInfo
from dsec.commands.selection import parse_words
from dsec.errors import InvalidRequest
from dsec.units import format_duration, format_size

TASK_FIELDS = frozenset(TaskInfo.__struct_fields__) - {"columns"} | {"elapsed_seconds"}
# A prefix says which is meant where a name is in more than one place.
_MANIFEST, _RESULT = "manifest.", "result."
# For a table: a field's title, and how its values are made easy to read.
_READABLE: dict[str, tuple[str, Callable[[Any], str]]] = {
    "elapsed_seconds": ("ELAPSED", format_duration),
    "cpu_seconds": ("CPU_SECONDS", "{:.2f}".format),
    "max_memory_bytes": ("MAX_MEMORY", format_size),
}
_SACCT_FIELDS = {
    "jobid": "id",
    "jobname": "name",
    "account": "project",
    "exitcode": "exit_code",
    "elapsed": "elapsed_seconds",
    "totalcpu": "cpu_seconds",
    "maxrss": "max_memory_bytes",
    "nodelist": "node",
    "submit": "submitted_at",
    "start": "started_at",
    "end": "ended_at",
}


def parse_sacct_fields(texts: Iterable[str]) -> tuple[str, ...]:
    """The task fields that `sacct --format` would name. A `%WIDTH` is dropped."""
    known = _SACCT_FIELDS | {name: name for name in TASK_FIELDS}
    names = [word.partition("%")[0].strip() for word in parse_words(texts)]
    if unknown := [name for name in names if name.lower() not in known]:
        raise InvalidRequest(
            f"there is no field {unknown[0]!r}; --columns takes manifest columns, result keys "
            f"and {', '.join(sorted(TASK_FIELDS))}"
        )
    return tuple(known[name.lower()] for name in names)


class Columns:
    """A bare name is a task's field, else a manifest column, else a key of the result."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(dict.fromkeys(names))
        others = [name for name in self.names if name not in TASK_FIELDS]
        self.from_manifest = tuple(
            name.removeprefix(_MANIFEST) for name in others if not name.startswith(_RESULT)
        )
        self._unseen = set(others)
        self._has_read = False
        # Bare names whose manifest column has hidden a key of a result.
        self.shadowed: set[str] = set()

    @property
    def titles(self) -> list[str]:
        titles = {name: name.upper() for name in TASK_FIELDS}
        titles |= {name: title for name, (title, _) in _READABLE.items()}
        return [titles.get(name, name) for name in self.names]

    @property
    def never_found(self) -> list[str]:
        """The names that none of the tasks read so far had, which may be misspelt."""
        return sorted(self._unseen) if self._has_read else []

    def values(self, task: TaskInfo) -> list[object]:
        self._has_read = True
        return [self._value(task, name) for name in self.names]

    def readable_values(self, task: TaskInfo) -> list[object]:
        return [
            _READABLE[name][1](value) if name in _READABLE and value is not None else value
            for name, value in zip(self.names, self.values(task), strict=True)
        ]

    def _value(self, task: TaskInfo, name: str) -> object:
        if name == "elapsed_seconds":
            if task.started_at is None:
                return None
            elapsed = (task.ended_at or datetime.now(UTC)) - task.started_at
            return round(elapsed.total_seconds(), 3)
        if name in TASK_FIELDS:
            return getattr(task, name)
        value = None
        if not name.startswith(_RESULT):
            value = task.columns.get(name.removeprefix(_MANIFEST))
        if value is not None and isinstance(task.result, dict) and name in task.result:
            self.shadowed.add(name)
        if value is None and isinstance(task.result, dict) and not name.startswith(_MANIFEST):
            value = task.result.get(name.removeprefix(_RESULT))
        if value is not None:
            self._unseen.discard(name)
        return value
