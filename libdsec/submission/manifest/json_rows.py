"""Rows from JSON, JSON Lines and Python dicts. No value is decoded, so none can change."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping

import msgspec
from msgspec import Raw

from dsec.errors import InvalidRequest

fields_of = msgspec.json.Decoder(dict[str, Raw]).decode

_UNREADABLE = (msgspec.DecodeError, RecursionError)


def read_json_lines(data: bytes, path: str) -> Iterator[tuple[int, bytes]]:
    lines = io.BytesIO(data if b"\n" in data.rstrip() else data.replace(b"\r", b"\n"))
    for number, line in enumerate(lines, start=1):
        # Files that were joined with `cat` keep their byte order marks.
        if not (row := line.removeprefix(codecs.BOM_UTF8).strip()):
            continue
        try:
            fields_of(row)
        except _UNREADABLE as error:
            hint = "; JSON Lines has one object a line, as from `jq -c`" if row == b"{" else ""
            raise InvalidRequest(f"{path} line {number}: {_fault(row, error)[1]}{hint}") from None
        yield number, row


def read_json(data: bytes, path: str) -> Iterator[tuple[int, bytes]]:
    """A list of objects, or one object. JSON Lines under the name of JSON is read too."""
    try:
        document = msgspec.json.decode(data, type=list[Raw] | dict[str, Raw])
    except _UNREADABLE as error:
        if re.match(rb"\s*\{.*\}\s*[\r\n]\s*\{", data):
            yield from read_json_lines(data, path)
            return
        line, cause = _fault(data, error)
        raise InvalidRequest(f"{path} line {line}: {cause}") from None
    if isinstance(document, dict):
        _refuse_wrapper(document, path)
        document = [Raw(data.strip())]
    line, end = 1, 0
    for item in document:
        row = bytes(item)
        start = data.index(row, end)
        line += data.count(b"\n", end, start)
        if not row.startswith(b"{"):
            raise InvalidRequest(f"{path} line {line}: a row must be a JSON object")
        yield line, msgspec.json.format(row, indent=-1)
        line += row.count(b"\n")
        end = start + len(row)


def _refuse_wrapper(fields: dict[str, Raw], path: str) -> None:
    """An object that holds objects could be one row, or many."""
    lists = [key for key, field in fields.items() if re.match(rb"\[\s*\{", bytes(field))]
    if lists:
        query = f".[{json.dumps(lists[0])}][]"
    elif fields and all(bytes(field).startswith(b"{") for field in fields.values()):
        query = ".[]"
    else:
        return
    raise InvalidRequest(
        f"{path} line 1: one object that holds others could be one row or many; "
        f"make it a list, or take its rows with `jq -c '{query}'`"
    )


def _fault(data: bytes, error: Exception) -> tuple[int, str]:
    """The line and the cause. The standard parser is slower, but says more."""
    if isinstance(error, RecursionError):
        return 1, "the JSON is nested too deeply"
    if isinstance(error, msgspec.ValidationError):
        return 1, "a row must be a JSON object"
    text = data.decode()
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as found:
        cause = found.msg.removesuffix(" at").removesuffix(" starting")
        return found.lineno, f"not valid JSON at column {found.colno}: {cause}"
    except RecursionError as found:
        return _fault(data, found)
    # Python's parser takes two things that JSON, and so a task's parser, may not.
    for token in re.finditer(r'"[^"\\]*(?:\\.[^"\\]*)*"|NaN|Infinity', text):
        if not token[0].startswith('"'):
            cause = f"{token[0]} is not valid JSON; write null"
        elif re.search("[\ud800-\udfff]", json.loads(token[0])):
            cause = "a string has half of a surrogate pair, which is not Unicode"
        else:
            continue
        return text.count("\n", 0, token.start()) + 1, cause
    return 1, str(error)


def encode_rows(rows: Iterable[object]) -> Iterator[tuple[int, bytes]]:
    # msgspec would write NaN as null, and so change the value without a word.
    encoder = json.JSONEncoder(
        ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain
    )
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InvalidRequest(f"manifest row {index} is {type(row).__name__}, not a dict")
        try:
            data = encoder.encode(row).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"manifest row {index} can't be JSON: {error}") from None
        yield index, data


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")
