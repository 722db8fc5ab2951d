"""A full VM's disk: the file in its image's /disk, under those that snapshots have added.

They form a qcow2 chain. Each is read where it lies in its layer, so only what is used is fetched.
All of it blocks.
"""

import os
import subprocess
from collections.abc import Sequence
from functools import partial

from dsec.backends.vm import support
from dsec.backends.vm.shape import Drive
from dsec.disk_files import SECTOR_BYTES, examine
from dsec.errors import DSecError, InvalidRequest, LimitExceeded
from dsec.fsmount.erofs.reader import StoredFile
from dsec.fsmount.trees.depth import add_layer
from dsec.fsmount.trees.merge import merge
from dsec.fsmount.trees.model import IMPLIED, File, Folder, Metadata, find, read_range
from dsec.fsmount.trees.stored import put_tree, read_tree
from dsec.store.layers import LayerStore

_FOLDER, _CHANGES = b"disk", b".changes-"
_MAX_CHAIN = 64


def find_chain(store: LayerStore, layers: Sequence[str], image: str) -> tuple[list[Drive], int]:
    """From the top down, with the size that the guest sees."""
    trees = {layer: read_tree(store, layer) for layer in layers}
    folder = find(merge([trees[layer] for layer in layers]), (_FOLDER,))
    entries = folder.children if isinstance(folder, Folder) else {}
    files = {name: file for name, file in entries.items() if isinstance(file, StoredFile)}
    changes = sorted((name for name in files if name.startswith(_CHANGES)), reverse=True)
    if len(bases := [name for name in files if name not in changes]) != 1:
        raise InvalidRequest(
            f"a full VM's image has one file in /disk, and {image} has {len(bases)}; "
            "make one with `dimage disk FILE NAME`"
        )
    if len(changes) > _MAX_CHAIN:
        raise LimitExceeded(f"{image} has over {_MAX_CHAIN} snapshots of its disk")
    drives, size_bytes = [], 0
    for name in (*changes, *bases):
        file = files[name]
        layer = next(key for key, tree in trees.items() if find(tree, (_FOLDER, name)) is file)
        head = store.open(layer).read(file.offset, min(file.size_bytes, SECTOR_BYTES))
        kind, size_bytes = examine(head, file.size_bytes, f"the disk of {image}")
        drives.append(
            Drive(
                layer=layer,
                offset=file.offset,
                size_bytes=file.size_bytes + -file.size_bytes % SECTOR_BYTES,
                format=kind,
            )
        )
    return drives, size_bytes


def make_top(path: str, size_bytes: int) -> None:
    """It names no backing file: the monitor is told the chain."""
    command = [support.program("qemu-img"), "create", "-qf", "qcow2", path, str(size_bytes)]
    if (done := subprocess.run(command, capture_output=True, check=False)).returncode:
        raise DSecError(f"can't make its disk: {done.stderr.decode(errors='replace').strip()}")


def add_top(store: LayerStore, layers: Sequence[str], below: int, path: str) -> tuple[str, ...]:
    """The stack with this file over a chain of `below` others."""
    if below > _MAX_CHAIN:
        raise LimitExceeded(f"a disk takes at most {_MAX_CHAIN} snapshots, one on top of the other")
    with open(path, "rb") as top:
        size_bytes = os.fstat(top.fileno()).st_size
        file = File(Metadata(0o644), size_bytes, partial(read_range, top.fileno(), 0, size_bytes))
        folder = Folder(IMPLIED, {_CHANGES + b"%04d" % below: file})
        return add_layer(store, layers, put_tree(store, Folder(IMPLIED, {_FOLDER: folder})))
