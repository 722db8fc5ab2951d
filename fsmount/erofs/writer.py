"""Lays a tree out as an EROFS image: inodes, then large folders, then the contents of files.

The image depends on the tree alone. Small folders and symlinks lie beside their inodes, but a
file's content never does, so that it can be mapped.
"""

import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from dsec.errors import Conflict, LimitExceeded
from dsec.fsmount.erofs import structures as disk
from dsec.fsmount.erofs.structures import BLOCK_BYTES, DIRENT, INODE, SLOT_BYTES
from dsec.fsmount.trees.model import (
    MAX_NAME_BYTES,
    MAX_PATH_DEPTH,
    Entry,
    File,
    Folder,
    Metadata,
    Special,
    Symlink,
    TreePath,
    Whiteout,
    is_kept_xattr,
    show_path,
    walk,
)
from dsec.store.chunks import LARGE_FILE_BYTES, Run

# Counts and lengths of xattrs are 16 bits wide, and block numbers 32.
_MAX_16, _MAX_32 = 0xFFFF, 0xFFFFFFFF


class Image(NamedTuple):
    """Both parts are whole blocks. Files are read as `data` is."""

    metadata: bytes
    data: Iterator[bytes]
    # By their offsets in `data`.
    runs: list[Run]


@dataclass(eq=False, slots=True)
class _Inode:
    entry: Entry
    path: TreePath
    kind: int
    xattrs: bytes
    links: int = 0
    size_bytes: int = 0
    inline: bool = False
    offset: int = 0
    block: int = 0
    # Of a folder: what it lists, and then that sorted and cut into blocks.
    names: dict[bytes, "_Inode"] = field(default_factory=dict)
    listing: list[list[bytes]] = field(default_factory=list)


def lay_out(root: Folder) -> Image:
    metadata, files = _lay_out(root)
    return Image(metadata, _contents(files), list(_runs(files)))


def find_places(root: Folder) -> tuple[bytes, list[tuple[int, Entry]]]:
    """The image's metadata, and the files that have content, by where each starts in the image."""
    metadata, files = _lay_out(root)
    return metadata, [(each.block * BLOCK_BYTES, each.entry) for each in files if each.size_bytes]


def _lay_out(root: Folder) -> tuple[bytes, list[_Inode]]:
    inodes = _gather(root)
    end = disk.SUPERBLOCK_OFFSET + disk.SUPERBLOCK.size
    for inode in inodes:
        end = _place(inode, end)
    files = sorted((inode for inode in inodes if inode.kind == stat.S_IFREG), key=_run_key)
    others = [inode for inode in inodes if inode.kind != stat.S_IFREG and not inode.inline]
    metadata_blocks = _allot(others, _blocks(end))
    blocks = _allot(files, metadata_blocks)
    if blocks > _MAX_32:
        raise LimitExceeded("a layer holds at most 16T")

    metadata = bytearray(metadata_blocks * BLOCK_BYTES)
    superblock = (disk.MAGIC, disk.FEATURE_MTIME, disk.BLOCK_BITS, inodes[0].offset // SLOT_BYTES)
    disk.SUPERBLOCK.pack_into(metadata, disk.SUPERBLOCK_OFFSET, *superblock, len(inodes), blocks)
    for number, inode in enumerate(inodes, 1):
        _write(metadata, inode, number)
    return bytes(metadata), files


def _gather(root: Folder) -> list[_Inode]:
    top = _new_inode(root, ())
    top.names, top.links = {b".": top, b"..": top}, 2
    inodes, parents = [top], [top]
    linked: dict[Entry, _Inode] = {}
    for path, entry in walk(root):
        del parents[len(path) :]
        parent = parents[-1]
        if len(path) > MAX_PATH_DEPTH or len(path[-1]) > MAX_NAME_BYTES:
            raise LimitExceeded(
                f"{show_path(path)[:200]}...: a path has at most {MAX_PATH_DEPTH} names, "
                f"each of at most {MAX_NAME_BYTES} bytes"
            )
        if (inode := linked.get(entry)) is None:
            inodes.append(inode := _new_inode(entry, path))
        inode.links += 1
        parent.names[path[-1]] = inode
        if isinstance(entry, Folder):
            inode.names = {b".": inode, b"..": parent}
            inode.links += 1
            parent.links += 1
            parents.append(inode)
        elif not isinstance(entry, Whiteout):
            linked[entry] = inode
    return inodes


def _new_inode(entry: Entry, path: TreePath) -> _Inode:
    if isinstance(entry, Whiteout):
        return _Inode(entry, path, stat.S_IFCHR, b"")
    xattrs = {name: value for name, value in entry.metadata.xattrs.items() if is_kept_xattr(name)}
    match entry:
        case File():
            kind, size_bytes = stat.S_IFREG, entry.size_bytes
        case Symlink():
            kind, size_bytes = stat.S_IFLNK, len(entry.target)
        case Special():
            kind, size_bytes = entry.kind, 0
        case Folder():
            kind, size_bytes = stat.S_IFDIR, 0
            xattrs |= _markers(entry) if path else {}
    return _Inode(entry, path, kind, _pack_xattrs(xattrs, path), size_bytes=size_bytes)


def _markers(folder: Folder) -> dict[bytes, bytes]:
    markers = {}
    if folder.opaque:
        markers[disk.OPAQUE] = b"y"
    elif folder.redirect:
        markers[disk.REDIRECT] = folder.redirect
    if any(isinstance(child, Whiteout) for child in folder.children.values()):
        markers[disk.ORIGIN] = b""
    return markers


def _pack_xattrs(xattrs: Mapping[bytes, bytes], path: TreePath) -> bytes:
    if not xattrs:
        return b""
    packed = bytearray(disk.XATTR_HEADER_BYTES)
    for name, value in sorted(xattrs.items()):
        room = disk.xattr_bytes(_MAX_16) - len(packed) - disk.XATTR.size - len(name)
        if len(name) > MAX_NAME_BYTES or len(value) > min(_MAX_16, room):
            raise LimitExceeded(
                f"{show_path(path)}: extended attributes hold under 64K each, and 256K in all"
            )
        index, prefix = next(p for p in disk.XATTR_PREFIXES.items() if name.startswith(p[1]))
        rest = name.removeprefix(prefix)
        packed += disk.XATTR.pack(len(rest), index, len(value)) + rest + value
        packed += bytes(-len(packed) % 4)
    return bytes(packed)


def _place(inode: _Inode, offset: int) -> int:
    """Give the inode a place at or after `offset`, and return where it ends."""
    if inode.kind == stat.S_IFDIR:
        _cut_listing(inode)
    length = INODE.size + len(inode.xattrs)
    if inode.kind in (stat.S_IFDIR, stat.S_IFLNK) and length + inode.size_bytes <= BLOCK_BYTES:
        inode.inline = True
        length += inode.size_bytes
    offset += -offset % SLOT_BYTES
    # The kernel reads inline content from the inode's own block.
    if offset % BLOCK_BYTES + length > BLOCK_BYTES:
        offset += -offset % BLOCK_BYTES
    inode.offset = offset
    return offset + length


def _cut_listing(inode: _Inode) -> None:
    used = BLOCK_BYTES
    for name in sorted(inode.names):
        if used + DIRENT.size + len(name) > BLOCK_BYTES:
            inode.listing.append([])
            used = 0
        inode.listing[-1].append(name)
        used += DIRENT.size + len(name)
    inode.size_bytes = (len(inode.listing) - 1) * BLOCK_BYTES + used


def _allot(inodes: list[_Inode], block: int) -> int:
    for inode in inodes:
        if inode.size_bytes:
            inode.block = block
            block += _blocks(inode.size_bytes)
    return block


def _blocks(size_bytes: int) -> int:
    return -(-size_bytes // BLOCK_BYTES)


def _write(image: bytearray, inode: _Inode, number: int) -> None:
    entry = inode.entry
    metadata = Metadata(mode=0) if isinstance(entry, Whiteout) else entry.metadata
    head = INODE.pack(
        disk.INLINE if inode.inline else disk.PLAIN,
        disk.xattr_count(len(inode.xattrs)),
        inode.kind | stat.S_IMODE(metadata.mode),
        inode.size_bytes,
        disk.encode_device(entry.device) if isinstance(entry, Special) else inode.block,
        number,
        metadata.uid,
        metadata.gid,
        *divmod(metadata.mtime_ns, 10**9),
        inode.links,
    )
    end = inode.offset + len(head) + len(inode.xattrs)
    image[inode.offset : end] = head + inode.xattrs
    start = end if inode.inline else inode.block * BLOCK_BYTES
    pieces = [entry.target] if isinstance(entry, Symlink) else _pack_listing(inode)
    for piece in pieces:
        image[start : start + len(piece)] = piece
        start += BLOCK_BYTES


def _pack_listing(inode: _Inode) -> Iterator[bytes]:
    for names in inode.listing:
        dirents, name_offset = [], len(names) * DIRENT.size
        for name in names:
            child = inode.names[name]
            nid = child.offset // SLOT_BYTES
            dirents.append(DIRENT.pack(nid, name_offset, disk.DIRENT_TYPES[child.kind]))
            name_offset += len(name)
        yield b"".join(dirents + names)


def _run_key(inode: _Inode) -> tuple[TreePath, bytes]:
    """A folder's small files lie together, and its large ones after them."""
    return inode.path[:-1], inode.path[-1] if inode.size_bytes >= LARGE_FILE_BYTES else b""


def _runs(files: list[_Inode]) -> Iterator[Run]:
    end = 0
    for (_, name), inodes in groupby(files, _run_key):
        start, end = end, end + BLOCK_BYTES * sum(_blocks(each.size_bytes) for each in inodes)
        yield Run(start, end, is_file=bool(name))


def _contents(files: list[_Inode]) -> Iterator[bytes]:
    for inode in files:
        assert isinstance(inode.entry, File)
        left = inode.size_bytes
        for piece in inode.entry.read() if left else ():
            left -= len(piece)
            if left < 0:
                break
            yield piece
        if left:
            raise Conflict(f"{show_path(inode.path)} changed its size while it was packed")
        yield bytes(-inode.size_bytes % BLOCK_BYTES)
