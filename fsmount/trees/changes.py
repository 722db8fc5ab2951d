"""What a layer changes in the merged tree below it."""

import hashlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from dsec.fsmount.trees.merge import Place, lay_over, top_of
from dsec.fsmount.trees.model import (
    Children,
    Entry,
    File,
    Folder,
    Special,
    Symlink,
    TreePath,
    Whiteout,
    walk,
)


class Change(NamedTuple):
    kind: Literal["added", "changed", "deleted"]
    path: TreePath


def changes(before: Folder, after: Folder, parent: TreePath = ()) -> Iterator[Change]:
    """Between two results of `merge`, in the order of `walk`.

    Contents are read only where all else is equal. A folder's time does not count, and a deleted
    folder is listed without its contents.
    """
    for name in sorted(before.children.keys() | after.children.keys()):
        path, old, new = (*parent, name), before.children.get(name), after.children.get(name)
        if new is None:
            yield Change("deleted", path)
        elif new is old or _equal(old, new):
            continue
        elif isinstance(old, Folder) and isinstance(new, Folder):
            if old.metadata._replace(mtime_ns=0) != new.metadata._replace(mtime_ns=0):
                yield Change("changed", path)
            yield from changes(old, new, path)
        else:
            yield Change("added" if old is None else "changed", path)
            if isinstance(new, Folder):
                yield from (Change("added", inner) for inner, _ in walk(new, path))


def _equal(old: Entry | None, new: Entry) -> bool:
    if isinstance(old, File) and isinstance(new, File):
        alike = (old.metadata, old.size_bytes) == (new.metadata, new.size_bytes)
        return alike and _checksum(old) == _checksum(new)
    if isinstance(old, Symlink) and isinstance(new, Symlink):
        return (old.metadata, old.target) == (new.metadata, new.target)
    if isinstance(old, Special) and isinstance(new, Special):
        return (old.metadata, old.kind, old.device) == (new.metadata, new.kind, new.device)
    return False


def _checksum(file: File) -> bytes:
    checksum = hashlib.sha256()
    for piece in file.read():
        checksum.update(piece)
    return checksum.digest()


def changes_alone(below: Folder, layer: Folder) -> Folder:
    """The same changes as a layer for any image. `below` is a result of `merge`.

    A renamed folder gets its whole contents. A folder is opaque only if it replaced one, as
    OverlayFS marks new folders too, and they would hide what another image has there.
    """
    return Folder(layer.metadata, _alone(layer, lay_over(below, layer), top_of(below)))


def _alone(folder: Folder, after: Folder, before: Place) -> Children:
    children: Children = {}
    had = before.folder.children if before.folder else {}
    for name, entry in folder.children.items():
        if isinstance(entry, Folder):
            merged = after.children[name]
            assert isinstance(merged, Folder)
            if entry.opaque or entry.redirect:
                children[name] = Folder(entry.metadata, merged.children, opaque=name in had)
            else:
                children[name] = Folder(entry.metadata, _alone(entry, merged, before.child(name)))
        elif name in had or not isinstance(entry, Whiteout):
            children[name] = entry
    return children
