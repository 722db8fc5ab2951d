"""Makes a layer of a copy of a sandbox's writable one, as `Plan.copy_out` writes it. It blocks.

A renamed folder is copied whole, so a layer never holds a redirect, and any node can use it.
"""

import stat
from collections.abc import Callable, Sequence
from functools import cache, partial

from dsec.frames import BadFrame, Fields
from dsec.fsmount.dropping import PLATFORM, Rule
from dsec.fsmount.owners import Owners
from dsec.fsmount.trees.model import (
    MAX_NAME_BYTES,
    MAX_PATH_DEPTH,
    WHITEOUT,
    Entry,
    File,
    Folder,
    Metadata,
    Special,
    Symlink,
    TreePath,
    Whiteout,
    find,
    read_range,
    show_path,
    walk,
)
from dsec.stacks import Dropped

_MAX_PATHS_TOLD = 100
_PATH_MAX = 4096


class Changes:
    def __init__(self, owners: Owners, rules: Sequence[Rule], below: Callable[[], Folder]) -> None:
        """`below` reads what the sandbox started with. It is called only if that matters."""
        self.tree = Folder(Metadata())
        self._owners = owners
        self._rules = rules
        self._below = cache(below)
        self._files: dict[int, File] = {}
        self._matched: dict[TreePath, str] = {}
        self._dropped: dict[TreePath, str] = {}

    def read(self, index: bytes, contents: int, most_entries: int = 2**62) -> None:
        """Files are read from the descriptor `contents` when the tree is stored.

        A guest may write anything, so an index that makes no sense raises `BadFrame`.
        """
        fields, parents, names = Fields(index), [self.tree], list[bytes]()
        while fields:
            name, target, depth, rule = fields.data(), fields.data(), *_numbers(fields, 2)
            entry = self._entry(fields, target, contents)
            if not depth and isinstance(entry, Folder):
                self.tree.metadata = entry.metadata
                continue
            is_name = name not in (b"", b".", b"..") and not (b"/" in name or b"\0" in name)
            is_within = 0 < depth <= min(len(parents), MAX_PATH_DEPTH) and rule < len(self._rules)
            if not (is_name and is_within and len(name) <= MAX_NAME_BYTES):
                raise BadFrame("an entry has no place in the tree")
            if (most_entries := most_entries - 1) < 0:
                raise BadFrame("there are too many entries")
            del parents[depth:], names[depth - 1 :]
            parents[-1].children[name] = entry
            names.append(name)
            if isinstance(entry, Folder):
                parents.append(entry)
            if rule >= 0:
                self._matched[tuple(names)] = self._rules[rule].reason

    def drop(self) -> Dropped:
        """What is dropped is gone: an older version of it does not come back. Deletions stay."""
        # From the deepest up, so that a folder is seen once it has been emptied.
        for path, reason in reversed(self._matched.items()):
            parent = find(self.tree, path[:-1])
            assert isinstance(parent, Folder)
            entry = parent.children[path[-1]]
            if reason != PLATFORM and isinstance(entry, Whiteout):
                continue
            lower = None if reason == PLATFORM else self._covered(path)
            if isinstance(entry, Folder) and isinstance(lower, Folder):
                continue
            if lower is None:
                del parent.children[path[-1]]
            else:
                parent.children[path[-1]] = WHITEOUT
            if not isinstance(entry, Folder | Whiteout):
                self._dropped[path] = reason
        first = sorted(self._dropped)[:_MAX_PATHS_TOLD]
        return Dropped(
            count=len(self._dropped), paths={show_path(path): self._dropped[path] for path in first}
        )

    def drop_untouched(self, folder: str) -> None:
        """A folder that is mounted apart has a writable layer, though nothing in it has changed."""
        entry = self.tree.children.get(folder.encode())
        if isinstance(entry, Folder) and not entry.children:
            lower = find(self._below(), (folder.encode(),))
            if isinstance(lower, Folder) and lower.metadata[:3] == entry.metadata[:3]:
                del self.tree.children[folder.encode()]

    def fit_any_image(self) -> None:
        """OverlayFS marks new folders opaque, which over another image would hide its own."""
        self.tree.metadata = Metadata()
        for path, entry in walk(self.tree):
            if isinstance(entry, Folder) and entry.opaque and find(self._below(), path) is None:
                entry.opaque = False

    def _covered(self, path: TreePath) -> Entry | None:
        """What would show at `path` without the entry that is there."""
        for depth in range(1, len(path)):
            if isinstance(folder := find(self.tree, path[:depth]), Folder) and folder.opaque:
                return None
        return find(self._below(), path)

    def _entry(self, fields: Fields, target: bytes, contents: int) -> Entry:
        renamed, mode, uid, gid, seconds, ns, size_bytes, device, offset = _numbers(fields, 9)
        xattrs = {}
        while name := fields.data():
            xattrs[name] = fields.data()
        metadata = Metadata(stat.S_IMODE(mode), uid, gid, seconds * 10**9 + ns, xattrs)
        metadata = self._owners.inside(metadata)
        match stat.S_IFMT(mode):
            case stat.S_IFDIR:
                is_marked = xattrs.get(f"{self._owners.markers}opaque".encode()) == b"y"
                return Folder(metadata, opaque=is_marked or bool(renamed))
            case stat.S_IFREG if size_bytes >= 0:
                file = File(metadata, size_bytes, partial(read_range, contents, offset, size_bytes))
                return self._files.setdefault(offset, file)
            case stat.S_IFLNK if 0 < len(target) < _PATH_MAX:
                return Symlink(metadata, target)
            case stat.S_IFCHR if not device:
                return WHITEOUT
            case stat.S_IFIFO | stat.S_IFSOCK | stat.S_IFCHR | stat.S_IFBLK as kind:
                return Special(metadata, kind, device)
        raise BadFrame("an entry is no kind of file")


def _numbers(fields: Fields, count: int) -> list[int]:
    return [fields.number() for _ in range(count)]
