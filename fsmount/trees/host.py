"""The image `host` as a tree, so that layers over it can be compared with it and fitted to it."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from dsec.fsmount.skeleton import EMPTY_FOLDERS, SKELETON_LINKS, SYSTEM_FOLDERS
from dsec.fsmount.trees.model import (
    IMPLIED,
    Children,
    Entry,
    File,
    Folder,
    Metadata,
    Symlink,
    find,
    read_range,
    split_path,
)


@dataclass(eq=False, slots=True)
class HostFile(File):
    path: bytes
    status: os.stat_result


def host_tree() -> Folder:
    """It is read as it is used, and holds only what every user of this machine can read."""
    root = Folder(IMPLIED, _entries(b"", [name.encode() for name in SYSTEM_FOLDERS]))
    own: dict[str, Entry] = {name: Folder(Metadata(mode)) for name, mode in EMPTY_FOLDERS.items()}
    own |= {name: Symlink(Metadata(0o777), to.encode()) for name, to in SKELETON_LINKS.items()}
    for name, entry in sorted(own.items()):
        path = split_path(name.encode())
        if isinstance(parent := find(root, path[:-1]), Folder):
            parent.children[path[-1]] = entry
    return root


def _entries(folder: bytes, names: list[bytes] | None = None) -> Children:
    children: Children = {}
    with suppress(OSError):
        names = os.listdir(folder) if names is None else names
    for name in names or ():
        with suppress(OSError):
            if entry := _public_entry(folder + b"/" + name):
                children[name] = entry
    return children


def _public_entry(path: bytes) -> Entry | None:
    status = os.lstat(path)
    mode = status.st_mode
    metadata = Metadata(stat.S_IMODE(mode), status.st_uid, status.st_gid, status.st_mtime_ns)
    if stat.S_ISLNK(mode):
        return Symlink(metadata, os.readlink(path))
    if stat.S_ISDIR(mode):
        return Folder(metadata, partial(_entries, path) if mode & 0o005 == 0o005 else None)
    if stat.S_ISREG(mode) and mode & stat.S_IROTH:
        return HostFile(metadata, status.st_size, partial(_content, path, status), path, status)
    return None


def _content(path: bytes, seen: os.stat_result) -> Iterator[bytes]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        # Another file may have taken its place, and may be private.
        if os.path.samestat(os.fstat(descriptor), seen):
            yield from read_range(descriptor, 0, seen.st_size)
    finally:
        os.close(descriptor)
