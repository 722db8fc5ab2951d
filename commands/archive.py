"""Unpacks collected files. A sandbox chose their names, so none is trusted."""

import io
import os
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO

from dsec.errors import InvalidRequest


class Archive:
    """A tar archive of regular files below one folder. Any other is refused whole."""

    def __init__(self, data: bytes) -> None:
        try:
            self._tar = tarfile.TarFile(fileobj=io.BytesIO(data))
            members = self._tar.getmembers()
        except tarfile.TarError as error:
            raise InvalidRequest(f"the collected files are damaged: {error}") from None
        self._members = {_checked_name(member): member for member in members}

    @property
    def names(self) -> list[PurePosixPath]:
        return list(self._members)

    def open(self, name: PurePosixPath) -> IO[bytes]:
        file = self._tar.extractfile(self._members[name])
        assert file is not None
        return file

    def extract(self, name: PurePosixPath, root: Path, target: PurePosixPath) -> None:
        """Write a file to `target` below `root`, whole or not at all, following no symlink."""
        member = self._members[name]
        root.mkdir(parents=True, exist_ok=True)
        partial = f".dcp-{os.urandom(8).hex()}"
        try:
            with _folder(root, target.parent) as folder:
                mode = 0o777 if member.mode & 0o100 else 0o666
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                try:
                    with open(os.open(partial, flags, mode, dir_fd=folder), "wb") as file:
                        shutil.copyfileobj(self.open(name), file)
                    with suppress(OverflowError, ValueError):
                        os.utime(partial, (member.mtime, member.mtime), dir_fd=folder)
                    os.replace(partial, target.name, src_dir_fd=folder, dst_dir_fd=folder)
                finally:
                    with suppress(FileNotFoundError):
                        os.unlink(partial, dir_fd=folder)
        except NotADirectoryError as error:
            raise InvalidRequest(
                f"can't write {root / target}: {error.filename} is a file or a symlink"
            ) from None
        except OSError as error:
            raise InvalidRequest(f"can't write {root / target}: {error.strerror}") from None


def _checked_name(member: tarfile.TarInfo) -> PurePosixPath:
    name = PurePosixPath(member.name)
    if name.is_absolute() or ".." in name.parts or not name.parts or "\0" in member.name:
        raise InvalidRequest(f"refused the collected files: {member.name!r} leads outside")
    if not member.isreg() or member.issparse():
        raise InvalidRequest(f"refused the collected files: {member.name!r} is not a regular file")
    return name


@contextmanager
def _folder(root: Path, below: PurePosixPath) -> Iterator[int]:
    with ExitStack() as stack:
        folder = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, folder)
        for part in below.parts:
            with suppress(FileExistsError):
                os.mkdir(part, dir_fd=folder)
            folder = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            stack.callback(os.close, folder)
        yield folder
