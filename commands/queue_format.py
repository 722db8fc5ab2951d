"""The fields of a line of `dq`, by the `%` codes of `squeue --format`."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from dsec.api import QueueEntry
from dsec.commands.display import as_text, format_gres, inert
from dsec.commands.selection import STATE_CODES
from dsec.errors import InvalidRequest
from dsec.indices import IndexSet
from dsec.states import State
from dsec.units import format_duration, format_size

# squeue's %p is a fraction of this.
TOP_PRIORITY = 2**32 - 1


class Field(NamedTuple):
    title: str
    read: Callable[[QueueEntry, datetime], object]


def _indices(entry: QueueEntry) -> str:
    if entry.indices is None:
        return "N/A"
    throttled = entry.throttle and entry.task_count > 1
    return f"{entry.indices}%{entry.throttle}" if throttled else entry.indices


def _id(entry: QueueEntry) -> str:
    if entry.indices is None:
        return str(entry.job_id)
    indices = _indices(entry)
    return f"{entry.job_id}_[{indices}]" if entry.task_count > 1 else f"{entry.job_id}_{indices}"


def _used_s(entry: QueueEntry, now: datetime) -> int:
    if entry.started_at is None:
        return 0
    return int((now - entry.started_at).total_seconds() - entry.paused_s)


def _left(entry: QueueEntry, used_s: int) -> str:
    return format_duration(entry.time_limit_s - used_s) if entry.time_limit_s else "UNLIMITED"


def _deadline(entry: QueueEntry) -> datetime | str:
    if entry.started_at and entry.time_limit_s and entry.state is not State.PAUSED:
        return entry.started_at + timedelta(seconds=entry.time_limit_s + entry.paused_s)
    return "N/A"


def _node_or_reason(entry: QueueEntry) -> str | None:
    if entry.state is State.PENDING:
        return f"({entry.reason or 'None'})"
    return f"{entry.node}({entry.reason})" if entry.state is State.PAUSED else entry.node


def _start(entry: QueueEntry, now: datetime) -> datetime | str:
    is_deferred = entry.begin_at and entry.begin_at > now
    return entry.started_at or (entry.begin_at if is_deferred else None) or "N/A"


FIELDS = {
    "i": Field("JOBID", lambda entry, _: _id(entry)),
    "A": Field("JOBID", lambda entry, _: entry.job_id),
    "F": Field("ARRAY_JOB_ID", lambda entry, _: entry.job_id),
    "K": Field("ARRAY_TASK_ID", lambda entry, _: _indices(entry)),
    "j": Field("NAME", lambda entry, _: entry.name),
    "k": Field("COMMENT", lambda entry, _: entry.comment or "(null)"),
    "u": Field("USER", lambda entry, _: entry.user),
    "t": Field("ST", lambda entry, _: STATE_CODES[entry.state]),
    "T": Field("STATE", lambda entry, _: entry.state),
    "r": Field("REASON", lambda entry, _: entry.reason or "None"),
    "R": Field("NODELIST(REASON)", lambda entry, _: _node_or_reason(entry)),
    "N": Field("NODELIST", lambda entry, _: entry.node),
    "B": Field("EXEC_HOST", lambda entry, _: entry.node or "n/a"),
    "P": Field("PARTITION", lambda entry, _: entry.partition),
    "a": Field("ACCOUNT", lambda entry, _: entry.project),
    "q": Field("QOS", lambda entry, _: entry.qos),
    "Q": Field("PRIORITY", lambda entry, _: entry.priority),
    "p": Field("PRIORITY", lambda entry, _: f"{entry.priority / TOP_PRIORITY:.14f}"),
    "E": Field("DEPENDENCY", lambda entry, _: entry.dependency or "(null)"),
    "f": Field("FEATURES", lambda entry, _: entry.constraint or "(null)"),
    "b": Field("TRES_PER_NODE", lambda entry, _: format_gres(entry.gres) or "N/A"),
    "D": Field("NODES", lambda entry, _: 1),
    "c": Field("MIN_CPUS", lambda entry, _: f"{entry.cpu_millis / 1000:g}"),
    "C": Field("CPUS", lambda entry, _: f"{entry.cpu_millis / 1000:g}"),
    "m": Field("MIN_MEMORY", lambda entry, _: format_size(entry.memory_bytes)),
    "y": Field("NICE", lambda entry, _: entry.nice),
    "M": Field("TIME", lambda entry, now: format_duration(_used_s(entry, now))),
    "l": Field("TIME_LIMIT", lambda entry, _: _left(entry, 0)),
    "L": Field("TIME_LEFT", lambda entry, now: _left(entry, _used_s(entry, now))),
    "V": Field("SUBMIT_TIME", lambda entry, _: entry.submitted_at),
    "S": Field("START_TIME", _start),
    "e": Field("END_TIME", lambda entry, _: _deadline(entry)),
}


def queue_rows(
    entries: Iterable[QueueEntry], codes: Sequence[str], now: datetime, *, unfold: bool
) -> Iterator[list[str]]:
    """A row of cells for each entry; or, to `unfold`, for each of its tasks."""
    for entry in entries:
        cells = [inert(as_text(FIELDS[code].read(entry, now))) for code in codes]
        if not unfold or entry.indices is None:
            yield cells
            continue
        # Only the id and the index differ between the tasks of one entry.
        prefixes = {"i": f"{entry.job_id}_", "K": ""}
        varying = [(at, prefixes[code]) for at, code in enumerate(codes) if code in prefixes]
        for index in IndexSet.parse(entry.indices):
            for at, prefix in varying:
                cells[at] = f"{prefix}{index}"
            yield cells.copy()


class LineFormat:
    """Text with fields written `%[[.]WIDTH]CODE`. A width pads and cuts; a dot aligns right."""

    def __init__(self, text: str) -> None:
        self.codes: list[str] = []
        if text == "%all":
            text = "|".join(f"%{code}" for code in FIELDS)
        self._layout = re.sub(r"%%|%(\.?)([0-9]{0,4})(.?)", self._add_field, text, flags=re.DOTALL)

    def _add_field(self, field: re.Match[str]) -> str:
        if field[0] == "%%":
            return "%%"
        dot, width, code = field.groups()
        if code not in FIELDS:
            known = " ".join(f"%{code}" for code in FIELDS)
            raise InvalidRequest(f"{field[0]!r} is not a field; choose from {known}")
        self.codes.append(code)
        size = int(width or 0)
        return f"%{'' if dot else '-'}{size}.{size}s" if size else "%s"

    def line(self, cells: Iterable[str]) -> str:
        return self._layout % tuple(cells) + "\n"
