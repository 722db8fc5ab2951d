"""Rows from CSV and TSV. Every value stays the text that the file has."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator

import msgspec

from dsec.errors import InvalidRequest
from libdsec.submission.manifest.layout import BadQuotes, Layout, Record, find_layout, records

# Excel's way to declare the separator.
_DECLARATION = re.compile(r'"?sep=([^\r\n"])"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_TOTAL = re.compile(r"\s*(Grand )?(Totals?|TOTALS?):?\s*")


def read_table(
    text: str, path: str, suffix: str, columns: Collection[str], warn: Callable[[str], None]
) -> Iterator[tuple[int, bytes]]:
    # The limit is the whole process's, so it is only ever raised: another thread may be reading.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    declared = _DECLARATION.match(text)
    if declared:
        text = text[declared.end() :]
    # Where every line end is CRLF, those inside values were converted with the rest.
    converted = text.count("\n") == text.count("\r\n") > 0
    stream = io.StringIO(text.replace("\r\n", "\n") if converted else text, newline="")
    usual = "\t" if suffix in (".tsv", ".tab") else ","
    layout = find_layout(stream, path, declared[1] if declared else None, usual, columns)
    if layout is None:
        return
    if layout.title:
        warn(f"{path}: taking line {layout.header.line} as the header, and skipping what is above")
    line, fields = 0, dict[str, str]()
    try:
        for line, fields in _rows(stream, path, layout):
            if converted and any("\n" in value for value in fields.values()):
                warn(f"{path} has CRLF line ends throughout, so those inside values become LF too")
                converted = False
            yield line, msgspec.json.encode(fields)
    except BadQuotes as error:
        if "end of data" in str(error):
            cause = "a quote is never closed"
        else:
            cause = 'text follows a closing quote; inside quotes, write a quote as ""'
        raise InvalidRequest(f"{path} line {error.line}: {cause}") from None
    if len(fields) > 1 and _TOTAL.fullmatch(next(iter(fields.values()))):
        warn(f"{path} line {line} looks like a row of totals, and is a task like the others")


def _rows(stream: io.StringIO, path: str, layout: Layout) -> Iterator[tuple[int, dict[str, str]]]:
    names: list[str] = []
    for record in records(stream, layout.separator, spaced=layout.spaced):
        try:
            if record.line == layout.header.line:
                names = _column_names(record)
            elif names and not _is_blank(record, names):
                yield record.line, _fields(record, names)
        except InvalidRequest as error:
            raise InvalidRequest(f"{path} line {record.line}: {error}") from None


def _column_names(header: Record) -> list[str]:
    names = header.names
    if any("\0" in name for name in names):
        raise InvalidRequest("this is binary data, not a header")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InvalidRequest(f"the header has {repeated[0]!r} more than once")
    if all(re.fullmatch(r"[-+]?[0-9.]+", name) for name in names):
        raise InvalidRequest("numbers, where a header should name the columns")
    return names


def _is_blank(record: Record, names: list[str]) -> bool:
    # In a table of one column, `""` is how an empty value is told from a blank row.
    return not any(map(str.strip, record.cells)) and (len(names) > 1 or record.cells != [""])


def _fields(record: Record, names: list[str]) -> dict[str, str]:
    cells = record.cells
    if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
        count = f"{len(cells)} field" + "s" * (len(cells) != 1)
        raise InvalidRequest(f"{count}, but the header has {len(names)}")
    if len(names) > 1 and cells[0].lstrip("\ufeff") == names[0] and record.names[1:] == names[1:]:
        raise InvalidRequest("the header is repeated; remove this line")
    fields = dict(zip(names, cells, strict=False))
    if "" in fields:
        del fields[""]
        for at, (name, cell) in enumerate(zip(names, cells, strict=False)):
            if not name and cell.strip():
                if at:
                    raise InvalidRequest(f"column {at + 1} has a value, but no name in the header")
                fields[""] = cell  # The index that pandas and R write.
    return fields
