"""What `dsec up` and `dsec doctor` find out about the store."""

import sqlite3
from contextlib import closing

from dsec.api import Finding
from dsec.config import StoreConfig
from dsec.errors import Conflict, DSecError, StorageFailed, Unavailable, Unsupported
from dsec.home import Home
from dsec.store.interface import Store
from dsec.store.opening import open_store
from dsec.store.ownership import (
    adopt,
    check_owner,
    has_adopted,
    last_location,
    owner_file,
    try_writing,
)
from dsec.store.threads import bounded


def prepare(home: Home, config: StoreConfig, running: list[str]) -> list[str]:
    """Returns warnings. A cluster that has had its store starts without, to save its tasks."""
    store, notes = open_store(home, config), []
    if (last := last_location(home)) and not has_adopted(home, store):
        if running:
            raise Conflict(
                f"the store is still {last} for {', '.join(running)}, and all daemons must change"
                " it together; first run `dsec down`, or send each SIGTERM to keep the sandboxes"
            )
        if not bounded(lambda: check_owner(home, store)):
            _check_no_names_are_left(home, store)
            notes.append(f"{store.location} is a new, empty store; the last one was {last}")
    try:
        bounded(lambda: adopt(home, store))
        bounded(lambda: try_writing(store))
    except (Unavailable, StorageFailed) as error:
        if not has_adopted(home, store):
            raise
        notes.append(f"{error}; what needs the store waits or fails until that is mended")
    return notes


def examine(home: Home) -> Finding:
    try:
        store = open_store(home)
        if not bounded(lambda: check_owner(home, store)):
            _check_no_names_are_left(home, store)
            detail = f"{store.location} is unused so far, and `dsec up` will try to write to it"
            return Finding(topic="store", verdict="ok", detail=detail)
        bounded(lambda: try_writing(store))
    except Conflict as error:
        return Finding(topic="store", verdict="invalid", detail=str(error))
    except (Unsupported, StorageFailed) as error:
        return Finding(topic="store", verdict="missing", detail=str(error))
    except DSecError as error:
        fix = f"start or mount it, or correct [store] in {home.config}"
        return Finding(topic="store", verdict="missing", detail=str(error), fix=fix)
    detail = f"{store.location} is this cluster's, and can be written"
    return Finding(topic="store", verdict="ok", detail=detail)


def _check_no_names_are_left(home: Home, empty: Store) -> None:
    if (last := last_location(home)) and not has_adopted(home, empty) and _has_names(home):
        raise Conflict(
            f"{empty.location} is empty, and the layers of this cluster's names are in {last};"
            " mount it, copy that store there, or put `location` under [store] back. To start an"
            f" empty store on purpose, in which no old name works, delete {owner_file(home)}"
        )


def _has_names(home: Home) -> bool:
    """It reads the database, since the controller can't start before its store is settled."""
    if home.cluster_id.exists():
        return True  # PostgreSQL is not asked, so it may have some.
    try:
        with closing(sqlite3.connect(f"{home.database.as_uri()}?mode=ro", uri=True)) as database:
            return database.execute("SELECT 1 FROM names LIMIT 1").fetchone() is not None
    except sqlite3.Error:
        return home.database.exists()
