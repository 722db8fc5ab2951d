"""Ends a sandbox's connections from outside, so that a process that only reads learns of it too."""

import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address

from pyroute2.netlink import NLM_F_DUMP, NLM_F_REQUEST

from dsec.qos.network import netlink
from dsec.qos.network.addresses import Address

_SOCK_DIAG, _LIST, _DESTROY = 4, 20, 21
_PROTOCOLS = {"tcp": socket.IPPROTO_TCP, "udp": socket.IPPROTO_UDP}
# Established, connecting, and those that are closed in one direction.
_STATES = sum(1 << state for state in (1, 2, 4, 5, 8))
# The kernel names a socket by 48 bytes, and wants the same back. The far port and address are here.
_NAME = struct.Struct("!2xH16x16s12x")


def cut(namespace: int, is_allowed: Callable[[Address, str, int], bool]) -> None:
    """On a kernel that can't do this, such a connection is reset when it next sends."""
    with suppress(OSError), netlink.open_netlink(namespace, _SOCK_DIAG) as connection:
        for family in netlink.FAMILIES.values():
            for protocol, number in _PROTOCOLS.items():
                head = struct.pack("=BB2xI", family, number, _STATES)
                listing = _request(_LIST, NLM_F_DUMP, head + bytes(_NAME.size))
                for found in list(netlink.dump(connection, listing)):
                    name = found[netlink.HEADER.size + 4 :][: _NAME.size]
                    port, packed = _NAME.unpack(name)
                    far = ip_address(packed[:4] if family == socket.AF_INET else packed)
                    if not is_allowed(getattr(far, "ipv4_mapped", None) or far, protocol, port):
                        with suppress(FileNotFoundError):
                            netlink.send(connection, _request(_DESTROY, 0, head + name))


def _request(verb: int, how: int, body: bytes) -> bytes:
    length = netlink.HEADER.size + len(body)
    return netlink.HEADER.pack(length, verb, NLM_F_REQUEST | how, 0, 0) + body
