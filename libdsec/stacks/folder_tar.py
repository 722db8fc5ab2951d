"""A local folder as a tar stream, which is the same whenever the folder is."""

import hashlib
import os
import stat
import tarfile
from collections.abc import Iterator
from contextlib import suppress

from dsec.errors import Conflict, InvalidRequest
from dsec.units import MIB
from libdsec.stacks.digests import cache_folder

_BLOCK_BYTES = tarfile.BLOCKSIZE
_CAPABILITIES = "security.capability"
# A sandbox has no id beyond this one.
_LAST_ID = 65535


class FolderTar:
    """Lists the folder at once, and reads its files only for `pieces`.

    A file in its place stands for a folder that holds only that.
    """

    def __init__(self, folder: str) -> None:
        is_file = os.path.isfile(folder)
        self.folder, self._only = os.path.split(folder) if is_file else (folder, "")
        # Sockets, pipes and devices.
        self.left_out: list[str] = []
        self._uid = os.geteuid()
        self._gids = {os.getegid(), *os.getgroups()}
        self._entries = list(self._walk())

    @property
    def file_bytes(self) -> int:
        files = {(s.st_dev, s.st_ino): s for _, s in self._entries if stat.S_ISREG(s.st_mode)}
        return sum(status.st_size for status in files.values())

    @property
    def last_change_ns(self) -> int:
        return max(status.st_ctime_ns for _, status in self._entries)

    def fingerprint(self) -> str:
        """Changes whenever the tar would, since no program can set a file's ctime back."""
        facts = [
            (name, s.st_mode, *self._owner(s), s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns)
            for name, s in self._entries
        ]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def pieces(self) -> Iterator[bytes]:
        buffer = bytearray()
        for part in self._parts():
            buffer += part
            if len(buffer) >= MIB:
                yield bytes(buffer)
                buffer.clear()
        yield bytes(buffer) + bytes(2 * _BLOCK_BYTES)

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        # Packing writes to the cache, which may be inside the folder.
        cache = f"./{os.path.relpath(cache_folder().resolve(), os.path.realpath(self.folder))}"
        try:
            first = f"./{self._only}" if self._only else "."
            ahead = [(first, os.stat(self._local(first)))]
            while ahead:
                name, status = ahead.pop()
                if name == cache:
                    continue
                if stat.S_IFMT(status.st_mode) not in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
                    self.left_out.append(self._local(name))
                    continue
                yield name, status
                if stat.S_ISDIR(status.st_mode):
                    with os.scandir(self._local(name)) as found:
                        children = sorted(found, key=lambda c: os.fsencode(c.name), reverse=True)
                    ahead += [(f"{name}/{c.name}", c.stat(follow_symlinks=False)) for c in children]
        except OSError as error:
            raise _unreadable(error.filename, error) from None

    def _parts(self) -> Iterator[bytes]:
        first_names: dict[tuple[int, int], str] = {}
        for name, status in self._entries:
            local, member = self._local(name), self._member(name, status)
            try:
                if stat.S_ISDIR(status.st_mode):
                    member.type = tarfile.DIRTYPE
                elif stat.S_ISLNK(status.st_mode):
                    member.type, member.linkname = tarfile.SYMTYPE, _in_tar(os.readlink(local))
                elif (
                    first := first_names.setdefault((status.st_dev, status.st_ino), name)
                ) != name:
                    member.type, member.linkname = tarfile.LNKTYPE, _in_tar(first)
                else:
                    member.size = status.st_size
                    member.pax_headers = {**member.pax_headers, **_capabilities(local)}
                yield member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
                if member.size:
                    yield from _content(local, status)
            except OSError as error:
                raise _unreadable(local, error) from None

    def _member(self, name: str, status: os.stat_result) -> tarfile.TarInfo:
        member = tarfile.TarInfo(_in_tar(name))
        member.mode = stat.S_IMODE(status.st_mode)
        member.uid, member.gid = self._owner(status)
        member.mtime, nanoseconds = divmod(max(status.st_mtime_ns, 0), 10**9)
        if nanoseconds:
            member.pax_headers = {"mtime": f"{member.mtime}.{nanoseconds:09}"}
        return member

    def _owner(self, status: os.stat_result) -> tuple[int, int]:
        """The caller's own files are root's inside. Those of others keep their ids."""
        is_own = status.st_uid == self._uid
        uid = 0 if is_own or status.st_uid > _LAST_ID else status.st_uid
        is_own_group = is_own and status.st_gid in self._gids
        return uid, 0 if is_own_group or status.st_gid > _LAST_ID else status.st_gid

    def _local(self, name: str) -> str:
        return self.folder + name[1:]


def _content(path: str, listed: os.stat_result) -> Iterator[bytes]:
    # Without waiting, in case a pipe has taken the file's place.
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
        left_bytes = listed.st_size
        while left_bytes and (piece := file.read(min(left_bytes, MIB))):
            left_bytes -= len(piece)
            yield piece
        now = os.fstat(file.fileno())
    if left_bytes or (now.st_size, now.st_mtime_ns) != (listed.st_size, listed.st_mtime_ns):
        raise Conflict(f"{path} changed while it was read; try again once nothing writes to it")
    yield bytes(-listed.st_size % _BLOCK_BYTES)


def _capabilities(path: str) -> dict[str, str]:
    if hasattr(os, "getxattr"):
        with suppress(OSError):
            value = os.getxattr(path, _CAPABILITIES, follow_symlinks=False)
            return {f"SCHILY.xattr.{_CAPABILITIES}": value.decode(errors="surrogateescape")}
    return {}


def _in_tar(name: str) -> str:
    """The name's bytes reach the tar as they are, whatever the locale."""
    return name if name.isascii() else os.fsencode(name).decode(errors="surrogateescape")


def _unreadable(path: str, error: OSError) -> InvalidRequest:
    return InvalidRequest(f"can't read {path}: {error.strerror}")
