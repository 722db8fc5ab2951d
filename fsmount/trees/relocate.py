"""Fits a workspace's or a toolkit's layer to the image below it.

In OverlayFS a folder hides a symlink below it, so a toolkit's `lib/` would hide every library of
an image whose /lib leads to /usr/lib. Its files go where the symlink leads instead.
"""

from collections.abc import Iterator
from functools import partial

from dsec.errors import InvalidRequest
from dsec.fsmount.trees.model import (
    IMPLIED,
    Entry,
    Folder,
    Symlink,
    TreePath,
    find,
    follow,
    show_path,
)


def relocate(layer: Folder, below: Folder) -> Folder:
    """`layer` itself if it fits `below`, a result of `merge`, as it is. Else a tree that does.

    Folders that only lead to the layer's files also keep their owners and modes, as /tmp must.
    """
    if not any(_misfits(layer, below, (), below)):
        return layer
    fitted = Folder(layer.metadata)
    _pour(layer, (), fitted, (), below)
    return fitted


def cover_symlinks(folder: Folder, under: Folder) -> bool:
    """For an image's own layer, whose folders replace the symlinks below. Says if it has any.

    They are made opaque, so that `relocate` leaves them where they are.
    """
    found = False
    for name, entry in folder.children.items():
        if isinstance(entry, Folder) and _merges(entry):
            if isinstance(lower := under.children.get(name), Symlink):
                found = entry.opaque = True
            elif isinstance(lower, Folder):
                found |= cover_symlinks(entry, lower)
    return found


def _misfits(folder: Folder, under: Folder, parent: TreePath, below: Folder) -> Iterator[bool]:
    for name, entry in folder.children.items():
        if not _merges(entry) or name not in under.children:
            continue
        assert isinstance(entry, Folder)
        lower, path = under.children[name], (*parent, name)
        if isinstance(lower, Folder):
            yield entry.metadata == IMPLIED and lower.metadata._replace(mtime_ns=0) != IMPLIED
            yield from _misfits(entry, lower, path, below)
        else:
            yield _leads_to(path, below) is not None


def _merges(entry: Entry) -> bool:
    return isinstance(entry, Folder) and not entry.opaque and not entry.redirect


def _leads_to(path: TreePath, below: Folder) -> TreePath | None:
    """The folder that a symlink at `path` leads to. One that leads to none may be hidden."""
    if not isinstance(find(below, path), Symlink):
        return None
    target = follow(path, partial(find, below))
    return target if isinstance(find(below, target), Folder) else None


def _pour(folder: Folder, source: TreePath, fitted: Folder, at: TreePath, below: Folder) -> None:
    """Put the contents of `folder`, which was at `source`, at `at` in `fitted`."""
    into = _reach(fitted, at, source, below)
    for name, entry in folder.children.items():
        path, was_at = (*at, name), (*source, name)
        if not _merges(entry):
            if into.children.setdefault(name, entry) is not entry:
                raise _collision(was_at, path)
            continue
        assert isinstance(entry, Folder)
        target = _leads_to(path, below)
        if target is None and entry.metadata != IMPLIED:
            _reach(fitted, path, was_at, below).metadata = entry.metadata
        _pour(entry, was_at, fitted, path if target is None else target, below)


def _reach(fitted: Folder, path: TreePath, source: TreePath, below: Folder) -> Folder:
    folder = fitted
    for depth, name in enumerate(path, 1):
        if name not in folder.children:
            lower = find(below, path[:depth])
            folder.children[name] = Folder(lower.metadata if isinstance(lower, Folder) else IMPLIED)
        child = folder.children[name]
        if not isinstance(child, Folder) or not _merges(child):
            raise _collision(source, path[:depth])
        folder = child
    return folder


def _collision(source: TreePath, path: TreePath) -> InvalidRequest:
    through = "" if source == path else f" (one of them as {show_path(source)})"
    return InvalidRequest(
        f"through the image's symlinks, two of its files would be {show_path(path)}{through}; "
        "keep one of them"
    )
