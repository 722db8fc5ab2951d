"""Runs functions against the database, each in one transaction, in threads of its own."""

import asyncio
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import Connection, NullPool, Row, Table, create_engine, text
from sqlalchemy.exc import DatabaseError, IntegrityError, ProgrammingError

from dsec.errors import StorageFailed
from dsec.units import MIB

T = TypeVar("T")
Work = Callable[[Connection], T]
AnyRow = Row[*tuple[Any, ...]]

_READERS = 4
# Well below the number of parameters that one statement may have.
_CHUNK_ITEMS = 2000
_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "foreign_keys = ON",
    # So that reads need no room on any disk.
    "temp_store = MEMORY",
    f"journal_size_limit = {16 * MIB}",
)


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._engine = create_engine("sqlite://", creator=self._connect, poolclass=NullPool)
        self._writer = ThreadPoolExecutor(1, "writer")
        self._readers = ThreadPoolExecutor(_READERS, "reader")
        self._dispatcher = ThreadPoolExecutor(1, "dispatcher")
        self._local = threading.local()
        self._connections: list[Connection] = []

    async def write(self, work: Work[T]) -> T:
        """On return it is on disk. After `StorageFailed` nothing of it is."""
        return await self._run(self._writer, "write", work)

    async def read(self, work: Work[T], *, brief: bool = False) -> T:
        """`work` sees one state of the database throughout.

        `brief` work looks up a few rows by key. That takes less than the way to a thread and
        back, and never waits for the writer, so it is done on the spot.
        """
        return await self._run(None if brief else self._readers, "read", work)

    async def read_for_node(self, work: Work[T]) -> T:
        """A read that never waits behind those of clients."""
        return await self._run(self._dispatcher, "read", work)

    def close(self) -> None:
        for threads in (self._writer, self._readers, self._dispatcher):
            threads.shutdown(cancel_futures=True)
        for connection in self._connections:
            connection.close()

    async def _run(self, threads: ThreadPoolExecutor | None, verb: str, work: Work[T]) -> T:
        try:
            if threads is None:
                return self._transact(work)
            return await asyncio.get_running_loop().run_in_executor(threads, self._transact, work)
        except (IntegrityError, ProgrammingError):
            raise  # A fault of ours, which no retry would mend.
        except DatabaseError as error:
            raise StorageFailed(f"can't {verb} the database {self._path}: {error.orig}") from error

    def _transact(self, work: Work[T]) -> T:
        if not hasattr(self._local, "connection"):
            self._local.connection = self._engine.connect()
            self._connections.append(self._local.connection)
        connection: Connection = self._local.connection
        try:
            with connection.begin():
                # By itself the driver would begin only before a change to rows.
                connection.exec_driver_sql("BEGIN")
                return work(connection)
        except DatabaseError:
            # SQLite may leave a transaction open when its commit fails.
            connection.connection.rollback()
            raise

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")
        return connection


def highest_id_ever(connection: Connection, table: Table) -> int:
    """Rows that have been deleted count too."""
    query = text("SELECT seq FROM sqlite_sequence WHERE name = :name")
    return connection.scalar(query, {"name": table.name}) or 0


def chunks(items: Iterable[T]) -> Iterator[list[T]]:
    """Pieces that suit one statement, so that a million rows are never in memory at once."""
    iterator = iter(items)
    while chunk := list(islice(iterator, _CHUNK_ITEMS)):
        yield chunk
