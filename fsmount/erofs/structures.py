"""EROFS on disk, after the kernel's fs/erofs/erofs_fs.h, and OverlayFS's markers in it."""

import os
import stat
from struct import Struct

BLOCK_BITS = 12
BLOCK_BYTES = 1 << BLOCK_BITS
MAGIC = 0xE0F5E1E2
FEATURE_MTIME = 2

SUPERBLOCK_OFFSET = 1024
# magic, features, block bits, root's nid, inodes, blocks. All else is zero.
SUPERBLOCK = Struct("<I4xIBxHQ12xI88x")

# An inode's nid is its offset in these.
SLOT_BYTES = 32
# format, xattr count, mode, size, first block or device, number, uid, gid, mtime, its ns, links.
INODE = Struct("<HHH2xQIIIIqII16x")
# Formats: the 64-byte inode, with its content in blocks or right after its xattrs.
PLAIN, INLINE = 1, 1 | 2 << 1

# nid, offset of the name in the block, type.
DIRENT = Struct("<QHBx")
DIRENT_TYPES = {
    stat.S_IFREG: 1,
    stat.S_IFDIR: 2,
    stat.S_IFCHR: 3,
    stat.S_IFBLK: 4,
    stat.S_IFIFO: 5,
    stat.S_IFSOCK: 6,
    stat.S_IFLNK: 7,
}

XATTR_HEADER_BYTES = 12
# Length of the name without its prefix, number of the prefix, length of the value.
XATTR = Struct("<BBH")
XATTR_PREFIXES = {
    1: b"user.",
    2: b"system.posix_acl_access",
    3: b"system.posix_acl_default",
    4: b"trusted.",
    6: b"security.",
}

OPAQUE = b"trusted.overlay.opaque"
REDIRECT = b"trusted.overlay.redirect"
# Without this, OverlayFS lists the whiteouts of a folder that only one layer has.
ORIGIN = b"trusted.overlay.origin"


def xattr_count(size_bytes: int) -> int:
    return size_bytes and (size_bytes - XATTR_HEADER_BYTES) // 4 + 1


def xattr_bytes(count: int) -> int:
    return count and XATTR_HEADER_BYTES + (count - 1) * 4


def encode_device(device: int) -> int:
    major, minor = os.major(device) & 0xFFF, os.minor(device) & 0xFFFFF
    return minor & 0xFF | major << 8 | (minor & ~0xFF) << 12


def decode_device(number: int) -> int:
    return os.makedev(number >> 8 & 0xFFF, number & 0xFF | number >> 12 & 0xFFF00)
