"""Prints tables, JSON and CSV in which users' text is only ever text."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import chain, islice
from typing import TypeVar

import msgspec

_Item = TypeVar("_Item")

# Controls, line separators, bidirectional overrides and lone surrogates.
_ACTIVE = "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
# Those of them that a JSON encoder leaves as they are.
_ACTIVE_IN_JSON = "[\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]"
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
# tabulate takes 0.1 ms a row. Longer tables get the same layout from a format string.
_MAX_TABULATED_ROWS = 200
# Bounds the memory of a long listing. A table's columns can widen between batches.
_BATCH_ROWS = 40_000
# One long cell pushes its own row out of line, rather than pad every other row.
_MAX_PADDED_WIDTH = 200


def inert(text: str, keep: str = "") -> str:
    """`text`, with all that a terminal would act on spelt out, but for the characters in `keep`."""
    if text.isprintable():
        return text
    return re.sub(_ACTIVE, lambda found: found[0] if found[0] in keep else _spelt(found[0]), text)


def _spelt(character: str) -> str:
    return character.encode("unicode_escape").decode()


def as_text(value: object) -> str:
    """A value as one cell: nothing for None, local time for a time, and JSON for a structure."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, datetime):
        return value.astimezone().isoformat(timespec="seconds")[:19]
    return msgspec.json.encode(value).decode()


def format_gres(counts: Mapping[str, int], used: Mapping[str, int] | None = None) -> str:
    """As `--gres` takes them, or each as NAME:USED/COUNT."""
    return ",".join(
        f"{name}:{count}" if used is None else f"{name}:{used.get(name, 0)}/{count}"
        for name, count in counts.items()
    )


def print_fields(fields: Mapping[str, object]) -> None:
    """A line for each field that has a value."""
    width = max(map(len, fields)) + 2
    for name, value in fields.items():
        if text := inert(as_text(value)):
            print(f"{name + ':':{width}}{text}")


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, show_headers: bool = True
) -> None:
    titles = [inert(header) for header in headers] if show_headers else []
    cells = ([inert(as_text(value)) for value in row] for row in rows)
    head = list(islice(cells, _MAX_TABULATED_ROWS + 1))
    if len(head) > _MAX_TABULATED_ROWS or any(
        len(cell) > _MAX_PADDED_WIDTH for row in head for cell in row
    ):
        _print_long_table(chain([titles] if titles else [], head, cells), len(headers))
    elif titles or head:
        from tabulate import tabulate  # Slow to load, and JSON needs none of it.

        table = [titles, *head] if titles else head
        print(tabulate(table, tablefmt="plain", disable_numparse=True))


def _print_long_table(rows: Iterable[Sequence[str]], column_count: int) -> None:
    widths = [0] * column_count
    for batch in _batches(rows):
        for at, column in enumerate(zip(*batch, strict=True)):
            widths[at] = min(max(widths[at], *map(len, column)), _MAX_PADDED_WIDTH)
        layout = "  ".join(f"%-{width}s" for width in widths)
        print("\n".join([(layout % tuple(row)).rstrip() for row in batch]))


def print_json(value: object) -> None:
    _write_json(msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n")


def print_json_list(items: Iterable[object]) -> None:
    """One list with an item a line, written as the items arrive."""
    separator = b"[\n"
    for batch in _batches(items, 1000):
        _write_json(separator + b",\n".join(map(msgspec.json.encode, batch)))
        separator = b",\n"
    _write_json(b"\n]\n" if separator == b",\n" else b"[]\n")


def _write_json(data: bytes) -> None:
    if not data.isascii() or b"\x7f" in data:
        escaped = re.sub(_ACTIVE_IN_JSON, lambda found: f"\\u{ord(found[0]):04x}", data.decode())
        data = escaped.encode()
    sys.stdout.flush()
    sys.stdout.buffer.write(data)


def print_csv(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, show_headers: bool = True
) -> None:
    import csv

    writer = csv.writer(sys.stdout, lineterminator="\n")
    # Nothing is printed before the first row is there, so a refused request prints only its error.
    rest = iter(rows)
    first = list(islice(rest, 1))
    table = chain([headers] if show_headers else [], first, rest)
    writer.writerows(map(_csv_cell, row) for row in table)


def _csv_cell(value: object) -> str:
    """A leading quote keeps a spreadsheet from running the cell as a formula."""
    text = inert(as_text(value), keep="\n\t")
    if text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(_NUMBER, text):
        return f"'{text}"
    return text


def _batches(items: Iterable[_Item], size: int = _BATCH_ROWS) -> Iterator[list[_Item]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch
