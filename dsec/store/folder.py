"""A store in a folder, local or shared. It takes no lock and sets no time."""

import errno
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from dsec.errors import StorageFailed
from dsec.store.interface import Draft, Listed, Store
from dsec.store.keys import DRAFTS, MARK

# The filesystem answered. Any other error is taken for its absence, as ESTALE from NFS and
# ENOTCONN from FUSE are.
_REFUSALS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM}


class FolderStore(Store):
    # Hashing, compressing and fsync all release the GIL, and fsyncs that overlap share a commit.
    concurrency = 4
    straggle_s = 0

    def __init__(self, root: Path) -> None:
        self.root = root
        self.location = str(root)

    def _read(self, key: str, start: int, size_bytes: int | None) -> bytes | None:
        if (file := self._open(key)) is None:
            return None
        with self.trying(f"read {key} from"), file:
            file.seek(start)
            return file.read(-1 if size_bytes is None else size_bytes)

    def _open(self, key: str) -> IO[bytes] | None:
        with self.trying(f"read {key} from"), suppress(FileNotFoundError):
            return open(f"{self.root}/{key}", "rb")
        return None

    def _stat(self, key: str) -> Listed | None:
        # NFS answers a stat from its cache, and asks the server at an open.
        if (file := self._open(key)) is None:
            return None
        with self.trying(f"read {key} from"), file:
            status = os.fstat(file.fileno())
        return Listed(key, status.st_size, status.st_mtime_ns)

    def _scan(self, folder: str) -> Iterator[Listed]:
        with self.trying(f"list {folder} in"):
            entries = []
            with suppress(FileNotFoundError):
                entries = list(os.scandir(self.root / folder))
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    yield from self._scan(f"{folder}/{entry.name}")
                    continue
                with suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    yield Listed(f"{folder}/{entry.name}", status.st_size, status.st_mtime_ns)

    def _draft(self, key: str) -> Draft:
        if key == MARK:
            with self.trying("make"):
                if not self.root.parent.exists():
                    raise StorageFailed(
                        f"can't make the store {self.root}: its parent folder does not exist;"
                        f" make or mount {self.root.parent}"
                    )
                self.root.mkdir(mode=0o700, exist_ok=True)
        return _Draft(self, key)

    def _delete(self, keys: Collection[str]) -> None:
        for key in keys:
            with self.trying(f"delete {key} from"):
                (self.root / key).unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> None:
        super().delete_folder(folder)
        with suppress(OSError):
            (self.root / folder).rmdir()

    def sync(self, keys: Iterable[str]) -> None:
        for folder in {folder for key in keys for folder in Path(key).parents}:
            with self.trying(f"write {folder} to"):
                descriptor = os.open(self.root / folder, os.O_RDONLY | os.O_DIRECTORY)
                try:
                    os.fsync(descriptor)
                except OSError as error:
                    # A network filesystem has nothing to sync here, and may say so.
                    if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                        raise
                finally:
                    os.close(descriptor)

    @contextmanager
    def trying(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in _REFUSALS:
                raise StorageFailed(f"can't {action} the store: {error.strerror}") from error
            raise self.away(error.strerror or str(error)) from error


class _Draft:
    def __init__(self, store: FolderStore, key: str) -> None:
        self._root, self._key = store.root, key
        self._writing = partial(store.trying, f"write {key} to")
        self._path = store.root / DRAFTS / os.urandom(16).hex()
        with self._writing():
            self._make_folder(Path(DRAFTS))
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            self._file = os.fdopen(os.open(self._path, flags, 0o600), "wb")

    def write(self, data: bytes) -> None:
        with self._writing():
            self._file.write(data)

    def publish(self) -> None:
        with self._writing():
            self._file.flush()
            os.fsync(self._file.fileno())
            # 3FS tells other machines a file's length when it is closed.
            self._file.close()
            self._make_folder(Path(self._key).parent)
            self._path.replace(self._root / self._key)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            self._path.unlink()

    def _make_folder(self, folder: Path) -> None:
        """But never the root, which would hide that the store is away."""
        if folder.name and not (self._root / folder).is_dir():
            self._make_folder(folder.parent)
            (self._root / folder).mkdir(mode=0o700, exist_ok=True)
