"""Reads an uncompressed tar as entries, whose contents stay in its file. Nothing is unpacked."""

import math
import os
import stat
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from tarfile import BLOCKSIZE, TarFile, TarInfo
from typing import IO, NamedTuple, cast

from dsec.errors import InvalidRequest, LimitExceeded
from dsec.fsmount.build.workshop import Workshop
from dsec.fsmount.erofs.structures import BLOCK_BYTES
from dsec.fsmount.trees.model import (
    MAX_PATH_DEPTH,
    Entry,
    File,
    Folder,
    Metadata,
    Special,
    Symlink,
    TreePath,
    is_kept_xattr,
    read_range,
    split_path,
)
from dsec.units import GIB, MIB

XATTR_PREFIX = "SCHILY.xattr."
# A sandbox has these ids alone.
_MAX_ID, _NOBODY = 65535, 65534
_MAX_SYMLINK_BYTES = 4095
# tarfile reads a header of any size into memory, and the tree keeps names and xattrs there.
_MAX_HEADER_BYTES, _MAX_HELD_BYTES = MIB, GIB
# An entry's headers include the map of a sparse file, each of whose parts is held as a tuple.
_MAX_ENTRY_HEADERS_BYTES, _PART_BYTES = 4 * MIB, 128
_SPECIALS = {
    tarfile.FIFOTYPE: stat.S_IFIFO,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
}
# GNU's volume label, and the folder of an incremental dump.
_LABEL, _DUMPED_FOLDER = b"V", b"D"


class HardLink(NamedTuple):
    target: TreePath


class _Guarded:
    """The file as tarfile sees it: padded to whole blocks, and with no read beyond a bound."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._offset = 0
        self._left_bytes: float = math.inf
        self.size_bytes = os.fstat(descriptor).st_size

    @contextmanager
    def reading_headers(self) -> Iterator[None]:
        self._left_bytes = _MAX_ENTRY_HEADERS_BYTES
        yield
        self._left_bytes = math.inf

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int) -> None:
        self._offset = offset

    def seekable(self) -> bool:
        return True

    def read(self, size_bytes: int) -> bytes:
        if not 0 <= size_bytes <= _MAX_HEADER_BYTES:
            raise LimitExceeded("the archive has a header of more than 1M")
        self._left_bytes -= size_bytes
        if self._left_bytes < 0:
            raise LimitExceeded("the archive has a file with more than 4M of headers")
        left = self.size_bytes + -self.size_bytes % BLOCKSIZE - self._offset
        data = os.pread(self._descriptor, size_bytes, self._offset)
        data = data.ljust(min(size_bytes, left), b"\0")
        self._offset += len(data)
        return data


def read_tar(
    file: IO[bytes], shop: Workshop, *, needs_end: bool
) -> Iterator[tuple[TreePath, Entry | HardLink]]:
    """In the archive's order. Their contents can be read for as long as `file` is open.

    Some tools write layers with no end mark. Elsewhere it is all that tells a tar is whole.
    """
    size_bytes = held_bytes = 0
    strangers = []
    try:
        for tar, member in _members(_Guarded(file.fileno()), needs_end):
            size_bytes += member.size + -member.size % BLOCK_BYTES
            shop.check_size(size_bytes)
            held_bytes += len(member.name) + len(member.linkname)
            held_bytes += sum(len(key) + len(value) for key, value in member.pax_headers.items())
            held_bytes += _PART_BYTES * len(member.sparse or ())
            if held_bytes > _MAX_HELD_BYTES:
                raise LimitExceeded("the archive has more than 1G of names and attributes")
            if not (0 <= member.uid <= _MAX_ID and 0 <= member.gid <= _MAX_ID):
                strangers.append(member.name)
            yield _path(member.name), _entry(tar, member, file.fileno())
    except (tarfile.TarError, ValueError, ArithmeticError, IndexError, RecursionError) as error:
        raise InvalidRequest(f"it is not a tar archive, or is damaged: {error}") from None
    if strangers:
        shop.warnings.append(
            f"ids above {_MAX_ID} became {_NOBODY} (nobody) "
            f"for {len(strangers)} of its files, such as {strangers[0][:200]!r}"
        )


def _members(source: _Guarded, needs_end: bool) -> Iterator[tuple[TarFile, TarInfo]]:
    if not source.size_bytes:
        return
    with source.reading_headers():
        tar = TarFile(fileobj=cast(IO[bytes], source), encoding="utf-8", errors="surrogateescape")
    while True:
        with source.reading_headers():
            member = tar.next()
        if member is None:
            break
        tar.members.clear()  # type: ignore[attr-defined]
        parts = cast(list[tuple[int, int]] | None, member.sparse)
        stored = member.size if parts is None else sum(size for _, size in parts)
        if member.size < 0 or tar.offset < member.offset_data:
            raise ValueError(f"{member.name[:200]!r} has a negative size")
        if member.isreg() and member.offset_data + stored > source.size_bytes:
            raise ValueError(f"it ends within {member.name[:200]!r}")
        if member.type != _LABEL:
            yield tar, member
    # tarfile takes a damaged header for the end.
    source.seek(tar.offset)
    end = source.read(BLOCKSIZE)
    if end.strip(b"\0"):
        raise ValueError(f"there is no header at byte {tar.offset}")
    if needs_end and not end:
        raise ValueError(f"it is cut off at byte {tar.offset}, with no end mark")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _path(name: str) -> TreePath:
    path = split_path(_bytes(name))
    if b".." in path or "\0" in name:
        raise InvalidRequest(f"the archive's path {name[:300]!r} has `..` or a NUL in it")
    if len(path) > MAX_PATH_DEPTH:
        raise LimitExceeded(f"{name[:200]!r}...: a path has at most {MAX_PATH_DEPTH} names")
    return path


def _entry(tar: TarFile, member: TarInfo, descriptor: int) -> Entry | HardLink:
    metadata = _metadata(member)
    if member.issparse():
        return File(metadata, member.size, partial(_read_sparse, tar, member))
    if member.isreg():
        content = partial(read_range, descriptor, member.offset_data, member.size)
        return File(metadata, member.size, content)
    if member.isdir() or member.type == _DUMPED_FOLDER:
        return Folder(metadata)
    if member.islnk():
        return HardLink(_path(member.linkname))
    if member.issym():
        target = _bytes(member.linkname)
        if not 0 < len(target) <= _MAX_SYMLINK_BYTES or b"\0" in target:
            raise ValueError(f"the symlink {member.name[:200]!r} has no valid target")
        return Symlink(metadata._replace(mode=0o777), target)
    if member.type not in _SPECIALS:
        raise ValueError(f"{member.name[:200]!r} has the unknown type {member.type!r}")
    device = 0 if member.isfifo() else os.makedev(member.devmajor, member.devminor)
    return Special(metadata, _SPECIALS[member.type], device)


def _metadata(member: TarInfo) -> Metadata:
    mode, uid, gid = stat.S_IMODE(member.mode), member.uid, member.gid
    if not 0 <= uid <= _MAX_ID:
        mode, uid = mode & ~stat.S_ISUID, _NOBODY
    if not 0 <= gid <= _MAX_ID:
        mode, gid = mode & ~stat.S_ISGID, _NOBODY
    # tarfile's own time is a float, which loses nanoseconds.
    mtime_s = Decimal(member.pax_headers.get("mtime") or member.mtime)
    if abs(mtime_s) >= 2**63:
        raise ValueError(f"{member.name[:200]!r} has no valid time")
    xattrs = {
        name: _bytes(value)
        for key, value in member.pax_headers.items()
        if key.startswith(XATTR_PREFIX) and is_kept_xattr(name := _bytes(key[len(XATTR_PREFIX) :]))
    }
    return Metadata(mode, uid, gid, int(mtime_s * 10**9), xattrs)


def _read_sparse(tar: TarFile, member: TarInfo) -> Iterator[bytes]:
    content = tar.extractfile(member)
    assert content is not None
    try:
        while piece := content.read(_MAX_HEADER_BYTES):
            yield piece
    except tarfile.TarError as error:
        raise InvalidRequest(f"the sparse file {member.name[:200]!r} is damaged: {error}") from None
