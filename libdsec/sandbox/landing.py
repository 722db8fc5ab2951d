"""The local side of a download: writes below one folder, and never through a symlink.

Every name is opened from its parent's descriptor, so nothing that was written earlier, by this
download or another, can redirect a later write.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dsec.calls import Entry

# The names on the way from the top folder.
Place = tuple[bytes, ...]

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# Neither setuid, setgid nor sticky. The umask takes its share too.
_PERMISSIONS = 0o777


class Landing:
    """For one thread. A file gets its name only once it is whole."""

    def __init__(self) -> None:
        self._top_path = b""
        self._top = -1
        # By their place: the folder, the temporary name, and the open file.
        self._unfinished: dict[Place, tuple[int, bytes, int]] = {}

    def open(self, folder: bytes) -> None:
        os.makedirs(os.fsdecode(folder), exist_ok=True)
        self._top_path = folder
        self._top = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)

    def close(self) -> None:
        for folder, temporary, file in self._unfinished.values():
            os.close(file)
            with suppress(FileNotFoundError):
                os.unlink(temporary, dir_fd=folder)
            os.close(folder)
        if self._top >= 0:
            os.close(self._top)

    def make_folder(self, place: Place, entry: Entry) -> None:
        with self._parent(place) as parent:
            with suppress(FileExistsError):
                # Its owner must be able to fill it, and to remove it later.
                os.mkdir(place[-1], (entry.mode or 0) & _PERMISSIONS | 0o700, dir_fd=parent)
            os.close(os.open(place[-1], _FOLDER, dir_fd=parent))

    def set_time(self, place: Place, entry: Entry) -> None:
        if entry.mtime_ns is not None:
            with self._parent(place) as parent, suppress(PermissionError):
                times = entry.mtime_ns, entry.mtime_ns
                os.utime(place[-1], ns=times, dir_fd=parent, follow_symlinks=False)

    def make_symlink(self, place: Place, entry: Entry) -> None:
        with self._parent(place) as parent:
            os.symlink(entry.data, temporary := _temporary_name(), dir_fd=parent)
            try:
                os.rename(temporary, place[-1], src_dir_fd=parent, dst_dir_fd=parent)
            except OSError:
                os.unlink(temporary, dir_fd=parent)
                raise
        self.set_time(place, entry)

    def write(self, place: Place, entry: Entry, data: bytes, is_last: bool) -> None:
        with self._named(place):
            if place not in self._unfinished:
                self._begin(place, entry)
            folder, temporary, file = self._unfinished[place]
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(file, rest) :]
            if is_last:
                if entry.mtime_ns is not None:
                    os.utime(file, ns=(entry.mtime_ns, entry.mtime_ns))
                os.rename(temporary, place[-1], src_dir_fd=folder, dst_dir_fd=folder)
                del self._unfinished[place]
                os.close(file)
                os.close(folder)

    def _begin(self, place: Place, entry: Entry) -> None:
        mode = (entry.mode or 0) & _PERMISSIONS | 0o400
        with self._parent(place) as parent:
            temporary = _temporary_name()
            file = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=parent)
            self._unfinished[place] = os.dup(parent), temporary, file

    @contextmanager
    def _parent(self, place: Place) -> Iterator[int]:
        folder = os.dup(self._top)
        try:
            with self._named(place):
                for name in place[:-1]:
                    above, folder = folder, os.open(name, _FOLDER, dir_fd=folder)
                    os.close(above)
                yield folder
        finally:
            os.close(folder)

    @contextmanager
    def _named(self, place: Place) -> Iterator[None]:
        """Errors name the whole path, not a temporary name or the last part."""
        try:
            yield
        except OSError as error:
            problem = error.strerror
            if error.errno in (errno.ENOTDIR, errno.ELOOP):
                problem = "A file or a symlink is in the way of this folder"
            path = os.fsdecode(os.path.join(self._top_path, *place))
            raise OSError(error.errno, problem, path) from None


def _temporary_name() -> bytes:
    return b".dsec-" + os.urandom(8).hex().encode()
