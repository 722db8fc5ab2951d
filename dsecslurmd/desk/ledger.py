"""Each sandbox's commands and their answers, on the node's disk, for repeats and for history.

It need only outlast the daemon, since sandboxes do not outlast the kernel. So nothing is synced,
and a write costs little more than a copy.
"""

import asyncio
import logging
import sqlite3
import time
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dsec import calls
from dsec.dsecslurmd.desk.setting import Baseline
from dsec.errors import Conflict, StorageFailed
from dsec.units import KIB, MIB

# For each sandbox. Past the first, old answers are dropped and their labels cut, but their keys
# stay. Past the second, old keys are forgotten.
MAX_ANSWER_BYTES = 64 * MIB
MAX_COMMANDS = 100_000
# Larger answers are files in the sandbox's folder, written and read off the event loop.
_INLINE_BYTES = 64 * KIB
_MAX_LABEL = 64 * KIB
_HISTORY_PAGE = 200

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS commands (
    sandbox TEXT, number INTEGER, key TEXT, started_at REAL, oom_kills INTEGER, cpu_seconds REAL,
    -- Null for what is not a command of the user's, and so not in the history.
    label TEXT,
    has_process INTEGER,
    -- Null until it ends. Zero once the answer has been dropped.
    answer_bytes INTEGER, ended REAL, failed INTEGER, summary BLOB, answer BLOB,
    PRIMARY KEY (sandbox, number), UNIQUE (sandbox, key)
);
CREATE INDEX IF NOT EXISTS kept ON commands (sandbox, ended) WHERE answer_bytes > 0;
"""

log = logging.getLogger(__name__)


class Answer(NamedTuple):
    """A call's answer, or its `Failure`, as MessagePack: in memory, or in a file."""

    failed: bool
    data: bytes | Path | None

    async def load(self) -> bytes:
        if isinstance(self.data, bytes):
            return self.data
        try:
            if self.data:
                return await asyncio.to_thread(self.data.read_bytes)
        except FileNotFoundError:
            pass
        raise Conflict("the command with this key has run, but its result is no longer kept")


class Line(NamedTuple):
    number: int
    key: str
    baseline: Baseline
    # None until it ends.
    answer: Answer | None = None


class Ledger:
    def __init__(self, folder: Path, incarnation: str) -> None:
        path = folder / f"commands-{incarnation}.db"
        for other in folder.glob("commands-*"):
            if not other.name.startswith(path.name):
                other.unlink()
        path.touch(0o600)
        self._database = sqlite3.connect(path, isolation_level=None)
        self._database.executescript(_SCHEMA)
        self._books = {name for (name,) in self.execute("SELECT DISTINCT sandbox FROM commands")}

    def close(self) -> None:
        self._database.close()

    def execute(self, statement: str, *values: object) -> list[Any]:
        try:
            return self._database.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise StorageFailed(f"the node can't record commands: {error}") from None

    def has_book(self, sandbox: str) -> bool:
        return sandbox in self._books

    def book(self, sandbox: str, folder: str) -> "Book":
        self._books.add(sandbox)
        return Book(self, sandbox, Path(folder))

    def discard(self, sandbox: str) -> None:
        try:
            if sandbox in self._books:
                self.execute("DELETE FROM commands WHERE sandbox = ?", sandbox)
                self._books.remove(sandbox)
        except StorageFailed as error:
            log.warning("%s: %s", sandbox, error)

    def keep_only(self, sandboxes: set[str]) -> None:
        for sandbox in self._books - sandboxes:
            self.discard(sandbox)


class Book:
    """One sandbox's part of the ledger."""

    def __init__(self, ledger: Ledger, sandbox: str, folder: Path) -> None:
        self._execute = ledger.execute
        self.sandbox = sandbox
        self._folder = folder
        totals = "SELECT max(number), total(answer_bytes) FROM commands WHERE sandbox = ?"
        ((last_number, kept_bytes),) = self._execute(totals, sandbox)
        self._last_number, self._kept_bytes = int(last_number or 0), int(kept_bytes)

    def find(self, key: str) -> Line | None:
        for number, kills, cpu_s, size_bytes, failed, data in self._execute(
            "SELECT number, oom_kills, cpu_seconds, answer_bytes, failed, answer FROM commands"
            " WHERE sandbox = ? AND key = ?",
            self.sandbox,
            key,
        ):
            answer = Answer(bool(failed), data or (self._file(number) if size_bytes else None))
            return Line(number, key, Baseline(kills, cpu_s), None if size_bytes is None else answer)
        return None

    def unfinished_processes(self) -> list[Line]:
        rows = self._execute(
            "SELECT number, key, oom_kills, cpu_seconds FROM commands"
            " WHERE sandbox = ? AND answer_bytes IS NULL AND has_process",
            self.sandbox,
        )
        return [Line(number, key, Baseline(kills, cpu_s)) for number, key, kills, cpu_s in rows]

    def begin(
        self, key: str, label: str | None, baseline: Baseline, now: float, has_process: bool
    ) -> Line:
        self._last_number += 1
        self._execute(
            "INSERT INTO commands VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL, NULL, NULL, NULL)",
            *(self.sandbox, self._last_number, key, now, *baseline),
            *(label and label[:_MAX_LABEL], has_process),
        )
        return Line(self._last_number, key, baseline)

    def erase(self, line: Line) -> None:
        """For one that never started, so that its key can be used again."""
        where = "sandbox = ? AND number = ?"
        self._execute(f"DELETE FROM commands WHERE {where}", self.sandbox, line.number)

    async def finish(self, line: Line, failed: bool, data: bytes, summary: bytes | None) -> Answer:
        answer = Answer(failed, data)
        if len(data) > _INLINE_BYTES:
            try:
                await asyncio.to_thread(self._file(line.number).write_bytes, data)
            except OSError as error:
                raise StorageFailed(f"the node can't keep a result: {error.strerror}") from None
            answer = Answer(failed, self._file(line.number))
        self._make_room(len(data))
        ((size_bytes,),) = self._execute(
            "UPDATE commands SET answer_bytes = ? + coalesce(length(label), 0), ended = ?,"
            " failed = ?, summary = ?, answer = ?"
            " WHERE sandbox = ? AND number = ? RETURNING answer_bytes",
            *(len(data), time.monotonic(), failed, summary, data if answer.data is data else None),
            *(self.sandbox, line.number),
        )
        self._kept_bytes += size_bytes - len(data)
        return answer

    def history(self, after: int) -> list[calls.HistoryEntry]:
        entries = []
        for number, key, label, started_at, summary in self._execute(
            "SELECT number, key, label, started_at, summary FROM commands"
            " WHERE sandbox = ? AND number > ? AND label IS NOT NULL ORDER BY number LIMIT ?",
            *(self.sandbox, after, _HISTORY_PAGE),
        ):
            end = msgspec.msgpack.decode(summary) if summary else {}
            entries.append(
                calls.HistoryEntry(
                    number=number, key=key, command=label, started_at=started_at, **end
                )
            )
        return entries

    def _make_room(self, size_bytes: int) -> None:
        self._kept_bytes += size_bytes
        if self._last_number > MAX_COMMANDS:
            self._drop(
                "DELETE FROM commands WHERE sandbox = ? AND number <= ? AND ended IS NOT NULL"
                " RETURNING number, answer_bytes",
                self._last_number - MAX_COMMANDS,
            )
        while self._kept_bytes > MAX_ANSWER_BYTES and (
            number := self._drop(
                "SELECT number, answer_bytes FROM commands WHERE sandbox = ? AND answer_bytes > 0"
                " ORDER BY ended LIMIT 1"
            )
        ):
            self._execute(
                "UPDATE commands SET answer_bytes = 0, answer = NULL, label = substr(label, 1, 256)"
                " WHERE sandbox = ? AND number = ?",
                *(self.sandbox, number),
            )

    def _drop(self, statement: str, *values: object) -> int:
        """Give up the answers of the lines that the statement gives. Returns the last number."""
        number = 0
        for number, size_bytes in self._execute(statement, self.sandbox, *values):
            self._kept_bytes -= size_bytes
            if size_bytes > _INLINE_BYTES:
                self._file(number).unlink(missing_ok=True)
        return number

    def _file(self, number: int) -> Path:
        return self._folder / f"answer-{number}"
