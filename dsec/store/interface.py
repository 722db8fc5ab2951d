"""What a store is. Its calls block, so daemons make them through `threads.py`.

Each call may raise:

- `Unavailable`: the store is away. That says nothing of the object, so try again.
- `NotFound`: the store is there, and the object is not.
- `StorageFailed`: the store is there, and is full or refuses.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from typing import IO, NamedTuple, Protocol

from dsec.errors import NotFound, Unavailable
from dsec.store.keys import CLOCK, MARK
from dsec.units import MIB


class Listed(NamedTuple):
    key: str
    size_bytes: int
    # By the store's clock, which may count whole seconds.
    written_ns: int


class Draft(Protocol):
    """An object that is being written. Any number of writers may have drafts of one key."""

    def write(self, data: bytes) -> None: ...

    def publish(self) -> None:
        """The object appears, whole. It outlasts a power cut only after `Store.sync`."""

    def close(self) -> None:
        """Drops the draft, unless it was published."""


class Store(ABC):
    """A driver supplies the abstract methods, of which each sees all that returned before it."""

    # For messages. It holds no secret.
    location: str
    # How many calls one piece of work should have under way.
    concurrency: int
    # How long after its caller died, or gave up, a deletion may still take effect.
    straggle_s: float

    @abstractmethod
    def _read(self, key: str, start: int, size_bytes: int | None) -> bytes | None: ...

    @abstractmethod
    def _open(self, key: str) -> IO[bytes] | None: ...

    @abstractmethod
    def _stat(self, key: str) -> Listed | None: ...

    @abstractmethod
    def _scan(self, folder: str) -> Iterator[Listed]: ...

    @abstractmethod
    def _draft(self, key: str) -> Draft: ...

    @abstractmethod
    def _delete(self, keys: Collection[str]) -> None: ...

    @abstractmethod
    def sync(self, keys: Iterable[str]) -> None:
        """Put on disk that these keys were published or deleted."""

    def is_marked(self) -> bool:
        """The mark tells a store from the empty folder that is left when it is unmounted."""
        return self._stat(MARK) is not None

    def mark(self) -> None:
        with closing(self._draft(MARK)) as draft:
            draft.publish()
        self.sync([MARK])

    def holds_any(self, folder: str) -> bool:
        """It needs no mark."""
        return any(self._scan(folder))

    def read(self, key: str, start: int = 0, size_bytes: int | None = None) -> bytes:
        """It is shorter than asked if the object is."""
        if (data := self._read(key, start, size_bytes)) is None:
            raise self._missing(key)
        return data

    def open(self, key: str) -> IO[bytes]:
        """To be read from start to end."""
        if (file := self._open(key)) is None:
            raise self._missing(key)
        return file

    def stat(self, key: str) -> Listed | None:
        if (listed := self._stat(key)) is None:
            self.require_mark()
        return listed

    def scan(self, folder: str) -> Iterator[Listed]:
        """Every object below it, in any order."""
        self.require_mark()
        yield from self._scan(folder)
        self.require_mark()

    def draft(self, key: str) -> Draft:
        self.require_mark()
        return self._draft(key)

    def publish(self, key: str, data: bytes) -> None:
        with closing(self.draft(key)) as draft:
            draft.write(data)
            draft.publish()

    def put(self, key: str, source: IO[bytes]) -> None:
        """On return the object is whole and on disk. Until then it does not exist."""
        with closing(self.draft(key)) as draft:
            while piece := source.read(MIB):
                draft.write(piece)
            draft.publish()
        self.sync([key])

    def delete(self, *keys: str) -> None:
        """One that is not there is no error."""
        if keys:
            self._delete(keys)
            self.require_mark()

    def delete_folder(self, folder: str) -> None:
        self.delete(*(listed.key for listed in self.scan(folder)))

    def now_ns(self) -> int:
        """The store's clock, which need not be this machine's. It works on a full disk."""
        self.publish(CLOCK, b"")
        if (listed := self.stat(CLOCK)) is None:
            raise self._missing(CLOCK)
        return listed.written_ns

    def away(self, cause: str) -> Unavailable:
        return Unavailable(f"the store {self.location} is away: {cause}")

    def require_mark(self) -> None:
        if not self.is_marked():
            raise self.away("it is empty or gone, as if it were not mounted")

    def _missing(self, key: str) -> NotFound:
        self.require_mark()
        return NotFound(f"{key} is not in the store")
