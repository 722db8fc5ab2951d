"""A microVM's link to its cell, which routes for it and lends it its address.

So the gateway holds the cell to its rules, out of the guest's reach. And every guest has the same
addresses, so a fork has none to renew.
"""

import fcntl
import os
import socket
import struct
from functools import cache
from ipaddress import IPv4Address
from pathlib import Path

from pyroute2.netlink import rtnl
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

from dsec.qos.network import netlink
from dsec.qos.network.firewall import nft
from dsec.qos.network.namespaces import inside

TAP, MAC = "tap0", netlink.MAC
_CELL, _GUEST = IPv4Address("240.215.0.1"), IPv4Address("240.215.0.2")
# The guest's one card comes after its loopback.
_CARD = 2
_SET_LINK, _SET_PERSISTENT, _SET_OWNER = 0x400454CA, 0x400454CB, 0x400454CC
_TAP_WITH_OFFLOADS = 0x0002 | 0x1000 | 0x4000
# A refusal that is held back would be a hang.
_SETTINGS = {"ipv4/ip_forward": "1", "ipv4/icmp_ratemask": "0"}
_TRANSLATION = f"""
table ip dsec
delete table ip dsec
table ip dsec {{
    chain prerouting {{
        type nat hook prerouting priority dstnat
        iifname "eth0" dnat to {_GUEST}
    }}
    chain postrouting {{
        type nat hook postrouting priority srcnat
        oifname "eth0" masquerade
    }}
}}
"""


def add_tap(namespace: int, owner: int) -> None:
    """It lasts as long as the cell, and only `owner` can open it."""
    with inside(namespace), open("/dev/net/tun", "r+b", buffering=0) as tap:
        fcntl.ioctl(tap, _SET_LINK, struct.pack("16sH22x", TAP.encode(), _TAP_WITH_OFFLOADS))
        fcntl.ioctl(tap, _SET_OWNER, owner)
        fcntl.ioctl(tap, _SET_PERSISTENT, 1)
        for name, value in _SETTINGS.items():
            Path("/proc/sys/net", name).write_text(value)
        with netlink.open_netlink(None) as connection:
            netlink.send(connection, _link_requests(socket.if_nametoindex(TAP), _CELL, _GUEST))


def translate(namespace: int) -> None:
    """For a cell that has a link to the gateway. It blocks."""
    with inside(namespace):
        nft(_TRANSLATION)


def guest_requests() -> bytes:
    return _link_requests(_CARD, _GUEST, _CELL) + netlink.add_default_route(_CARD, _CELL)


def unrouted_count(cell_pid: int) -> int:
    """How many of the guest's packets the cell had no route for."""
    try:
        lines = Path(f"/proc/{cell_pid}/net/netstat").read_text().splitlines()
    except OSError:
        return 0
    names, counts = (line.split() for line in lines if line.startswith("IpExt:"))
    return int(counts[names.index("InNoRoutes")])


@cache
def _link_requests(index: int, own: IPv4Address, far: IPv4Address) -> bytes:
    name = netlink.encode(ifinfmsg, rtnl.RTM_SETLINK, 0, {"IFLA_ADDRESS": MAC}, index=index)
    quiet = netlink.keep_quiet(index) if os.path.exists("/proc/net/if_inet6") else b""
    up = netlink.bring_up(index) + netlink.add_address(index, own)
    return name + quiet + up + netlink.add_neighbour(index, far)
