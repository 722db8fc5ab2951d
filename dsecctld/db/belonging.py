"""Ties a cluster's folder to its database in PostgreSQL, where a wrong URL is easily typed.

An empty database would give out the ids of jobs whose output is in the store. Another cluster's
would be taken over.
"""

import os
from contextlib import suppress
from pathlib import Path

from dsec.dsecctld.db.epochs import new_cluster_id
from dsec.errors import Conflict
from dsec.home import Home


def check_belongs(home: Home, stored_id: str | None, location: str) -> None:
    own_id = _read(home.cluster_id)
    if not own_id and home.database.exists():
        raise Conflict(
            f"this cluster's queue and history are in {home.database}; take `url` out of"
            " [database], and run `dsec move-database URL`"
        )
    if own_id and not stored_id:
        raise Conflict(
            f"{location} is empty, but this cluster has had a database; correct `url` under"
            " [database], or bring back a backup with `dsec restore`"
        )
    if stored_id and stored_id != (own_id or _read(_draft(home))):
        raise Conflict(
            f"{location} is another cluster's database; give this one its own. To stand by for"
            " that one, make this folder there, with `dsec standby`"
        )


def check_never_moved(home: Home) -> None:
    if home.cluster_id.exists():
        raise Conflict(
            "this cluster's queue and history are in PostgreSQL; put `url` back under [database]"
            f" in {home.config}"
        )


def propose_id(home: Home) -> str:
    """It is on disk before the database has it, so that no kill parts the two."""
    if known := _read(home.cluster_id) or _read(_draft(home)):
        return known
    with _draft(home).open("w") as file:
        file.write(f"{(cluster_id := new_cluster_id())}\n")
        file.flush()
        os.fsync(file.fileno())
    return cluster_id


def confirm_id(home: Home) -> None:
    with suppress(FileNotFoundError):
        _draft(home).replace(home.cluster_id)


def _draft(home: Home) -> Path:
    return home.cluster_id.with_suffix(".new")


def _read(path: Path) -> str:
    with suppress(FileNotFoundError):
        return path.read_text(errors="replace").strip()
    return ""
