"""A full VM's disk: the file in its image's /disk, under those that snapshots have added.

They form a qcow2 chain. Each is read where it lies in its layer, so only what is used is fetched.
All of it blocks.
"""

import os
import struct
import subprocess
from collections.abc import Sequence
from functools import partial

from dsec.backends.vm import support
from dsec.backends.vm.shape import Drive
from dsec.errors import DSecError, InvalidRequest, LimitExceeded
from dsec.fsmount.erofs.reader import StoredFile
from dsec.fsmount.trees.depth import add_layer
from dsec.fsmount.trees.merge import merge
from dsec.fsmount.trees.model import IMPLIED, File, Folder, Metadata, find, read_range
from dsec.fsmount.trees.stored import put_tree, read_tree
from dsec.store.layers import LayerStore

_FOLDER, _CHANGES = b"disk", b".changes-"
_MAX_CHAIN = 64
_SECTOR_BYTES = 512
# The magic, where the name of a backing file is, the size, encryption, and features it can't lack.
_QCOW2 = struct.Struct(">4sIQ8xQI36xQ")
_QCOW2_MAGIC, _EXTERNAL_DATA = b"QFI\xfb", 4
_OTHER_MAGICS = (b"KDMV", b"vhdxfile", b"conectix", b"<<< Oracle", b"\x3a\xff\x26\xed")
# A BIOS boots no disk whose first sector ends otherwise.
_BOOT_MARK = b"\x55\xaa"
_CONVERT = "convert it with `qemu-img convert -O qcow2`"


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
        head = store.open(layer).read(file.offset, min(file.size_bytes, _SECTOR_BYTES))
        is_qcow2, size_bytes = _examine(head, file.size_bytes, image)
        drives.append(
            Drive(
                layer=layer,
                offset=file.offset,
                size_bytes=file.size_bytes + -file.size_bytes % _SECTOR_BYTES,
                format="qcow2" if is_qcow2 else "raw",
            )
        )
    return drives, size_bytes


def _examine(head: bytes, file_bytes: int, image: str) -> tuple[bool, int]:
    if head.startswith(_OTHER_MAGICS):
        raise InvalidRequest(f"the disk of {image} is neither raw nor qcow2; {_CONVERT}")
    if len(head) < _QCOW2.size or not head.startswith(_QCOW2_MAGIC):
        if head[_SECTOR_BYTES - len(_BOOT_MARK) :] != _BOOT_MARK:
            raise InvalidRequest(
                f"the file in {image} is not qcow2, nor a raw disk with a boot sector; import a "
                "whole disk, and unpack it first if it is compressed"
            )
        return False, file_bytes
    _, version, backing, size_bytes, is_encrypted, features = _QCOW2.unpack_from(head)
    if backing or is_encrypted or (version > 2 and features & _EXTERNAL_DATA):
        raise InvalidRequest(f"the disk of {image} needs another file or a key; {_CONVERT}")
    return True, size_bytes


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
