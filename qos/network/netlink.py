"""Requests to the kernel about links, as bytes.

pyroute2 writes them. They are sent from here, several at a time and on a socket of the right
namespace: its own client takes longer over one than the kernel does over a whole link.
"""

import os
import socket
import struct
from collections.abc import Iterator
from functools import cache
from ipaddress import ip_address
from typing import Any

from pyroute2 import netlink
from pyroute2.netlink import rtnl
from pyroute2.netlink.rtnl.ifaddrmsg import IFA_F_NODAD, ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import IFF_NOARP, IFF_UP, ifinfmsg
from pyroute2.netlink.rtnl.ndmsg import NUD_PERMANENT, ndmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg
from pyroute2.netlink.rtnl.tcmsg import tcmsg

from dsec.qos.network.addresses import Address
from dsec.qos.network.namespaces import socket_in

FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
# Shared blocks of traffic control: a filter is attached once, and holds for every link.
FROM_SANDBOXES, TO_SANDBOXES = 1, 2
HEADER = struct.Struct("=IHHII")

# Both ends of every link have it, and none asks for its neighbour's.
MAC = "02:00:00:00:d5:ec"
_NEW = netlink.NLM_F_CREATE | netlink.NLM_F_EXCL
_SET = netlink.NLM_F_CREATE | netlink.NLM_F_REPLACE
_MAIN_ROUTE = {"table": 254, "proto": 4, "type": 1}
_LINK_SCOPE, _NO_OWN_ADDRESS = 253, 1
_BLOCK_INDEX, _CLSACT, _EVERY_PROTOCOL = -1, 0xFFFFFFF1, socket.htons(3)


class _Queue(tcmsg):  # type: ignore[misc]
    nla_map = (
        (1, "TCA_KIND", "asciiz"),
        (13, "TCA_INGRESS_BLOCK", "uint32"),
        (14, "TCA_EGRESS_BLOCK", "uint32"),
    )


def open_netlink(namespace: int | None, protocol: int = socket.NETLINK_ROUTE) -> socket.socket:
    if namespace is None:
        return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
    return socket_in(namespace, socket.AF_NETLINK, socket.SOCK_RAW, protocol)


def send(connection: socket.socket, *requests: bytes) -> None:
    """The kernel has acted when this returns. The first refusal is raised."""
    # With the address given, the rights are this process's, not those of whoever made the socket.
    connection.sendto(b"".join(requests), (0, 0))
    numbers = []
    try:
        while True:
            answer = connection.recv(1 << 16, socket.MSG_DONTWAIT)
            numbers.append(-struct.unpack_from("=i", answer, HEADER.size)[0])
    except BlockingIOError:
        if numbers:
            raise OSError(numbers[0], os.strerror(numbers[0])) from None


def dump(connection: socket.socket, request: bytes) -> Iterator[bytes]:
    """Each message of the answer, with its header."""
    connection.sendto(request, (0, 0))
    while data := connection.recv(1 << 16):
        while data:
            length, kind, *_ = HEADER.unpack_from(data)
            if kind in (netlink.NLMSG_DONE, netlink.NLMSG_ERROR):
                return
            yield data[:length]
            data = data[(length + 3) & ~3 :]


def encode(kind: Any, verb: int, how: int, attrs: dict[str, object], **fields: object) -> bytes:
    message = kind()
    message.update(fields, attrs=[list(pair) for pair in attrs.items()])
    message["header"].update(type=verb, flags=netlink.NLM_F_REQUEST | how)
    message.encode()
    return bytes(message.data)


def new_pair(name: str, index: int, far_name: str, far_index: int, far_namespace: int) -> bytes:
    """Its near end is up. A far index of zero is any."""
    far = {
        "index": far_index,
        "attrs": [*_end(far_name).items(), ("IFLA_NET_NS_FD", far_namespace)],
    }
    data = {"attrs": [("VETH_INFO_PEER", far)]}
    info = {"attrs": [("IFLA_INFO_KIND", "veth"), ("IFLA_INFO_DATA", data)]}
    attrs, state = _end(name) | {"IFLA_LINKINFO": info}, IFF_UP | IFF_NOARP
    return encode(ifinfmsg, rtnl.RTM_NEWLINK, _NEW, attrs, index=index, flags=state, change=state)


def _end(name: str) -> dict[str, object]:
    # By default it would have a queue for each CPU.
    return {"IFLA_IFNAME": name, "IFLA_ADDRESS": MAC} | dict.fromkeys(
        ("IFLA_NUM_TX_QUEUES", "IFLA_NUM_RX_QUEUES"), 1
    )


def delete_link(name: str) -> bytes:
    return encode(ifinfmsg, rtnl.RTM_DELLINK, 0, {"IFLA_IFNAME": name})


@cache
def bring_up(index: int) -> bytes:
    state = IFF_UP | IFF_NOARP
    return encode(ifinfmsg, rtnl.RTM_SETLINK, 0, {}, index=index, flags=state, change=state)


@cache
def keep_quiet(index: int) -> bytes:
    """With no link-local address, it sends no router solicitations."""
    mode = {"attrs": [("AF_INET6", {"attrs": [("IFLA_INET6_ADDR_GEN_MODE", _NO_OWN_ADDRESS)]})]}
    return encode(ifinfmsg, rtnl.RTM_SETLINK, 0, {"IFLA_AF_SPEC": mode}, index=index)


def add_address(index: int, address: Address) -> bytes:
    fields = {"family": FAMILIES[address.version], "prefixlen": address.max_prefixlen}
    attrs: dict[str, object] = {"IFA_LOCAL": str(address)}
    return encode(
        ifaddrmsg, rtnl.RTM_NEWADDR, _SET, attrs, index=index, flags=IFA_F_NODAD, **fields
    )


def add_neighbour(index: int, address: Address) -> bytes:
    """With a route to it. Only permanent ones are outside the kernel's limit of about 1,024."""
    family, entry = FAMILIES[address.version], {"ifindex": index, "state": NUD_PERMANENT}
    neighbour: dict[str, object] = {"NDA_DST": str(address), "NDA_LLADDR": MAC}
    route = {"RTA_DST": str(address), "RTA_OIF": index}
    fields = {"family": family, "dst_len": address.max_prefixlen, "scope": _LINK_SCOPE}
    return encode(ndmsg, rtnl.RTM_NEWNEIGH, _SET, neighbour, family=family, **entry) + encode(
        rtmsg, rtnl.RTM_NEWROUTE, _SET, route, **fields, **_MAIN_ROUTE
    )


def add_default_route(index: int, by: Address) -> bytes:
    attrs, family = {"RTA_GATEWAY": str(by), "RTA_OIF": index}, FAMILIES[by.version]
    return encode(rtmsg, rtnl.RTM_NEWROUTE, _SET, attrs, family=family, **_MAIN_ROUTE)


def join_blocks(index: int) -> bytes:
    attrs = {
        "TCA_KIND": "clsact",
        "TCA_INGRESS_BLOCK": FROM_SANDBOXES,
        "TCA_EGRESS_BLOCK": TO_SANDBOXES,
    }
    fields = {"index": index, "handle": 0xFFFF0000, "parent": _CLSACT}
    return encode(_Queue, rtnl.RTM_NEWQDISC, _NEW, attrs, **fields)


def add_filter(block: int, program: int) -> bytes:
    """The program's answer is the verdict."""
    options = {"attrs": [("TCA_BPF_FD", program), ("TCA_BPF_FLAGS", 1)]}
    attrs: dict[str, object] = {"TCA_KIND": "bpf", "TCA_OPTIONS": options}
    fields = {"index": _BLOCK_INDEX, "parent": block, "info": 1 << 16 | _EVERY_PROTOCOL}
    return encode(tcmsg, rtnl.RTM_NEWTFILTER, _NEW, attrs, **fields)


def own_addresses() -> set[Address]:
    found = set()
    with open_netlink(None) as connection:
        for data in dump(connection, encode(ifaddrmsg, rtnl.RTM_GETADDR, netlink.NLM_F_DUMP, {})):
            message = ifaddrmsg(data)
            message.decode()
            if message["family"] in FAMILIES.values():
                text = message.get_attr("IFA_LOCAL") or message.get_attr("IFA_ADDRESS")
                found.add(ip_address(text))
    return found


def address_changes() -> socket.socket:
    """It becomes readable whenever `own_addresses` may have changed."""
    connection = open_netlink(None)
    connection.bind((0, rtnl.RTMGRP_IPV4_IFADDR | rtnl.RTMGRP_IPV6_IFADDR))
    connection.setblocking(False)
    return connection
