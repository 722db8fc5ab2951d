"""Tells from a file's first sector whether a full VM can boot it."""

import struct
from typing import Literal, NamedTuple

from dsec.errors import InvalidRequest

SECTOR_BYTES = 512
# The magic, where the name of a backing file is, the size, encryption, and features it can't lack.
_QCOW2 = struct.Struct(">4sIQ8xQI36xQ")
_QCOW2_MAGIC, _EXTERNAL_DATA = b"QFI\xfb", 4
_OTHER_MAGICS = (b"KDMV", b"vhdxfile", b"conectix", b"<<< Oracle", b"\x3a\xff\x26\xed")
# A BIOS boots no disk whose first sector ends otherwise.
_BOOT_MARK = b"\x55\xaa"
_CONVERT = "convert it with `qemu-img convert -O qcow2`"


class Disk(NamedTuple):
    format: Literal["raw", "qcow2"]
    # As its guest sees it.
    size_bytes: int


def examine(sector: bytes, file_bytes: int, label: str) -> Disk:
    if sector.startswith(_OTHER_MAGICS):
        raise InvalidRequest(f"{label} is neither raw nor qcow2; {_CONVERT}")
    if len(sector) < _QCOW2.size or not sector.startswith(_QCOW2_MAGIC):
        if sector[SECTOR_BYTES - len(_BOOT_MARK) :] != _BOOT_MARK:
            raise InvalidRequest(
                f"{label} is not qcow2, nor a raw disk with a boot sector; import a whole disk, "
                "and unpack it first if it is compressed"
            )
        return Disk("raw", file_bytes)
    _, version, backing, size_bytes, is_encrypted, features = _QCOW2.unpack_from(sector)
    if backing or is_encrypted or (version > 2 and features & _EXTERNAL_DATA):
        raise InvalidRequest(f"{label} needs another file or a key; {_CONVERT}")
    return Disk("qcow2", size_bytes)
