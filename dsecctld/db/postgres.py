"""The database in PostgreSQL, which also says which of several controllers serves.

That is the one whose session holds an advisory lock. The server ends a session that is silent for
`takeover_s`, so the lock passes on even from a controller that is frozen or cut off. Its successor
begins a new epoch, and every write checks the epoch, so nothing of the old one's lands after that.

A controller that loses any session gives up all that it has in memory. It could not tell whether
its last commit happened, and the next to take over reads that from the database.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from sqlalchemy import Connection, text
from sqlalchemy.exc import DBAPIError

from dsec.config import DatabaseConfig
from dsec.dsecctld.db.belonging import check_belongs, confirm_id, propose_id
from dsec.dsecctld.db.database import Database, T, Verb, Work, cause_of
from dsec.dsecctld.db.epochs import begin_epoch, stored_cluster_id
from dsec.dsecctld.db.sessions import Sessions
from dsec.home import Home

# Its key is "dsecctld" in ASCII. Each database has advisory locks of its own.
TRY_LOCK = text("SELECT pg_try_advisory_lock(7238240503659261028)")
_WORKER = "dsecctld worker"
# One that was frozen within a transaction would hold up the new epoch.
_END_OLD_WORKERS = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database()"
    f" AND usename = current_user AND application_name = '{_WORKER}'"
)
# The row stays locked until the commit, so a new epoch begins wholly before it or after it.
_EPOCH = text("SELECT epoch FROM cluster FOR SHARE")
_POLL_S = 0.2
_PINGS_PER_LEASE = 6
# In leases. An event loop that stands still for this long has hung, and is not merely busy.
_HUNG_LEASES = 10

log = logging.getLogger(__name__)


class _Lost(Exception):
    pass


class Postgres(Database):
    _is_near = False

    def __init__(self, home: Home, config: DatabaseConfig, *, patient: bool) -> None:
        super().__init__()
        self.location = config.location
        self._home = home
        self._patient = patient
        self._lease_s = config.takeover_s
        self._sessions = Sessions(home, config)
        self._loop = asyncio.get_running_loop()
        self._epoch: asyncio.Future[int] = self._loop.create_future()
        self._is_second: asyncio.Future[None] = self._loop.create_future()
        # When the server last answered the lock's session. None while it may take any time.
        self._answered_at: float | None = None
        self._looked_at = time.monotonic()
        self._look_again = self._loop.call_soon(self._look)
        self._over = threading.Event()
        self._keeper = ThreadPoolExecutor(1, "lock")

    async def take_over(self, stand_by: Callable[[], Awaitable[None]]) -> None:
        keeping = self._loop.run_in_executor(self._keeper, self._keep_lock)
        either: list[asyncio.Future[Any]] = [keeping, self._epoch]
        await asyncio.wait([*either, self._is_second], return_when=asyncio.FIRST_COMPLETED)
        if self._is_second.done():
            await stand_by()
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self._epoch.done():
            keeping.result()
            raise asyncio.CancelledError
        self.has_led = True

    def is_held(self) -> bool:
        silent_s = time.monotonic() - (self._answered_at or 0)
        return self.has_led and not self._over.is_set() and silent_s < self._lease_s

    def close(self) -> None:
        self._look_again.cancel()
        self._lose("the controller stops")
        self._keeper.shutdown()
        super().close()

    def _keep_lock(self) -> None:
        """In a thread of its own, so that a burst of work never looks like silence."""
        try:
            with closing(self._open_lock_session()) as session:
                self._wait_for_lock(session)
                epoch = self._begin_epoch(session)
                self._loop.call_soon_threadsafe(self._epoch.set_result, epoch)
                while not self._over.wait(self._lease_s / _PINGS_PER_LEASE):
                    if time.monotonic() - self._looked_at > _HUNG_LEASES * self._lease_s:
                        raise _Lost("the controller hung")
                    self._ask(session, lambda connection: connection.execute(text("SELECT 1")))
        except DBAPIError as error:
            if not (self._patient or self._over.is_set()):
                raise self._failure("open", error) from None
            self._lose_soon(cause_of(error))
        except _Lost as error:
            self._lose_soon(str(error))

    def _open_lock_session(self) -> Connection:
        lease_ms = str(round(self._lease_s * 1000))
        return self._sessions.open(
            "dsecctld lock",
            idle_session_timeout=lease_ms,
            idle_in_transaction_session_timeout=lease_ms,
        )

    def _wait_for_lock(self, session: Connection) -> None:
        check_belongs(self._home, self._ask(session, stored_cluster_id), self.location)
        said = False
        while not self._ask(session, lambda connection: connection.scalar(TRY_LOCK)):
            if not said:
                log.info("another controller has %s; standing by", self.location)
                self._loop.call_soon_threadsafe(self._is_second.set_result, None)
            said = self._patient = True
            if self._over.wait(_POLL_S):
                raise _Lost

    def _begin_epoch(self, session: Connection) -> int:
        """In the lock's own session, so only while that holds the lock."""
        self._answered_at = None
        with session.begin():
            # A migration computes between its statements.
            session.execute(text("SET LOCAL idle_in_transaction_session_timeout = '1min'"))
            check_belongs(self._home, stored_cluster_id(session), self.location)
            session.execute(_END_OLD_WORKERS)
            epoch = begin_epoch(session, propose_id(self._home))
        self._answered_at, self._patient = time.monotonic(), True
        confirm_id(self._home)
        return epoch

    def _ask(self, session: Connection, work: Work[T]) -> T:
        # From before the question, so that this side's lease never outlasts the server's.
        asked_at = time.monotonic()
        with session.begin():
            answer = work(session)
        self._answered_at = asked_at
        return answer

    def _look(self) -> None:
        """A network that drops packets gives the lock's thread no error."""
        self._looked_at = time.monotonic()
        if self._answered_at and self._looked_at - self._answered_at > self._lease_s:
            self._lose(f"no answer for {self._lease_s:g} seconds")
        else:
            self._look_again = self._loop.call_later(self._lease_s / 20, self._look)

    def _lose_soon(self, reason: str) -> None:
        self._loop.call_soon_threadsafe(self._lose, reason)

    def _lose(self, reason: str) -> None:
        self._over.set()
        self._sessions.sever()
        if not self.lost.done():
            self.lost.set_result(reason)

    async def _run(self, threads: ThreadPoolExecutor | None, verb: Verb, work: Work[T]) -> T:
        if not self.lost.done():
            try:
                return await super()._run(threads, verb, work)
            except _Lost as error:
                self._lose(str(error))
        raise asyncio.CancelledError

    def _connect(self, verb: Verb) -> Connection:
        try:
            return self._sessions.open(_WORKER, reads=verb == "read")
        except DBAPIError as error:
            raise _Lost(cause_of(error)) from None

    def _transact(self, connection: Connection, verb: Verb, work: Work[T]) -> T:
        try:
            if connection.invalidated:
                raise _Lost("a session has ended")
            with connection.begin():
                if verb == "write" and connection.scalar(_EPOCH) != self._epoch.result():
                    raise _Lost("another controller has taken over")
                return work(connection)
        except DBAPIError as error:
            if error.connection_invalidated or connection.invalidated:
                raise _Lost(cause_of(error)) from None
            raise
