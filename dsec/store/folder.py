"""A store in a folder. Its calls block, so daemons make them in a thread."""

import fcntl
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from dsec.errors import NotFound, StorageFailed

_LOCK, _TURNS = "sweep.lock", "turns.lock"


class Listed(NamedTuple):
    key: str
    size_bytes: int
    # When it was last written or touched, by the store's clock.
    used_ns: int


class Draft:
    """An object that is being written. Any number of writers may have drafts of one key."""

    def __init__(self, root: Path, key: str) -> None:
        self._key = key
        self._path = root / key
        self._partial = self._path.with_name(f".{os.urandom(8).hex()}.partial")
        with _writing(key):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._partial.open("xb")

    def write(self, data: bytes) -> None:
        with _writing(self._key):
            self._file.write(data)

    def publish(self) -> None:
        """The object appears, whole. Its name is on disk only after `FolderStore.sync`."""
        with _writing(self._key):
            self._file.flush()
            os.fsync(self._file.fileno())
            self._partial.replace(self._path)

    def close(self) -> None:
        """Drops the draft, unless it was published."""
        with suppress(OSError):
            self._file.close()
        self._partial.unlink(missing_ok=True)


class FolderStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def put(self, key: str, source: IO[bytes]) -> None:
        """On return the object is whole and on disk. Until then it does not exist."""
        path = self.root / key
        # Each key has one writer, so a write that was cut short is replaced by its repeat.
        partial = path.with_name(f".{path.name}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as target:
                    shutil.copyfileobj(source, target)
                    target.flush()
                    os.fsync(target.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            for folder in Path(key).parents:
                _sync_folder(self.root / folder)
        except OSError as error:
            raise StorageFailed(f"can't write {key} to the store: {error.strerror}") from error

    def open(self, key: str) -> IO[bytes]:
        try:
            return (self.root / key).open("rb")
        except FileNotFoundError:
            raise NotFound(f"{key} is not in the store") from None

    def read(self, key: str) -> bytes:
        try:
            with self.open(key) as source:
                return source.read()
        except OSError as error:
            raise StorageFailed(f"can't read {key} from the store: {error.strerror}") from error

    def draft(self, key: str) -> Draft:
        return Draft(self.root, key)

    def publish(self, key: str, data: bytes) -> None:
        with closing(self.draft(key)) as draft:
            draft.write(data)
            draft.publish()

    def sync(self, keys: Iterable[str]) -> None:
        """Put on disk that these keys were published or deleted."""
        for folder in {folder for key in keys for folder in Path(key).parents}:
            with _writing(str(folder)):
                _sync_folder(self.root / folder)

    def stat(self, key: str) -> Listed | None:
        try:
            status = os.stat(f"{self.root}/{key}")
        except FileNotFoundError:
            return None
        return Listed(key, status.st_size, status.st_mtime_ns)

    def scan(self, area: str) -> Iterator[Listed]:
        """Every object and draft in an area of content keys."""
        for folder in (self.root / area).glob("??"):
            for name in os.listdir(folder):
                if listed := self.stat(f"{area}/{folder.name}/{name}"):
                    yield listed

    def touch(self, key: str) -> bool:
        """Mark it as used now, and say whether it exists. Call this inside `locked`."""
        with _writing(key):
            try:
                os.utime(f"{self.root}/{key}")
            except FileNotFoundError:
                return False
        return True

    def delete(self, key: str) -> None:
        with _writing(key):
            (self.root / key).unlink(missing_ok=True)

    def delete_area(self, area: str) -> None:
        with _writing(area), suppress(FileNotFoundError):
            shutil.rmtree(self.root / area)

    @contextmanager
    def locked(self, *, to_delete: bool = False) -> Iterator[None]:
        """Keeps a sweep from deleting an object between seeing its age and someone's touch."""
        with _writing(_LOCK):
            descriptor = os.open(self.root / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if to_delete else fcntl.LOCK_SH)
            yield
        finally:
            os.close(descriptor)

    @contextmanager
    def turn(self, key: str) -> Iterator[None]:
        """Wait for other processes' turns at `key`. It saves work, and nothing relies on it."""
        with _writing(_TURNS):
            descriptor = os.open(self.root / _TURNS, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, zlib.crc32(key.encode()))
            yield
        finally:
            os.close(descriptor)

    def now_ns(self) -> int:
        """The store's clock, which on a shared folder is not this machine's."""
        with self.locked(to_delete=True):
            self.touch(_LOCK)
            return (self.root / _LOCK).stat().st_mtime_ns


@contextmanager
def _writing(key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageFailed(f"can't write {key} to the store: {error.strerror}") from error


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
