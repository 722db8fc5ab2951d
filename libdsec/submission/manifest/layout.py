"""Finds a table's separator and its header, which may stand below a title."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from dsec.errors import InvalidRequest

_SEPARATORS = (",", "\t", ";", "|")
# Enough to see past any title, and to tell a separator from a character in the values.
_SAMPLE_RECORDS = 50
# A header below a title has to look like one. Else a first row could be taken for it.
_COLUMN_NAME = re.compile(r"(?=.*[^\W\d])[\w .:/()\[\]#%&?€$£°'-]{1,80}")
_IDENTIFIER = re.compile(r"[a-z_][a-z0-9_]*")


class Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    @property
    def names(self) -> list[str]:
        """As a header: without the empty cells that a spreadsheet leaves on the right."""
        names = [cell.strip() for cell in self.cells]
        while names and not names[-1]:
            names.pop()
        return names


class Layout(NamedTuple):
    separator: str
    header: Record
    # What stands above the header, without blank rows.
    title: list[Record]
    # The share of the sampled rows that fit the header.
    fit: float

    @property
    def spaced(self) -> bool:
        """Whether the table was typed with a space after each separator."""
        cells = self.header.cells[1:]
        return bool(cells) and all(cell.startswith(" ") for cell in cells)


class BadQuotes(Exception):
    def __init__(self, line: int, cause: csv.Error) -> None:
        super().__init__(str(cause))
        self.line = line


def records(
    stream: io.StringIO, separator: str, *, spaced: bool = False, strict: bool = True
) -> Iterator[Record]:
    stream.seek(0)
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=spaced, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield Record(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadQuotes(line, error) from None


def find_layout(
    stream: io.StringIO, path: str, separator: str | None, usual: str, columns: Collection[str]
) -> Layout | None:
    """`separator` is one that the file declares, and `usual` the one that its name suggests."""
    layouts = {
        candidate: layout
        for candidate in ([separator] if separator else _SEPARATORS)
        if (layout := _layout(stream, candidate, columns))
    }
    found = [layout for layout in layouts.values() if set(columns) <= set(layout.header.names)]
    wide = [layout for layout in found or layouts.values() if len(layout.header.names) > 1]
    if not wide:
        return layouts.get(usual) or next(iter(layouts.values()), None)
    best = max(wide, key=lambda layout: (*_merit(layout), len(layout.header.names)))
    # No name or value has a tab by chance. A comma or a semicolon is another matter.
    rivals = [layout.separator for layout in wide if _merit(layout) == _merit(best)]
    if "\t" in rivals:
        return layouts["\t"]
    if len(rivals) > 1 and best.fit == 1:
        raise InvalidRequest(
            f"{path} line {best.header.line}: both {rivals[0]!r} and {rivals[1]!r} could separate "
            f"the columns; say which with a first line such as sep={rivals[1]}"
        )
    if not columns and _title_could_be_header(best):
        raise InvalidRequest(
            f"{path} line {best.title[0].line} could be a title, or the header of one column; "
            f"leave a blank line below a title, or quote the values that hold {best.separator!r}"
        )
    return best


def _title_could_be_header(layout: Layout) -> bool:
    match layout.title:
        case [Record(line, [cell])] if line + 1 == layout.header.line:
            return _IDENTIFIER.fullmatch(cell) is not None
    return False


def _merit(layout: Layout) -> tuple[float, bool]:
    return layout.fit, not layout.title


def _layout(stream: io.StringIO, separator: str, columns: Collection[str]) -> Layout | None:
    sample: list[Record] = []
    after_blank: set[int] = set()
    with suppress(BadQuotes):
        for record in records(stream, separator, strict=False):
            if not record.filled:
                after_blank.add(len(sample))
                continue
            sample.append(record)
            if len(sample) == _SAMPLE_RECORDS:
                break
    if not sample:
        return None
    at = _header_index(sample, after_blank, columns)
    return Layout(separator, sample[at], sample[:at], _fit(sample, at))


def _fit(sample: list[Record], at: int) -> float:
    width, rows = len(sample[at].names), sample[at + 1 :]
    return sum(len(row.names) <= width <= len(row.cells) for row in rows) / max(len(rows), 1)


def _header_index(sample: list[Record], after_blank: set[int], columns: Collection[str]) -> int:
    if columns:
        for at, record in enumerate(sample):
            if set(columns) <= set(record.names):
                return at
    widest = 0
    for at, record in enumerate(sample):
        is_comment = record.cells[0].startswith("# ")
        # A title is narrower than the table. One of several cells has a blank row below it.
        if at and record.filled > max(widest, 1) and (widest <= 1 or at in after_blank):
            named = all(_COLUMN_NAME.fullmatch(name) for name in record.names if name)
            if named and not is_comment and _fit(sample, at) >= 0.5:
                return at
        if not is_comment:
            # A header whose first cell is empty, as pandas writes one, is no title.
            widest = max(widest, len(record.names))
    return int(widest == 1 and _is_titled_column(sample, after_blank))


def _is_titled_column(sample: list[Record], after_blank: set[int]) -> bool:
    """In a table of one column, a title is several words, set off from a name below it."""
    if len(sample) < 3 or 1 not in after_blank or 2 in after_blank:
        return False
    return " " in sample[0].names[0] and _IDENTIFIER.fullmatch(sample[1].names[0]) is not None
