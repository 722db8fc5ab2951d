"""Copies a database into an empty one, of either kind. A backup's is always a file of SQLite."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sqlalchemy import Connection, Table, inspect, text
from sqlalchemy.exc import DBAPIError

from dsec.config import DatabaseConfig
from dsec.dsecctld.db import migrations, tables
from dsec.dsecctld.db.database import STREAMED, Values, cause_of
from dsec.dsecctld.db.opening import require_psycopg
from dsec.dsecctld.db.serials import highest_id_ever, set_highest_id
from dsec.dsecctld.db.sqlite import sqlite_engine
from dsec.errors import Conflict, StorageFailed
from dsec.home import Home
from dsec.units import MIB

# A statement ends with the row that takes it past one of these.
_BATCH_ROWS = 2000
_BATCH_BYTES = 8 * MIB


@contextmanager
def in_file(path: Path) -> Iterator[Connection]:
    """One transaction, which sees one state while a controller goes on writing."""
    with _explained(str(path)), sqlite_engine(path).begin() as connection:
        connection.exec_driver_sql("BEGIN")
        yield connection


@contextmanager
def in_database(home: Home, config: DatabaseConfig, *, reads: bool) -> Iterator[Connection]:
    """The same for a cluster's own. Unless it only `reads`, no controller may be using that."""
    if not config.url:
        with in_file(home.database) as connection:
            yield connection
        return
    require_psycopg()
    from dsec.dsecctld.db.postgres import TRY_LOCK
    from dsec.dsecctld.db.sessions import Sessions

    sessions = Sessions(home, config)
    try:
        with (
            _explained(config.location),
            closing(sessions.open("dsec copy", reads=reads)) as connection,
            connection.begin(),
        ):
            if not (reads or connection.scalar(TRY_LOCK)):
                raise Conflict(f"a controller is using {config.location}; name an empty database")
            yield connection
    finally:
        sessions.sever()


def check_empty(connection: Connection, location: str) -> None:
    if found := inspect(connection).get_table_names():
        raise Conflict(f"{location} has tables, such as {min(found)}; name an empty database")


def copy_all(source: Connection, target: Connection) -> int:
    """Returns how many rows there were."""
    if not inspect(source).has_table("alembic_version"):
        raise Conflict("no controller has used this cluster's database yet")
    if source.scalar(text("SELECT version_num FROM alembic_version")) != migrations.HEAD:
        raise Conflict("the database is another release's; start this release's controller once")
    migrations.upgrade(target)
    row_count = 0
    for table in tables.metadata.sorted_tables:
        for rows in _batches(source, table):
            target.execute(table.insert(), rows)
            row_count += len(rows)
        if table.dialect_kwargs.get("sqlite_autoincrement"):
            set_highest_id(target, table, highest_id_ever(source, table))
    return row_count


def _batches(connection: Connection, table: Table) -> Iterator[list[Values]]:
    rows: list[Values] = []
    size_bytes = 0
    with connection.execute(table.select(), execution_options=STREAMED) as found:
        names = list(found.keys())
        for row in found:
            rows.append(dict(zip(names, row, strict=True)))
            size_bytes += sum(len(value) for value in row if isinstance(value, bytes))
            if len(rows) == _BATCH_ROWS or size_bytes >= _BATCH_BYTES:
                yield rows
                rows, size_bytes = [], 0
    if rows:
        yield rows


@contextmanager
def _explained(location: str) -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        raise StorageFailed(f"can't use the database {location}: {cause_of(error)}") from None
