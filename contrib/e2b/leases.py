"""What E2B knows of a sandbox and DSec does not, kept so that a gateway can restart."""

import sqlite3
import time
from pathlib import Path

import msgspec

from libdsec import Conflict

# A lease is removed with its sandbox. This is for one that ended behind the gateway's back.
_KEPT_S = 90 * 86400


class Lease(msgspec.Struct, kw_only=True):
    sandbox_id: str
    # The value of the sandbox's label, since a new cluster uses the same ids again.
    mark: str
    template: str
    metadata: dict[str, str]
    cpu_count: int
    memory_mb: int
    timeout_s: int
    auto_pause: bool
    auto_resume: bool
    started_at: float
    ends_at: float
    is_paused: bool = False


class Leases:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        self._database = sqlite3.connect(path, timeout=0, isolation_level=None)
        try:
            self._database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;"
                " PRAGMA synchronous = NORMAL; CREATE TABLE IF NOT EXISTS"
                " leases (id TEXT PRIMARY KEY, lease BLOB, saved_at REAL)"
            )
            self._database.execute("DELETE FROM leases WHERE saved_at < ?", [time.time() - _KEPT_S])
        except sqlite3.Error as error:
            self._database.close()
            raise Conflict(f"{path}: {error}; each gateway needs a --state of its own") from None

    def find(self, sandbox_id: str) -> Lease | None:
        query = "SELECT lease FROM leases WHERE id = ?"
        row = self._database.execute(query, [sandbox_id]).fetchone()
        return msgspec.json.decode(row[0], type=Lease) if row else None

    def save(self, lease: Lease) -> None:
        row = lease.sandbox_id, msgspec.json.encode(lease), time.time()
        self._database.execute("REPLACE INTO leases VALUES (?, ?, ?)", row)

    def remove(self, lease: Lease) -> None:
        self._database.execute("DELETE FROM leases WHERE id = ?", [lease.sandbox_id])

    def close(self) -> None:
        self._database.close()
