"""Has a database copied. That is a program of the controller's, which alone knows the tables."""

import subprocess
import sys
from typing import Literal

import msgspec
from msgspec import Struct

from dsec.config import DatabaseConfig
from dsec.errors import DSecError


class Transfer(Struct, frozen=True, kw_only=True):
    # From the database to the file, or back. "check" only finds out whether a "load" could start.
    action: Literal["save", "load", "check"]
    home: str
    database: DatabaseConfig
    # Of SQLite.
    file: str
    # Set where the file is a backup, so that the cluster may have gone on since.
    saved_at: float | None = None


class Transferred(Struct, frozen=True):
    row_count: int
    cluster_id: str


def transfer(order: Transfer) -> Transferred:
    """It is one transaction on either side."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", "dsec.dsecctld.db.transfer"],
        input=msgspec.json.encode(order),
        capture_output=True,
        cwd="/",
        umask=0o077,
    )
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DSecError(said or f"the copy of the database ended with {done.returncode}")
    return msgspec.json.decode(done.stdout, type=Transferred)
