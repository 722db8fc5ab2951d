"""Keeps a sweep from deleting what a build is about to rely on, with no lock.

A build writes a claim to its keys, and then lists the notices. For each batch of deletions, a sweep
writes a notice, and then lists the claims. Both write before they look, so at least one sees the
other: the sweep spares the keys, or the build waits until that batch is over. What the build then
finds in the store stays there.
"""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from dsec.errors import NotFound, Unavailable
from dsec.store.interface import Listed, Store
from dsec.store.keys import CLAIMS, NOTICES
from dsec.store.threads import in_threads

# A draft or a hold that is this old has lost its writer, even if that was a slow client.
ABANDONED_NS = 3600 * 10**9
_HOLD = ".hold"
# For a batch to end, or for a controller that died in one to come back.
_WAIT_S = 120


def claim(store: Store, keys: Collection[str]) -> None:
    """A sweep takes these as just written. Only now is it worth looking whether they exist."""
    _claim(store, keys, _new_key(CLAIMS))


@contextmanager
def holding(store: Store, keys: Collection[str]) -> Iterator[None]:
    """A claim that holds also against a sweep that begins inside the block."""
    name = _new_key(CLAIMS)
    store.publish(name + _HOLD, b"")
    try:
        _claim(store, keys, name)
        yield
    except Unavailable:
        raise  # What the block wrote may yet appear.
    except Exception:
        store.delete(name + _HOLD)
        raise
    store.delete(name + _HOLD)


def _claim(store: Store, keys: Collection[str], name: str) -> None:
    store.publish(name, "\n".join(keys).encode())
    deadline, pause_s = time.monotonic() + _WAIT_S, 0.005
    # Any later notice is followed by a listing that has this claim.
    for notice in list(store.scan(NOTICES)):
        while store.stat(notice.key):
            if time.monotonic() > deadline:
                raise Unavailable("a dimage gc is stuck or was cut off; is the controller up?")
            time.sleep(pause_s := min(2 * pause_s, 0.5))


class Deleter:
    """The sweep's side. Only one may be at work on a store."""

    def __init__(
        self, store: Store, before_ns: int, now_ns: int, may_go_on: Callable[[], bool]
    ) -> None:
        """Claims from before `before_ns` are void, unless they are held."""
        self._store = store
        self._may_go_on = may_go_on
        self._read: set[str] = set()
        self._claimed: set[str] = set()
        found = list(store.scan(CLAIMS))
        held = {
            listed.key.removesuffix(_HOLD)
            for listed in found
            if listed.key.endswith(_HOLD) and listed.written_ns >= now_ns - ABANDONED_NS
        }
        old = (listed.key for listed in found if listed.written_ns < before_ns)
        store.delete(*(key for key in old if key.removesuffix(_HOLD) not in held))
        # Most are read here, where no build waits.
        self._read_claims()

    def delete(self, batch: Iterable[Listed]) -> list[Listed]:
        """Returns those that nobody has claimed. After an error, call `lift_notices`."""
        if not (unclaimed := self._unclaimed(batch)):
            return []
        self._store.publish(notice := _new_key(NOTICES), b"")
        self._read_claims()
        unclaimed = self._unclaimed(unclaimed)
        if not self._may_go_on():
            self._store.delete(notice)
            raise Unavailable("the sweep was given up")
        self._store.delete(*(listed.key for listed in unclaimed))
        self._store.delete(notice)
        return unclaimed

    def _unclaimed(self, batch: Iterable[Listed]) -> list[Listed]:
        return [listed for listed in batch if listed.key not in self._claimed]

    def _read_claims(self) -> None:
        new = {listed.key for listed in self._store.scan(CLAIMS) if listed.size_bytes} - self._read
        for keys in in_threads(self._keys_of, new, self._store.concurrency):
            self._claimed.update(keys)
        self._read |= new

    def _keys_of(self, name: str) -> list[str]:
        with suppress(NotFound):
            return self._store.read(name).decode(errors="replace").split()
        return []


def lift_notices(store: Store) -> None:
    """For those of a sweep that failed or was killed. No sweep may run meanwhile."""
    if notices := [listed.key for listed in store.scan(NOTICES)]:
        time.sleep(store.straggle_s)
        store.delete(*notices)


def _new_key(area: str) -> str:
    return f"{area}/{os.urandom(16).hex()}"
