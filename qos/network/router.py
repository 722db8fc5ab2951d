"""The gateway's network namespace, with a link to each sandbox and, if a rule needs it, the host.

So the host has one more interface however many sandboxes there are, and all of it goes with the
process. Without the filter it forwards nothing, and a sandbox has a route to the gateway alone.
"""

import errno
import os
import socket
from functools import cache

from dsec.errors import Unsupported
from dsec.qos.network import netlink
from dsec.qos.network.addresses import FIRST_INDEX, GATEWAY_SLOT, UPLINK_INDEX, UPLINKS, address_of
from dsec.qos.network.filter import ALLOWED_MARK, Filter
from dsec.qos.network.firewall import LINK_PREFIX, Firewall, nft
from dsec.qos.network.namespaces import OWN, inside, new_namespace, socket_in

_LOOPBACK, _KEEPER = 1, UPLINK_INDEX - 1
_SETTINGS = {
    "ipv4/ip_unprivileged_port_start": 0,
    "ipv4/conf/all/rp_filter": 1,
    "ipv6/conf/default/addr_gen_mode": 1,
    # A refusal that is held back would be a hang.
    "ipv4/icmp_ratemask": 0,
    "ipv6/icmp/ratelimit": 0,
    "ipv6/icmp/ratemask": "\n",
}
# It comes after fragments are put together, and before a connection is tracked.
_RULES = f"""
table inet dsec {{
    chain prerouting {{
        type filter hook prerouting priority raw
        iifname != "sandbox*" accept
        meta mark {ALLOWED_MARK} accept
        meta l4proto tcp reject with tcp reset
        reject
    }}
    chain postrouting {{
        type nat hook postrouting priority srcnat
        oifname "host" masquerade
    }}
}}
"""


class Router:
    def __init__(self, beside: int, allow_lists: Filter | None) -> None:
        """`beside` is the namespace of any sandbox."""
        self._is_filtered = on = allow_lists is not None
        forwarding = {"ipv4/ip_forward": int(on), "ipv6/conf/all/forwarding": int(on)}
        self._namespace = new_namespace(beside, _SETTINGS | forwarding)
        self._netlink = netlink.open_netlink(self._namespace)
        self._firewall: Firewall | None = None
        self._uplink = 0
        self._uplink_versions: set[int] = set()
        self._has_ipv6 = os.path.exists("/proc/net/if_inet6")
        own = netlink.add_address(_LOOPBACK, address_of(GATEWAY_SLOT))
        netlink.send(self._netlink, netlink.bring_up(_LOOPBACK), own)
        if allow_lists:
            with inside(self._namespace):
                nft(_RULES)
            # A block lasts only while some link is in it.
            keeper = netlink.new_pair("keeper", _KEEPER, "keeper2", 0, self._namespace)
            netlink.send(
                self._netlink,
                keeper,
                netlink.join_blocks(_KEEPER),
                netlink.add_filter(netlink.FROM_SANDBOXES, allow_lists.from_sandbox),
                netlink.add_filter(netlink.TO_SANDBOXES, allow_lists.to_sandbox),
            )

    def listen(self, kind: socket.SocketKind, port: int) -> socket.socket:
        listener = socket_in(self._namespace, socket.AF_INET, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((str(address_of(GATEWAY_SLOT)), port))
        return listener

    def link(self, slot: int, namespace: int) -> None:
        """The link ends with the sandbox's namespace."""
        index = FIRST_INDEX + slot
        pair = netlink.new_pair(f"sandbox{slot}", index, "eth0", FIRST_INDEX, namespace)
        netlink.send(self._netlink, pair, netlink.join_blocks(index) if self._is_filtered else b"")
        quiet = netlink.keep_quiet(FIRST_INDEX) if self._has_ipv6 else b""
        self._give_address(slot, namespace, 4, quiet + netlink.bring_up(FIRST_INDEX))

    def add_ipv6(self, slot: int, namespace: int) -> None:
        """Only for a sandbox with such a rule. Its tools would otherwise try it first, in vain."""
        netlink.send(self._netlink, netlink.add_address(_LOOPBACK, address_of(GATEWAY_SLOT, 6)))
        self._give_address(slot, namespace, 6, b"")

    def reaches_host(self, versions: set[int]) -> bool:
        return versions <= self._uplink_versions

    def reach_host(self, versions: set[int]) -> None:
        """It blocks. With no new version, it mends what has changed on the host since."""
        if not (versions := versions | self._uplink_versions):
            return
        if 6 in versions and not self._has_ipv6:
            raise Unsupported("this node's kernel has no IPv6")
        self._firewall = self._firewall or Firewall()
        self._uplink = self._uplink or self._link_host(self._firewall.claim_link())
        self._firewall.open(versions)
        index = socket.if_nametoindex(f"{LINK_PREFIX}{self._uplink}")
        for version in versions - self._uplink_versions:
            theirs = UPLINKS[version][2 * self._uplink]
            ours = theirs + 1
            with netlink.open_netlink(None) as host, netlink.open_netlink(self._namespace) as own:
                netlink.send(
                    host,
                    netlink.bring_up(index),
                    netlink.add_address(index, theirs),
                    netlink.add_neighbour(index, ours),
                )
                netlink.send(
                    own,
                    netlink.add_address(UPLINK_INDEX, ours),
                    netlink.add_neighbour(UPLINK_INDEX, theirs),
                    netlink.add_default_route(UPLINK_INDEX, theirs),
                )
        self._uplink_versions = versions

    def close(self) -> None:
        if self._uplink:
            _delete_link(f"{LINK_PREFIX}{self._uplink}")
        if self._firewall:
            self._firewall.close()

    def _link_host(self, number: int) -> int:
        name = f"{LINK_PREFIX}{number}"
        _delete_link(name)  # That of a gateway which has just died.
        with open(OWN, "rb") as host, netlink.open_netlink(self._namespace) as own:
            netlink.send(own, netlink.new_pair("host", UPLINK_INDEX, name, 0, host.fileno()))
        return number

    def _give_address(self, slot: int, namespace: int, version: int, first: bytes) -> None:
        address = address_of(slot, version)
        with netlink.open_netlink(namespace) as theirs:
            own = netlink.add_address(FIRST_INDEX, address)
            netlink.send(theirs, first, own, _way_out(version, self._is_filtered))
        netlink.send(self._netlink, netlink.add_neighbour(FIRST_INDEX + slot, address))


@cache
def _way_out(version: int, is_filtered: bool) -> bytes:
    gateway = address_of(GATEWAY_SLOT, version)
    default = netlink.add_default_route(FIRST_INDEX, gateway) if is_filtered else b""
    return netlink.add_neighbour(FIRST_INDEX, gateway) + default


def _delete_link(name: str) -> None:
    with netlink.open_netlink(None) as host:
        try:
            netlink.send(host, netlink.delete_link(name))
        except OSError as error:
            if error.errno != errno.ENODEV:
                raise
