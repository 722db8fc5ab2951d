"""Picks the rows that become tasks, and gives each what `{column}` asks for."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping

import msgspec
from msgspec import Raw

from dsec.errors import InvalidRequest, LimitExceeded
from dsec.indices import MAX_INDEX, IndexSet
from dsec.spec import Row
from dsec.units import format_size
from libdsec.submission import values
from libdsec.submission.manifest.json_rows import encode_rows, fields_of
from libdsec.submission.manifest.source import MAX_MANIFEST_BYTES, read_file
from libdsec.submission.settings import Setting
from libdsec.submission.stack import COLUMN, StackOptions

_MAX_LISTED_COLUMNS = 20


def manifest_rows(
    source: object,
    indices: IndexSet | None,
    input_columns: Collection[str],
    templates: Mapping[str, Setting],
    warn: Callable[[str], None],
    stack: StackOptions | None = None,
) -> list[Row]:
    """The rows at `indices`, or all. `templates` holds `mem` and `time`, if they name columns."""
    columns = [*input_columns, *(stack.columns if stack else ())]
    for template in templates.values():
        columns += COLUMN.findall(str(template.value))
    if isinstance(source, str | os.PathLike):
        name = values.os_text(source)
        numbered, place = read_file(name, columns, warn), f"{name} line"
    elif isinstance(source, Iterable) and not isinstance(source, Mapping | bytes):
        name = "the manifest"
        numbered, place = encode_rows(source), "manifest row"
    else:
        raise InvalidRequest(
            f"a manifest is a path or a list of dicts, not {type(source).__name__}"
        )

    rows = []
    count = size_bytes = 0
    for count, (number, data) in enumerate(numbered, start=1):
        if count > MAX_INDEX + 1:
            raise LimitExceeded(f"{name} has more than {MAX_INDEX + 1:,} rows")
        if indices is not None and count - 1 not in indices:
            continue
        # A table repeats its header in every row, so its rows can far outgrow its file.
        if (size_bytes := size_bytes + len(data)) > MAX_MANIFEST_BYTES:
            raise LimitExceeded(f"the rows of {name} are over {format_size(MAX_MANIFEST_BYTES)}")
        try:
            rows.append(_row(data, columns, templates, stack) if columns else Row(data=Raw(data)))
        except InvalidRequest as error:
            raise InvalidRequest(f"{place} {number}: {error}") from None
    if not count:
        raise InvalidRequest(f"{name} has no rows")
    if indices is not None and indices.last >= count:
        raise InvalidRequest(f"--array names row {indices.last}, but {name} has 0 to {count - 1}")
    return rows


def _row(
    data: bytes, columns: list[str], templates: Mapping[str, Setting], stack: StackOptions | None
) -> Row:
    fields = fields_of(data)
    for column in columns:
        if column not in fields:
            present = ", ".join(map(repr, list(fields)[:_MAX_LISTED_COLUMNS])) or "none"
            raise InvalidRequest(f"there is no column {column!r}; the row has {present}")
    row = Row(
        data=Raw(data),
        memory_bytes=_limit(templates.get("mem"), fields, values.memory_bytes),
        time_limit_s=_limit(templates.get("time"), fields, values.time_limit_s),
    )
    return stack.for_row(row, fields) if stack else row


def _limit(
    template: Setting | None, fields: dict[str, Raw], parse: Callable[[str], int]
) -> int | None:
    if template is None:
        return None
    try:
        return parse(COLUMN.sub(lambda found: _text(fields[found[1]]), str(template.value)))
    except InvalidRequest as error:
        raise InvalidRequest(f"--{template.key} {template.value}: {error}") from None


def _text(field: Raw) -> str:
    data = bytes(field)
    string = msgspec.json.decode(data, type=str) if data.startswith(b'"') else data.decode()
    # pandas writes the whole numbers of some columns as 10.0.
    return string.strip().removesuffix(".0")
