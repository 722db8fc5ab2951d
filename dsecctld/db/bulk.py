"""Statements that write thousands of rows at a time.

SQLite runs a statement again for each row at little cost. PostgreSQL would spend several times
the work of a row on its way there, so it gets all the rows as one JSON document.
"""

import re
from operator import itemgetter

import msgspec
from sqlalchemy import Column, Connection, LargeBinary, Table, TextClause, text
from sqlalchemy.dialects import postgresql

from dsec.dsecctld.db.database import Values, chunks

# With the backslashes before it, to tell a NUL from the text that spells one.
_NUL = re.compile(r"(?<!\\)((?:\\\\)*)\\u0000")
# A document is cut in two beyond this, since a row may hold megabytes.
_MAX_DOCUMENT_BYTES = 2**25
_POSTGRESQL = postgresql.dialect()  # type: ignore[no-untyped-call]


def upsert(table: Table, columns: str, updated: str) -> TextClause:
    """SQLite and PostgreSQL read this alike, where SQLAlchemy has a construct for each."""
    names = columns.split()
    values = ", ".join(f":{name}" for name in names)
    return text(f"{_into(table, names)} VALUES ({values}) {_on_conflict(table, updated)}")


class Bulk:
    """Of two rows with one key, the later stands."""

    def __init__(self, table: Table, for_each: TextClause, for_all: str) -> None:
        self._key = itemgetter(*table.primary_key.columns.keys())
        self._for_each = for_each
        self._for_all = for_all

    def write(self, connection: Connection, rows: list[Values]) -> None:
        for chunk in chunks(rows):
            if connection.dialect.name == "sqlite":
                connection.execute(self._for_each, chunk)
            else:
                latest = dict(zip(map(self._key, chunk), chunk, strict=True))
                self._write_document(connection, list(latest.values()))

    def _write_document(self, connection: Connection, rows: list[Values]) -> None:
        encoded = msgspec.json.encode(rows)
        if len(encoded) > _MAX_DOCUMENT_BYTES and (half := len(rows) // 2):
            del encoded
            self._write_document(connection, rows[:half])
            self._write_document(connection, rows[half:])
            return
        document = encoded.decode()
        if r"\u0000" in document:
            document = _NUL.sub("\\1\ufffd", document)
        connection.exec_driver_sql(self._for_all, (document,))


def bulk_upsert(table: Table, columns: str, updated: str) -> Bulk:
    names = columns.split()
    values = ", ".join(_value(table.c[name]) for name in names)
    for_all = f"{_into(table, names)} SELECT {values} FROM {_given(table, names)}"
    return Bulk(table, upsert(table, columns, updated), f"{for_all} {_on_conflict(table, updated)}")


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
    return Bulk(table, text(for_each), for_all)


def _into(table: Table, names: list[str]) -> str:
    return f"INSERT INTO {table.name} ({', '.join(names)})"


def _on_conflict(table: Table, updated: str) -> str:
    changes = ", ".join(f"{name} = excluded.{name}" for name in updated.split())
    return f"ON CONFLICT ({', '.join(table.primary_key.columns.keys())}) DO UPDATE SET {changes}"


def _given(table: Table, names: list[str]) -> str:
    def kind(column: Column[object]) -> str:
        return "text" if isinstance(column.type, LargeBinary) else column.type.compile(_POSTGRESQL)

    columns = ", ".join(f"{name} {kind(table.c[name])}" for name in names)
    return f"json_to_recordset(%s::json) AS given ({columns})"


def _value(column: Column[object]) -> str:
    name = f"given.{column.name}"
    return f"decode({name}, 'base64')" if isinstance(column.type, LargeBinary) else name
