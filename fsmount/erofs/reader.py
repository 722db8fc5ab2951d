"""Reads the images that `writer.py` makes, each folder and file only when it is used."""

import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from dsec.errors import StorageFailed
from dsec.fsmount.erofs import structures as disk
from dsec.fsmount.erofs.structures import BLOCK_BYTES, DIRENT, INODE, SLOT_BYTES
from dsec.fsmount.trees.model import (
    WHITEOUT,
    Children,
    Entry,
    File,
    Folder,
    Metadata,
    Special,
    Symlink,
)
from dsec.units import MIB

# Takes an offset and a size.
ReadAt = Callable[[int, int], bytes]


@dataclass(eq=False, slots=True)
class StoredFile(File):
    # Where its content starts in the image.
    offset: int


def read_image(read: ReadAt) -> Folder:
    superblock = read(disk.SUPERBLOCK_OFFSET, disk.SUPERBLOCK.size)
    magic, _, _, root_nid, _, _ = disk.SUPERBLOCK.unpack(superblock)
    root = _Image(read).entry(root_nid) if magic == disk.MAGIC else None
    if not isinstance(root, Folder):
        raise StorageFailed("a layer is not an EROFS image")
    return root


class _Image:
    def __init__(self, read: ReadAt) -> None:
        self._read = read
        self._linked: dict[int, Entry] = {}

    def entry(self, nid: int) -> Entry:
        if nid in self._linked:
            return self._linked[nid]
        offset = nid * SLOT_BYTES
        layout, xattr_count, mode, size, block, _, uid, gid, seconds, ns, links = INODE.unpack(
            self._read(offset, INODE.size)
        )
        xattr_bytes = disk.xattr_bytes(xattr_count)
        xattrs = _unpack_xattrs(self._read(offset + INODE.size, xattr_bytes)) if xattr_bytes else {}
        start = offset + INODE.size + xattr_bytes if layout == disk.INLINE else block * BLOCK_BYTES
        opaque, redirect = disk.OPAQUE in xattrs, xattrs.get(disk.REDIRECT)
        for marker in (disk.OPAQUE, disk.REDIRECT, disk.ORIGIN):
            xattrs.pop(marker, None)
        metadata = Metadata(stat.S_IMODE(mode), uid, gid, seconds * 10**9 + ns, xattrs)

        entry: Entry
        match stat.S_IFMT(mode):
            case stat.S_IFDIR:
                children = partial(self._children, start, size)
                return Folder(metadata, children, opaque=opaque, redirect=redirect)
            case stat.S_IFCHR if block == 0:
                return WHITEOUT
            case stat.S_IFREG:
                entry = StoredFile(metadata, size, partial(self._content, start, size), start)
            case stat.S_IFLNK:
                entry = Symlink(metadata, self._read(start, size))
            case kind:
                entry = Special(metadata, kind, disk.decode_device(block))
        if links > 1:
            self._linked[nid] = entry
        return entry

    def _children(self, start: int, size_bytes: int) -> Children:
        children = {}
        for done in range(0, size_bytes, BLOCK_BYTES):
            block = self._read(start + done, min(BLOCK_BYTES, size_bytes - done))
            dirents = list(DIRENT.iter_unpack(block[: DIRENT.unpack_from(block)[1]]))
            ends = [*(name_offset for _, name_offset, _ in dirents[1:]), len(block)]
            for (nid, name_offset, _), end in zip(dirents, ends, strict=True):
                name = block[name_offset:end].rstrip(b"\0")
                if name not in (b".", b".."):
                    children[name] = self.entry(nid)
        return children

    def _content(self, start: int, size_bytes: int) -> Iterator[bytes]:
        for done in range(0, size_bytes, MIB):
            yield self._read(start + done, min(MIB, size_bytes - done))


def _unpack_xattrs(packed: bytes) -> dict[bytes, bytes]:
    xattrs = {}
    offset = disk.XATTR_HEADER_BYTES
    while offset < len(packed):
        name_bytes, index, value_bytes = disk.XATTR.unpack_from(packed, offset)
        name = offset + disk.XATTR.size
        value, end = name + name_bytes, name + name_bytes + value_bytes
        xattrs[disk.XATTR_PREFIXES[index] + packed[name:value]] = packed[value:end]
        offset = end + -end % 4
    return xattrs
