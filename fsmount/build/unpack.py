"""Makes the layer that has the effect of unpacking a tar over the layers below."""

import stat
from typing import IO

from dsec.errors import InvalidRequest, LimitExceeded
from dsec.fsmount.build.tars import HardLink, read_tar
from dsec.fsmount.build.workshop import Workshop
from dsec.fsmount.trees.merge import merge
from dsec.fsmount.trees.model import (
    IMPLIED,
    WHITEOUT,
    Entry,
    Folder,
    Special,
    Symlink,
    TreePath,
    Whiteout,
    find,
    follow,
    show_path,
    walk,
)

WHITEOUT_PREFIX, OPAQUE_NAME = b".wh.", b".wh..wh..opq"


class Unpacked:
    """With `below`, a result of `merge`, the tar is an image's layer, and may have whiteouts."""

    def __init__(self, tar: IO[bytes], shop: Workshop, below: Folder | None = None) -> None:
        self.tree = Folder(IMPLIED)
        # If not, the tree is the same over any image.
        self.depends_on_below = False
        self._below = below or merge([])
        self._max_count = shop.limits.layer_files
        self._count = 0
        self._lower_names: dict[Entry, list[TreePath]] | None = None
        for path, entry in read_tar(tar, shop, needs_end=below is None):
            self._count_one()
            if not path:
                self._set_root(entry)
            elif below and path[-1].startswith(WHITEOUT_PREFIX):
                self._delete(path)
            else:
                self._add(path, self._linked(path, entry) if isinstance(entry, HardLink) else entry)

    def _count_one(self) -> None:
        self._count += 1
        if self._count > self._max_count:
            raise LimitExceeded(
                f"it has more than {self._max_count} files, "
                "which is `layer_files` under [limits] in dsec.toml"
            )

    def _set_root(self, entry: Entry | HardLink) -> None:
        if not isinstance(entry, Folder):
            raise InvalidRequest("the archive's root is not a folder")
        self.tree.metadata = entry.metadata

    def _add(self, path: TreePath, entry: Entry) -> None:
        children = self._folder(self._parent(path), path).children
        old = children.get(path[-1])
        if isinstance(entry, Folder) and isinstance(old, Folder):
            old.metadata = entry.metadata
            return
        if isinstance(entry, Folder):
            entry.opaque = old is not None
        elif isinstance(entry, Special) and (entry.kind, entry.device) == (stat.S_IFCHR, 0):
            # OverlayFS would take it for one anyway.
            entry = WHITEOUT
        children[path[-1]] = entry

    def _delete(self, path: TreePath) -> None:
        """Only what lies below is deleted, even if the tar's own entries came first."""
        parent, name = self._parent(path), path[-1].removeprefix(WHITEOUT_PREFIX)
        if name in (b"", b".", b".."):
            raise InvalidRequest(f"the archive's whiteout {show_path(path)!r} names no file")
        if not isinstance(self._entry(parent), Folder):
            return
        folder = self._folder(parent, path)
        if path[-1] != OPAQUE_NAME:
            _hide(folder, name)
        elif parent:
            folder.opaque = True
        else:
            # OverlayFS ignores the mark on a root.
            self.depends_on_below = True
            for name in self._below.children:
                _hide(folder, name)

    def _linked(self, path: TreePath, link: HardLink) -> Entry:
        target = (*self._parent(link.target), *link.target[-1:])
        entry = self._entry(target)
        if entry is None or isinstance(entry, Folder):
            raise InvalidRequest(
                f"the archive's {show_path(path)!r} is a hard link to "
                f"{show_path(link.target)!r}, which is not a file"
            )
        if find(self.tree, target) is None:
            # Links can't span layers, so the file comes up into this one under all its names.
            for name in self._names_below(entry):
                if self._entry(name) is entry:
                    self._add(name, entry)
        return entry

    def _names_below(self, entry: Entry) -> list[TreePath]:
        if self._lower_names is None:
            self._lower_names = {}
            for path, each in walk(self._below):
                self._lower_names.setdefault(each, []).append(path)
        return self._lower_names[entry]

    def _entry(self, path: TreePath) -> Entry | None:
        """What is at `path` by now, in this layer or below it."""
        own: Entry | None = self.tree
        hidden = False
        for name in path:
            if own is None:
                break
            if not isinstance(own, Folder):
                return None
            hidden |= own.opaque
            own = own.children.get(name)
        if own is not None or hidden:
            return None if isinstance(own, Whiteout) else own
        self.depends_on_below = True
        return find(self._below, path)

    def _parent(self, path: TreePath) -> TreePath:
        """The image's symlinks are followed, within its root. The archive's own are refused."""
        if isinstance(find(self.tree, path[:-1]), Folder):
            return path[:-1]

        def entry_at(step: TreePath) -> Entry | None:
            if isinstance(find(self.tree, step), Symlink):
                raise InvalidRequest(
                    f"the archive's path {show_path(path)!r} "
                    f"leads through its own symlink {show_path(step)!r}"
                )
            return self._entry(step)

        return follow(path[:-1], entry_at)

    def _folder(self, path: TreePath, needed_by: TreePath) -> Folder:
        """A folder that the tar does not list stays as it is below."""
        folder = self.tree
        for depth, name in enumerate(path, 1):
            child = folder.children.get(name)
            if not isinstance(child, Folder):
                lower = self._entry(path[:depth])
                if lower is not None and not isinstance(lower, Folder):
                    raise InvalidRequest(
                        f"the archive's path {show_path(needed_by)!r} "
                        f"leads through the file {show_path(path[:depth])!r}"
                    )
                self._count_one()
                child = Folder(lower.metadata if lower else IMPLIED, opaque=child is not None)
                folder.children[name] = child
            folder = child
        return folder


def _hide(folder: Folder, name: bytes) -> None:
    own = folder.children.setdefault(name, WHITEOUT)
    if isinstance(own, Folder):
        own.opaque = True
