"""From a copy of a sandbox's writable layer to a snapshot, whichever backend made the copy."""

import errno
from collections.abc import Iterable
from functools import partial
from typing import IO, NamedTuple

from msgspec.structs import replace

from dsec.backends.interface import SnapshotSpec
from dsec.errors import Conflict, DSecError, LimitExceeded, StorageFailed
from dsec.fsmount.composition import read_fitted
from dsec.fsmount.dropping import Rule
from dsec.fsmount.owners import Owners
from dsec.fsmount.trees.depth import add_layer
from dsec.fsmount.trees.model import MAX_PATH_DEPTH, File, walk
from dsec.fsmount.trees.stored import put_tree
from dsec.fsmount.writable_layer import Changes
from dsec.spec import Stack
from dsec.stacks import Packed
from dsec.store.layers import LayerStore
from dsec.units import format_size


class Copy(NamedTuple):
    """What `Plan.copy_out` wrote, and what it was told."""

    listing: IO[bytes]
    contents: IO[bytes]
    rules: list[Rule]
    owners: Owners
    # Those of the root that have a writable layer of their own.
    folders: Iterable[str] = ()


def store_copy(
    store: LayerStore, spec: SnapshotSpec, fitted: tuple[str, ...], copy: Copy
) -> Packed:
    """`fitted` are the layers as they were mounted, since the changes are to those. It blocks."""
    stack = spec.stack
    changes = Changes(copy.owners, copy.rules, partial(read_fitted, store, fitted, stack.on_host))
    changes.read(copy.listing.read(), copy.contents.fileno(), spec.most_files)
    dropped = changes.drop()
    for folder in filter(None, copy.folders):
        changes.drop_untouched(folder)
    # A guest could name the same contents over and over.
    files = {entry for _, entry in walk(changes.tree) if isinstance(entry, File)}
    if sum(file.size_bytes for file in files) > spec.most_bytes:
        raise explained(OSError(errno.EFBIG, ""), spec)
    if spec.packing.kind == "image":
        layers = add_layer(store, fitted, put_tree(store, changes.tree))
        stack = replace(stack, layers=layers, machine=())
    else:
        changes.fit_any_image()
        stack = Stack(layers=(put_tree(store, changes.tree),), workdir=stack.workdir)
    return Packed(stack=stack, dropped=dropped)


def explained(error: OSError, spec: SnapshotSpec) -> DSecError:
    advice = "remove some, or exclude them"
    match error.errno:
        case errno.EFBIG:
            return LimitExceeded(
                f"the changed files are over the limit of {format_size(spec.most_bytes)} "
                f"(limits.snapshot_bytes), with the holes of sparse ones; {advice}"
            )
        case errno.EMLINK:
            return LimitExceeded(
                f"over {spec.most_files} files have changed (limits.snapshot_files); remove some"
            )
        case errno.E2BIG:
            return LimitExceeded(
                "the changed files' names, symlinks and attributes are too long in all for "
                f"{spec.most_files} files (limits.snapshot_files); remove some"
            )
        case errno.ENAMETOOLONG:
            return LimitExceeded(f"a changed path has over {MAX_PATH_DEPTH} names; remove it")
        case errno.ETIME:
            return Conflict("the sandbox's processes did not come to rest; try again")
    return StorageFailed(f"can't {error.filename or 'copy the changes'}: {error.strerror}")
