"""What `dsec up` and `dsec doctor` find out about the store."""

from dsec.api import Finding
from dsec.config import StoreConfig
from dsec.errors import Conflict, DSecError, StorageFailed, Unavailable
from dsec.home import Home
from dsec.store.opening import open_store
from dsec.store.ownership import adopt, check_owner, has_adopted, try_writing
from dsec.store.threads import bounded


def prepare(home: Home, config: StoreConfig) -> list[str]:
    """Returns warnings. A cluster that has had its store starts without, to save its tasks."""
    store = open_store(home, config)
    try:
        bounded(lambda: adopt(home, store))
        bounded(lambda: try_writing(store))
    except (Unavailable, StorageFailed) as error:
        if not has_adopted(home, store):
            raise
        return [f"{error}; what needs the store waits or fails until that is mended"]
    return []


def examine(home: Home) -> Finding:
    try:
        store = open_store(home)
        if not bounded(lambda: check_owner(home, store)):
            detail = f"{store.location} is unused so far, and `dsec up` will try to write to it"
            return Finding(topic="store", verdict="ok", detail=detail)
        bounded(lambda: try_writing(store))
    except Conflict as error:
        return Finding(topic="store", verdict="invalid", detail=str(error))
    except DSecError as error:
        fix = f"mend or mount it, or correct [store] in {home.config}"
        return Finding(topic="store", verdict="missing", detail=str(error), fix=fix)
    detail = f"{store.location} is this cluster's, and can be written"
    return Finding(topic="store", verdict="ok", detail=detail)
