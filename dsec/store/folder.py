"""A store in a folder. Its calls block, so daemons make them in a thread."""

import os
import shutil
from pathlib import Path
from typing import IO

from dsec.errors import NotFound, StorageFailed


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, key: str, source: IO[bytes]) -> None:
        """On return the object is whole and on disk. Until then it does not exist."""
        path = self._root / key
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
                _sync_folder(self._root / folder)
        except OSError as error:
            raise StorageFailed(f"can't write {key} to the store: {error.strerror}") from error

    def open(self, key: str) -> IO[bytes]:
        try:
            return (self._root / key).open("rb")
        except FileNotFoundError:
            raise NotFound(f"{key} is not in the store") from None


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
