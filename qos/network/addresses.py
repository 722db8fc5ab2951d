"""The addresses and interfaces of the links. Each sandbox with a link has a slot, by number."""

from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network

from dsec.spec import GATEWAY_ADDRESS

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

# Of class E, which is never a real destination, so these hide no address that a rule may name.
_SANDBOXES = {4: ip_network(f"{GATEWAY_ADDRESS}/16", False), 6: ip_network("fdd5:ec00::/112")}
UPLINKS = {4: ip_network("240.214.0.0/24"), 6: ip_network("fdd5:ec01::/120")}
GATEWAY_SLOT, FIRST_SLOT, SLOTS = 1, 2, 65535
# The gateway's end of a link has this index plus its slot, and the sandbox's end just this.
FIRST_INDEX = 1000
UPLINK_INDEX = 999

GUARDED = (
    *_SANDBOXES.values(),
    *UPLINKS.values(),
    *map(ip_network, ("0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/4", "169.254.0.0/16")),
    *map(ip_network, ("::/127", "::ffff:0:0/96", "ff00::/8", "fe80::/10")),
    # Clouds' metadata servers that are not link-local.
    *map(ip_network, ("100.100.100.200", "168.63.129.16", "fd00:ec2::254")),
)


def address_of(slot: int, version: int = 4) -> Address:
    return _SANDBOXES[version][slot]


def slot_at(address: str) -> int:
    return int(IPv4Address(address)) - int(address_of(0))
