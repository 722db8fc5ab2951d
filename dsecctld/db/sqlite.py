"""The database as a file in the cluster's folder. The controller's pid file keeps others out."""

import sqlite3
from collections.abc import Awaitable, Callable
from pathlib import Path

from sqlalchemy import Connection, Engine, NullPool, create_engine
from sqlalchemy.exc import DatabaseError

from dsec.dsecctld.db.database import Database, T, Verb, Work
from dsec.dsecctld.db.epochs import begin_epoch, new_cluster_id
from dsec.units import MIB

_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "foreign_keys = ON",
    # So that reads need no room on any disk.
    "temp_store = MEMORY",
    f"journal_size_limit = {16 * MIB}",
)


class Sqlite(Database):
    _is_near = True

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.location = str(path)
        self._engine = sqlite_engine(path)

    async def take_over(self, stand_by: Callable[[], Awaitable[None]]) -> None:
        await self.write(lambda connection: begin_epoch(connection, new_cluster_id()))
        self.has_led = True

    def _connect(self, verb: Verb) -> Connection:
        return self._engine.connect()

    def _transact(self, connection: Connection, verb: Verb, work: Work[T]) -> T:
        try:
            with connection.begin():
                # By itself the driver would begin only before a change to rows.
                connection.exec_driver_sql("BEGIN")
                return work(connection)
        except DatabaseError:
            # SQLite may leave a transaction open when its commit fails.
            connection.connection.rollback()
            raise


def sqlite_engine(path: Path) -> Engine:
    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")
        return connection

    return create_engine("sqlite://", creator=connect, poolclass=NullPool)
