"""Sessions with a PostgreSQL server, set up so that queries mean what they mean to SQLite."""

import math
import os
import socket
import threading
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.adapt import Dumper
from sqlalchemy import BindTyping, Connection, NullPool, create_engine

from dsec.config import DatabaseConfig
from dsec.errors import InvalidRequest, Unsupported
from dsec.home import Home

# The first with `idle_session_timeout`.
_OLDEST_VERSION = 14
_SETTINGS = {
    # Every query was written for an index. A plan that is made while a table is still small would
    # scan it, and be kept while it grows by millions.
    "enable_seqscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
    # Whatever the server's defaults are.
    "default_transaction_isolation": "read committed",
    "statement_timeout": "0",
    "lock_timeout": "0",
    "idle_session_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
}
_SET = "SELECT set_config(name, value, false) FROM unnest(%s::text[], %s::text[]) s (name, value)"
# Any other value waits at least for the server's own disk.
_BE_DURABLE = (
    "SELECT set_config('synchronous_commit', 'on', false)"
    " WHERE current_setting('synchronous_commit') = 'off'"
)


class _TextDumper(Dumper):
    """PostgreSQL's text can't hold a NUL, and a row that it refuses would block every commit."""

    def dump(self, text: str) -> bytes:
        return text.replace("\0", "\ufffd").encode()


class Sessions:
    def __init__(self, home: Home, config: DatabaseConfig) -> None:
        self._url = config.url
        self._options: dict[str, Any] = {
            "client_encoding": "utf8",
            # Or a firewall could forget an idle session, and its next query would hang.
            "keepalives_idle": 30,
            "connect_timeout": math.ceil(config.takeover_s),
        }
        if config.password_file:
            self._options["password"] = _read_password(home, config.password_file)
        # A second handle on each session's socket, which stays valid whatever the driver does.
        self._sockets: list[socket.socket] = []
        self._severed = False
        self._guard = threading.Lock()

    def open(self, name: str, *, reads: bool = False, **settings: str) -> Connection:
        """`name` shows in `pg_stat_activity`. One that `reads` sees one state in a transaction."""
        if reads:
            settings["default_transaction_isolation"] = "repeatable read"
            settings["default_transaction_read_only"] = "on"
        engine = create_engine(
            "postgresql+psycopg://",
            creator=lambda: self._connect(name, _SETTINGS | settings),
            poolclass=NullPool,
            pool_reset_on_return=None,
            use_native_hstore=False,
        )
        # Cast to its column's type, a number that is too large would fail where it should miss.
        engine.dialect.bind_typing = BindTyping.NONE
        return engine.connect()

    def sever(self) -> None:
        """End them all at once, and open no more. Whatever waits for the server fails."""
        with self._guard:
            self._severed = True
            while self._sockets:
                with self._sockets.pop() as handle, suppress(OSError):
                    handle.shutdown(socket.SHUT_RDWR)

    def _connect(self, name: str, settings: dict[str, str]) -> psycopg.Connection[Any]:
        session = psycopg.connect(self._url, application_name=name, **self._options)
        try:
            with self._guard:
                if self._severed:
                    raise psycopg.OperationalError("the controller has let go of the database")
                self._sockets.append(socket.socket(fileno=os.dup(session.fileno())))
            _check_server(session.info)
            session.execute(_SET, (list(settings), list(settings.values())))
            session.execute(_BE_DURABLE)
            session.commit()
        except BaseException:
            session.close()
            raise
        session.adapters.register_dumper(str, _TextDumper)
        return session


def _check_server(server: psycopg.ConnectionInfo) -> None:
    if (version := server.server_version // 10_000) < _OLDEST_VERSION:
        raise Unsupported(f"DSec needs PostgreSQL {_OLDEST_VERSION} or later, not {version}")
    if (encoding := server.parameter_status("server_encoding")) != "UTF8":
        raise Unsupported(
            f"the database {server.dbname} has the encoding {encoding}; make one with"
            " `createdb --encoding UTF8 --template template0`"
        )


def _read_password(home: Home, name: str) -> str:
    path = home.path / os.path.expanduser(name)
    try:
        return path.read_text(encoding="utf-8-sig").strip("\n")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8")
        raise InvalidRequest(f"[database] password_file: can't read {path}: {cause}") from None
