"""Statements that write thousands of rows at a time.

SQLite runs a statement again for each row at little cost. PostgreSQL would spend several times
the work of a row on its way there, so it gets them all at once, as an array for each column.
"""

from operator import itemgetter
from typing import Any

import msgspec
from sqlalchemy import Column, Connection, LargeBinary, Table, TextClause, text
from sqlalchemy.dialects import postgresql

from dsec.dsecctld.db.database import Values, chunks
from dsec.units import MIB

# Rows are cut in two halves beyond this, since one may hold megabytes.
_MAX_STATEMENT_BYTES = 32 * MIB
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"'})
_POSTGRESQL = postgresql.dialect()  # type: ignore[no-untyped-call]


def upsert(table: Table, columns: str, updated: str) -> TextClause:
    """SQLite and PostgreSQL read this alike, where SQLAlchemy has a construct for each."""
    names = columns.split()
    values = ", ".join(f":{name}" for name in names)
    return text(f"{_into(table, names)} VALUES ({values}) {_on_conflict(table, updated)}")


class Bulk:
    """Of two rows with one key, the later stands."""

    def __init__(self, table: Table, names: list[str], for_each: TextClause, for_all: str) -> None:
        self._key = itemgetter(*table.primary_key.columns.keys())
        self._columns = [itemgetter(name) for name in names]
        self._for_each = for_each
        self._for_all = for_all

    def write(self, connection: Connection, rows: list[Values]) -> None:
        for chunk in chunks(rows):
            if connection.dialect.name == "sqlite":
                connection.execute(self._for_each, chunk)
            else:
                latest = dict(zip(map(self._key, chunk), chunk, strict=True))
                self._write_arrays(connection, list(latest.values()))

    def _write_arrays(self, connection: Connection, rows: list[Values]) -> None:
        arrays = tuple(_array(list(map(column, rows))) for column in self._columns)
        if sum(map(len, arrays)) > _MAX_STATEMENT_BYTES and (half := len(rows) // 2):
            del arrays
            self._write_arrays(connection, rows[:half])
            self._write_arrays(connection, rows[half:])
        else:
            connection.exec_driver_sql(self._for_all, arrays)


def _array(values: list[Any]) -> str:
    """A list in JSON is spelt as PostgreSQL spells an array, unless it has text to escape."""
    inside = msgspec.json.encode(values)[1:-1].decode()
    if "\\" in inside:
        inside = ",".join("null" if v is None else f'"{v.translate(_ESCAPES)}"' for v in values)
    return f"{{{inside}}}"


def bulk_upsert(table: Table, columns: str, updated: str) -> Bulk:
    names = columns.split()
    values = ", ".join(_value(table.c[name]) for name in names)
    for_all = f"{_into(table, names)} SELECT {values} FROM {_given(table, names)}"
    for_all += f" {_on_conflict(table, updated)}"
    return Bulk(table, names, upsert(table, columns, updated), for_all)


def bulk_update(table: Table, updated: str) -> Bulk:
    """Each row has the table's key beside these columns."""
    names, key = updated.split(), table.primary_key.columns.keys()
    for_each = (
        f"UPDATE {table.name} SET {', '.join(f'{name} = :{name}' for name in names)}"
        f" WHERE {' AND '.join(f'{name} = :{name}' for name in key)}"
    )
    for_all = (
        f"UPDATE {table.name} SET {', '.join(f'{n} = {_value(table.c[n])}' for n in names)}"
        f" FROM {_given(table, [*key, *names])}"
        f" WHERE {' AND '.join(f'{table.name}.{name} = given.{name}' for name in key)}"
    )
    return Bulk(table, [*key, *names], text(for_each), for_all)


def _into(table: Table, names: list[str]) -> str:
    return f"INSERT INTO {table.name} ({', '.join(names)})"


def _on_conflict(table: Table, updated: str) -> str:
    changes = ", ".join(f"{name} = excluded.{name}" for name in updated.split())
    return f"ON CONFLICT ({', '.join(table.primary_key.columns.keys())}) DO UPDATE SET {changes}"


def _given(table: Table, names: list[str]) -> str:
    def kind(column: Column[object]) -> str:
        return "text" if isinstance(column.type, LargeBinary) else column.type.compile(_POSTGRESQL)

    arrays = ", ".join(f"%s::{kind(table.c[name])}[]" for name in names)
    return f"unnest({arrays}) AS given ({', '.join(names)})"


def _value(column: Column[object]) -> str:
    name = f"given.{column.name}"
    return f"decode({name}, 'base64')" if isinstance(column.type, LargeBinary) else name
