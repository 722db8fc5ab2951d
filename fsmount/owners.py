"""Turns the ids in a layer, which are as seen inside, into the launcher's, and back."""

import struct
from collections.abc import Callable
from dataclasses import dataclass

from dsec.fsmount.trees.model import Metadata, is_kept_xattr

_NOBODY = 65534
_CAPABILITY = b"security.capability"
# A capability of version 3 ends in the id of the root that it holds for. Version 2 is for any.
_V2, _V3, _V2_BYTES = b"\x02", b"\x03", 20
_ACL_PREFIX, _ACL_HEADER_BYTES = b"system.posix_acl_", 4
# Kind, permissions, id. Only the kinds for a named user or group have an id.
_ACL_ENTRY, _ACL_NAMED = struct.Struct("<HHI"), (2, 8)


@dataclass(frozen=True)
class Owners:
    privileged: bool
    # The launcher's id for root inside, and how many ids there are. With one, all is root's.
    first: int
    count: int

    @property
    def markers(self) -> str:
        """How the names of OverlayFS's own attributes start."""
        return "trusted.overlay." if self.privileged else "user.overlay."

    def outside(self, metadata: Metadata) -> Metadata:
        """Without the attributes that the launcher can't set."""
        xattrs = {}
        for name, value in metadata.xattrs.items():
            if name == _CAPABILITY and len(value) >= _V2_BYTES:
                xattrs[name] = value[:3] + _V3 + value[4:_V2_BYTES] + struct.pack("<I", self.first)
            elif name.startswith(_ACL_PREFIX):
                xattrs |= {name: _map_acl(value, self._outside)} if self.count > 1 else {}
            elif name.startswith(b"user."):
                xattrs[name] = value
        uid, gid = self._outside(metadata.uid), self._outside(metadata.gid)
        return Metadata(metadata.mode, uid, gid, metadata.mtime_ns, xattrs)

    def inside(self, metadata: Metadata) -> Metadata:
        xattrs = {}
        for name, value in metadata.xattrs.items():
            if name == _CAPABILITY:
                xattrs[name] = value[:3] + _V2 + value[4:_V2_BYTES]
            elif name.startswith(_ACL_PREFIX):
                xattrs[name] = _map_acl(value, self._inside)
            elif is_kept_xattr(name):
                xattrs[name] = value
        uid, gid = self._inside(metadata.uid), self._inside(metadata.gid)
        return Metadata(metadata.mode, uid, gid, metadata.mtime_ns, xattrs)

    def _outside(self, number: int) -> int:
        return self.first + (number if number < self.count else self._stranger)

    def _inside(self, number: int) -> int:
        return number - self.first if 0 <= number - self.first < self.count else self._stranger

    @property
    def _stranger(self) -> int:
        return _NOBODY if self.count > _NOBODY else 0


def _map_acl(acl: bytes, change: Callable[[int], int]) -> bytes:
    if (len(acl) - _ACL_HEADER_BYTES) % _ACL_ENTRY.size:
        return acl
    return acl[:_ACL_HEADER_BYTES] + b"".join(
        _ACL_ENTRY.pack(kind, rights, change(number) if kind in _ACL_NAMED else number)
        for kind, rights, number in _ACL_ENTRY.iter_unpack(acl[_ACL_HEADER_BYTES:])
    )
