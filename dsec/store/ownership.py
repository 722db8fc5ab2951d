"""A store belongs to one cluster, since gc deletes all that its own cluster does not need."""

import os
from contextlib import suppress
from pathlib import Path

from dsec.errors import Conflict, StorageFailed
from dsec.home import Home
from dsec.store.interface import Store
from dsec.store.keys import AREAS, CLAIMS, DRAFTS, NOTICES, OWNERS


def has_adopted(home: Home, store: Store) -> bool:
    return _recorded(home)[1] == _place(home, store)


def owner_name(home: Home) -> str:
    return _recorded(home)[0]


def last_location(home: Home) -> str:
    """Of the store that the cluster last adopted. Empty if it has had none."""
    place = _recorded(home)[1]
    return place if not place or "://" in place else str(home.path / place)


def check_owner(home: Home, store: Store) -> bool:
    """True if the store is this cluster's, and False if it may become that. It changes nothing."""
    owners = set()
    # Where the cluster has had its store, only that store will do.
    if has_adopted(home, store) or store.is_marked():
        owners = {listed.key.rpartition("/")[2] for listed in store.scan(OWNERS)}
    elif any(store.holds_any(area) for area in AREAS if area != DRAFTS):
        raise Conflict(f"{store.location} is no store and is not empty; choose an empty place")
    if others := owners - {_recorded(home)[0]}:
        raise Conflict(
            f"the store {store.location} belongs to another cluster, and each one's gc would"
            " delete the other's layers; give this one its own `location` under [store] or, if"
            f" the other is gone for good, delete {OWNERS}/{min(others)} there"
        )
    return bool(owners)


def adopt(home: Home, store: Store) -> None:
    """Make the store this cluster's, unless it is another's."""
    if not check_owner(home, store):
        if not _recorded(home)[0]:
            _record(home, os.urandom(16).hex(), "")
        store.mark()
        keys = [f"{area}/{_recorded(home)[0]}" for area in (OWNERS, CLAIMS, NOTICES)]
        for key in keys:
            store.publish(key, b"")
        # Their folders stay, which a sweep of a full disk could not make.
        store.delete(*keys[1:])
        store.sync(keys)
        check_owner(home, store)  # Two may have come at once.
    if not has_adopted(home, store):
        _record(home, _recorded(home)[0], _place(home, store))


def try_writing(store: Store) -> None:
    key = f"{DRAFTS}/{os.urandom(16).hex()}"
    store.publish(key, b"a test of the store\n")
    store.delete(key)


def _place(home: Home, store: Store) -> str:
    """It stays the same when the home is moved with its store in it."""
    return store.location.removeprefix(f"{home.path}/")


def owner_file(home: Home) -> Path:
    return home.path / "store-owner"


def _recorded(home: Home) -> tuple[str, str]:
    """The cluster's name among owners, and the place of the store that it last adopted."""
    with suppress(FileNotFoundError):
        name, _, place = owner_file(home).read_text().removesuffix("\n").partition("\n")
        return name, place
    return "", ""


def _record(home: Home, name: str, place: str) -> None:
    draft = owner_file(home).with_suffix(".new")
    try:
        with draft.open("w") as file:
            file.write(f"{name}\n{place}\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(owner_file(home))
    except OSError as error:
        raise StorageFailed(f"can't write {owner_file(home)}: {error.strerror}") from None
