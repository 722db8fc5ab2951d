"""How `up` and `down` reach a cluster: one at a time, and through its controller's API."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from dsec.api import HEALTH, HealthQuery, Reply, Request, Route
from dsec.errors import PermissionDenied
from dsec.home import Home


class Call(Protocol):
    """Sends one request to the controller, and raises `Unavailable` if that is not there."""

    def __call__(self, route: Route[Request, Reply], request: Request, /) -> Reply: ...


def waiting_reason(call: Call) -> str:
    """Empty unless the controller stands by, or waits for its database."""
    return call(HEALTH, HealthQuery()).waiting


def require_owner(home: Home) -> None:
    """Daemons of another user, even of root, would leave files that the owner can't use."""
    if home.logs.exists() and (owner := home.logs.stat().st_uid) != os.geteuid():
        raise PermissionDenied(
            f"the cluster in {home.path} belongs to uid {owner}; run this as that user, "
            "or set DSEC_HOME to a folder of your own"
        )


@contextmanager
def exclusive(home: Home) -> Iterator[None]:
    """Wait until nobody else is starting or stopping this cluster."""
    descriptor = os.open(home.path / "cluster.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
