"""Lays trees over one another, as OverlayFS does. Nothing is read until the result is."""

from collections.abc import Iterable
from functools import partial, reduce
from typing import NamedTuple

from dsec.fsmount.trees.model import (
    IMPLIED,
    Children,
    Folder,
    Metadata,
    TreePath,
    Whiteout,
    split_path,
)


class Place(NamedTuple):
    """What shows at one path of a tree, for the layer above to merge a folder with."""

    folder: Folder | None
    # The folder that shows through from the unknown layers under the tree, if any can.
    through: TreePath | None

    def child(self, name: bytes) -> "Place":
        entry = self.folder.children.get(name) if self.folder else None
        if entry is not None and not isinstance(entry, Folder):
            return NOWHERE
        if entry and entry.opaque:
            return Place(entry, None)
        source = entry.redirect if entry and entry.redirect else name
        if source.startswith(b"/"):
            return Place(entry, split_path(source))
        return Place(entry, None if self.through is None else (*self.through, source))

    def under(self, name: bytes, folder: Folder, top: "Place") -> "Place":
        """What `folder` is merged with, as the child `name` of one that is merged with this."""
        if folder.opaque:
            return NOWHERE
        if folder.redirect and folder.redirect.startswith(b"/"):
            return reduce(Place.child, split_path(folder.redirect), top)
        return self.child(folder.redirect or name)


NOWHERE = Place(None, None)


def top_of(tree: Folder) -> Place:
    return Place(tree, None if tree.opaque else ())


def merge(layers: Iterable[Folder], *, over_unknown: bool = False) -> Folder:
    """One tree that shows what the layers, bottom first, show together.

    By default nothing lies under them: the result has no whiteouts or redirects, and only its
    root is opaque. With `over_unknown`, as for the middle of a stack or over the host image, it
    is a layer that can take their place, with all their deletions and renames.
    """
    return reduce(lay_over, layers, Folder(Metadata(), opaque=not over_unknown))


def lay_over(below: Folder, layer: Folder) -> Folder:
    """One step of `merge`, whose result so far is `below`."""
    top = top_of(below)
    metadata = below.metadata if layer.metadata == IMPLIED else layer.metadata
    return Folder(metadata, partial(_children, layer, top, top), opaque=below.opaque)


def _children(upper: Folder, lower: Place, top: Place) -> Children:
    children = dict(lower.folder.children) if lower.folder else {}
    for name, entry in upper.children.items():
        if isinstance(entry, Folder):
            place = lower.under(name, entry, top)
            children[name] = merged = Folder(entry.metadata, partial(_children, entry, place, top))
            if place.through is None:
                merged.opaque = lower.through is not None
            elif lower.through is None or place.through != (*lower.through, name):
                merged.redirect = b"/" + b"/".join(place.through)
        elif isinstance(entry, Whiteout) and lower.through is None:
            children.pop(name, None)
        else:
            children[name] = entry
    return children
