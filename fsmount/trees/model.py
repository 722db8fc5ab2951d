"""The entries of a layer. Names are bytes, as in the kernel, and ids are as seen inside.

A tree is its root `Folder`. Hard links are one entry under several names. Trees share entries, so
only whoever is building a tree may change it.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from dsec.errors import Conflict, InvalidRequest
from dsec.units import MIB

# The names from the root down. The root itself is ().
TreePath = tuple[bytes, ...]

MAX_PATH_DEPTH = 256
MAX_NAME_BYTES = 255
# As in the kernel.
_MAX_SYMLINKS = 40
# Each is looked up from the root, so the 80,000 that 40 symlinks can hold would take minutes.
_MAX_FOLLOWED_NAMES = 1024


class Metadata(NamedTuple):
    # Permissions, with the setuid, setgid and sticky bits, and without the type.
    mode: int = 0o755
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    # Only those that pass `is_kept_xattr` are written.
    xattrs: Mapping[bytes, bytes] = MappingProxyType({})


# Of a folder that is in a layer only to hold something else.
IMPLIED = Metadata()


@dataclass(eq=False, slots=True)
class File:
    metadata: Metadata
    size_bytes: int
    # Each call gives the whole content anew, in pieces.
    read: Callable[[], Iterable[bytes]]


@dataclass(eq=False, slots=True)
class Symlink:
    metadata: Metadata
    target: bytes


@dataclass(eq=False, slots=True)
class Special:
    """A named pipe, a socket or a device."""

    metadata: Metadata
    # stat.S_IFIFO, S_IFSOCK, S_IFCHR or S_IFBLK.
    kind: int
    # As `os.makedev` gives it.
    device: int = 0


class Whiteout:
    """Deletes what the layers below have under its name."""

    __slots__ = ()


class Folder:
    """It is merged with the folder that the layers below have in its place.

    An `opaque` one is merged with none. One with a `redirect` was renamed, and is merged with the
    folder of that name beside it, or of that path if it starts with a slash.
    """

    __slots__ = ("_children", "metadata", "opaque", "redirect")

    def __init__(
        self,
        metadata: Metadata,
        children: "Children | Callable[[], Children] | None" = None,
        *,
        opaque: bool = False,
        redirect: bytes | None = None,
    ) -> None:
        """`children` may be a function, which is called when they are first needed."""
        self.metadata = metadata
        self._children = {} if children is None else children
        self.opaque = opaque
        self.redirect = redirect

    @property
    def children(self) -> "Children":
        if not isinstance(self._children, dict):
            self._children = self._children()
        return self._children


Entry = Folder | File | Symlink | Special | Whiteout
Children = dict[bytes, Entry]
WHITEOUT = Whiteout()


def walk(folder: Folder, start: TreePath = ()) -> Iterator[tuple[TreePath, Entry]]:
    """All that is below `folder`, depth first and by name, each folder before its contents."""
    pending = [(start, iter(sorted(folder.children.items())))]
    while pending:
        parent, rest = pending[-1]
        for name, entry in rest:
            path = (*parent, name)
            yield path, entry
            if isinstance(entry, Folder):
                pending.append((path, iter(sorted(entry.children.items()))))
                break
        else:
            pending.pop()


def find(root: Folder, path: TreePath) -> Entry | None:
    """The entry at `path`. No symlink is followed."""
    entry: Entry | None = root
    for name in path:
        entry = entry.children.get(name) if isinstance(entry, Folder) else None
    return entry


def follow(path: TreePath, entry_at: Callable[[TreePath], Entry | None]) -> TreePath:
    """Where `path` leads once every symlink in it is followed, never out of the root."""
    done: TreePath = ()
    rest, followed, name_count = list(reversed(path)), 0, len(path)
    while rest:
        name = rest.pop()
        if name == b"..":
            done = done[:-1]
        elif isinstance(link := entry_at((*done, name)), Symlink):
            if (followed := followed + 1) > _MAX_SYMLINKS:
                raise InvalidRequest(f"{show_path(path)} leads through a loop of symlinks")
            done = () if link.target.startswith(b"/") else done
            rest += reversed(target := split_path(link.target))
            if (name_count := name_count + len(target)) > _MAX_FOLLOWED_NAMES:
                raise InvalidRequest(f"{show_path(path)} leads through symlinks that are too long")
        else:
            done = (*done, name)
    return done


def split_path(path: bytes) -> TreePath:
    return tuple(name for name in path.split(b"/") if name not in (b"", b"."))


def show_path(path: TreePath) -> str:
    """For messages and JSON: it starts with a slash, and bytes that are not UTF-8 are escaped."""
    return (b"/" + b"/".join(path)).decode(errors="backslashreplace")


def is_kept_xattr(name: bytes) -> bool:
    """OverlayFS's own are not, since they could forge deletions. Nor is a host's SELinux label."""
    if name.startswith((b"trusted.overlay.", b"user.overlay.")) or name == b"security.selinux":
        return False
    return name.startswith((b"user.", b"trusted.", b"security.")) or name in (
        b"system.posix_acl_access",
        b"system.posix_acl_default",
    )


def read_range(descriptor: int, offset: int, size_bytes: int) -> Iterator[bytes]:
    """Part of an open file, in pieces. With `functools.partial` it makes a `File.read`."""
    end = offset + size_bytes
    while offset < end:
        piece = os.pread(descriptor, min(end - offset, MIB), offset)
        if not piece:
            raise Conflict("a file ended early while it was read")
        offset += len(piece)
        yield piece
