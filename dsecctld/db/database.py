"""Runs functions against the database, each in one transaction, in threads of its own."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, Literal, TypeVar

from sqlalchemy import Connection, Row
from sqlalchemy.exc import DBAPIError, IntegrityError, ProgrammingError

from dsec.errors import StorageFailed

T = TypeVar("T")
Work = Callable[[Connection], T]
AnyRow = Row[*tuple[Any, ...]]
Values = dict[str, Any]
Verb = Literal["read", "write"]

# Options for a query whose rows are large or countless. PostgreSQL would send them all at once.
STREAMED: dict[str, Any] = {"stream_results": True, "max_row_buffer": 200}

_READERS = 4
# Well below the number of parameters that one statement may have.
_CHUNK_ITEMS = 2000


class Database(ABC):
    """One controller's use of it, from `take_over` until `close`."""

    # For messages. It holds no secret.
    location: str
    # Whether looking up a few rows takes less than the way to a thread and back.
    _is_near: bool

    def __init__(self) -> None:
        self._writer = ThreadPoolExecutor(1, "writer")
        self._readers = ThreadPoolExecutor(_READERS, "reader")
        self._dispatcher = ThreadPoolExecutor(1, "dispatcher")
        self._local = threading.local()
        self._connections: list[Connection] = []
        self.has_led = False
        # Gets the reason, once this controller may no longer be the only one.
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @abstractmethod
    async def take_over(self, stand_by: Callable[[], Awaitable[None]]) -> None:
        """Begin a new epoch, once no other controller serves. If one does, `stand_by` runs."""

    @abstractmethod
    def _connect(self, verb: Verb) -> Connection: ...

    @abstractmethod
    def _transact(self, connection: Connection, verb: Verb, work: Work[T]) -> T: ...

    def is_held(self) -> bool:
        """Whether no other controller can have taken over. Any thread may ask."""
        return True

    async def write(self, work: Work[T]) -> T:
        """On return it is on disk. After `StorageFailed` nothing of it is.

        Where neither is known, the caller is cancelled, as if the controller had been killed.
        """
        return await self._run(self._writer, "write", work)

    async def read(self, work: Work[T], *, brief: bool = False) -> T:
        """`work` sees one state of the database throughout.

        `brief` work looks up a few rows by key. It never waits for the writer, so where the
        database is in this process it is done on the spot.
        """
        return await self._run(None if brief and self._is_near else self._readers, "read", work)

    async def read_for_node(self, work: Work[T]) -> T:
        """A read that never waits behind those of clients."""
        return await self._run(self._dispatcher, "read", work)

    def close(self) -> None:
        for threads in (self._writer, self._readers, self._dispatcher):
            threads.shutdown(cancel_futures=True)
        for connection in self._connections:
            connection.close()

    async def _run(self, threads: ThreadPoolExecutor | None, verb: Verb, work: Work[T]) -> T:
        try:
            if threads is None:
                return self._in_this_thread(verb, work)
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(threads, self._in_this_thread, verb, work)
        except (IntegrityError, ProgrammingError):
            raise  # A fault of ours, which no retry would mend.
        except DBAPIError as error:
            raise self._failure(verb, error) from error

    def _failure(self, verb: str, error: DBAPIError) -> StorageFailed:
        return StorageFailed(f"can't {verb} the database {self.location}: {cause_of(error)}")

    def _in_this_thread(self, verb: Verb, work: Work[T]) -> T:
        if not hasattr(self._local, "connection"):
            self._local.connection = self._connect(verb)
            self._connections.append(self._local.connection)
        return self._transact(self._local.connection, verb, work)


def cause_of(error: DBAPIError) -> str:
    """The driver's first line. The others may quote rows."""
    return str(error.orig).strip().partition("\n")[0]


def chunks(items: Iterable[T]) -> Iterator[list[T]]:
    """Pieces that suit one statement, so that a million rows are never in memory at once."""
    iterator = iter(items)
    while chunk := list(islice(iterator, _CHUNK_ITEMS)):
        yield chunk
