"""What a sandbox's network rules come to, once its services have been looked up."""

from collections.abc import Iterator, Mapping
from itertools import permutations
from typing import NamedTuple
from urllib.parse import urlsplit

from msgspec import Struct

from dsec.config import Service
from dsec.errors import InvalidRequest, LimitExceeded
from dsec.network_rules import AddressRule, HostRule, parse_rule, parse_rules
from dsec.services import mirror_host

# Each is a listener of the gateway's.
_MAX_NAME_PORTS = 32


class Range(NamedTuple):
    # Four bytes or sixteen.
    address: bytes
    prefix_bits: int
    protocol: str
    # Zero is any.
    port: int
    allows: bool


class Name(Struct, frozen=True, array_like=True):
    pattern: str
    port: int
    allows: bool
    # The config named it, so it may lead to the node itself or to a link-local address.
    is_trusted: bool = False
    # Where the proxy connects, if not to the name.
    address: str = ""
    # Plain HTTP requests go below this URL instead.
    mirror: str = ""

    def matches(self, host: str) -> bool:
        return host.endswith(self.pattern[1:]) if self.pattern[0] == "*" else host == self.pattern


class AllowList(Struct, frozen=True):
    ranges: tuple[Range, ...] = ()
    # The narrowest first.
    names: tuple[Name, ...] = ()

    @property
    def versions(self) -> set[int]:
        """Those of IP in which it allows an address."""
        return {4 if len(each.address) == 4 else 6 for each in self.ranges if each.allows}

    @property
    def ports(self) -> set[int]:
        """Those on which it allows a name."""
        return {name.port for name in self.names if name.allows}

    def find(self, host: str, port: int) -> Name | None:
        """The rule that allows this, if one does."""
        name = next((n for n in self.names if n.port == port and n.matches(host)), None)
        return name if name and name.allows else None

    def denies(self, address: bytes, port: int) -> bool:
        """Whether the narrowest rule for this address and TCP port says so."""

        def covers(rule: Range) -> bool:
            differing = int.from_bytes(rule.address) ^ int.from_bytes(address)
            is_within = not differing >> (8 * len(rule.address) - rule.prefix_bits)
            return is_within and len(rule.address) == len(address) and rule.port in (0, port)

        rules = (rule for rule in self.ranges if rule.protocol == "tcp" and covers(rule))
        rule = max(rules, key=lambda rule: (rule.prefix_bits, rule.port), default=None)
        return rule is not None and not rule.allows


def resolve(rules: Mapping[str, bool], services: Mapping[str, Service]) -> AllowList:
    ranges: dict[Range, None] = {}
    names: dict[tuple[str, int], Name] = {}
    # The first rule about each server or range.
    firsts: dict[object, str] = {}

    def claim(what: object, text: str) -> None:
        if rules[other := firsts.setdefault(what, text)] != rules[text]:
            raise InvalidRequest(
                f"{other!r} and {text!r} can't be told apart, since they have a host and port in"
                " common, so one can't be allowed and the other denied"
            )

    for (text, allows), rule in zip(rules.items(), parse_rules(rules), strict=True):
        if isinstance(rule, AddressRule):
            packed, bits = rule.network.network_address.packed, rule.network.prefixlen
            for key in (
                (packed, bits, each, port) for each in rule.protocols for port in rule.ports
            ):
                claim(key, text)
                ranges[Range(*key, allows)] = None
        elif isinstance(rule, HostRule):
            for port in rule.ports:
                claim((rule.pattern, port), text)
                names.setdefault((rule.pattern, port), Name(rule.pattern, port, allows))
        elif rule not in services:
            raise InvalidRequest(
                f"there is no service {rule!r}; the services are {', '.join(sorted(services))}"
            )
        else:
            for server, name in _names_of(rule, services[rule], allows):
                claim((server, name.port), text)
                names[name.pattern, name.port] = name
    _check_mirrors(rules, services)
    if len({port for _, port in names}) > _MAX_NAME_PORTS:
        raise LimitExceeded(f"a sandbox's host names may use {_MAX_NAME_PORTS} different ports")
    order = sorted(names.values(), key=lambda name: ("*" in name.pattern, -len(name.pattern)))
    return AllowList(tuple(ranges), tuple(order))


def _check_mirrors(rules: Mapping[str, bool], services: Mapping[str, Service]) -> None:
    """The proxy goes by the server, so allowing one mirror there opens them all."""
    servers = {name: _server_of(each.mirror) for name, each in services.items() if each.mirror}
    for (name, server), (other, other_server) in permutations(servers.items(), 2):
        if server == other_server and rules.get(name) and not rules.get(other):
            raise InvalidRequest(
                f"{name!r} and {other!r} can't be told apart, since their mirrors have one host and"
                " port; allow both, or give each mirror a name of its own in dsec.toml"
            )


def _server_of(mirror: str) -> tuple[str, int]:
    url = urlsplit(mirror)
    return url.hostname or "", url.port or (443 if url.scheme == "https" else 80)


def _names_of(own_name: str, service: Service, allows: bool) -> Iterator[tuple[str, Name]]:
    """Each with the host that the config gave for it."""
    for text in service.hosts:
        rule = parse_rule(text.lower())
        assert isinstance(rule, HostRule)
        is_trusted = bool(service.address) or "*" not in rule.pattern
        for port in rule.ports:
            mirror = service.mirror if port == 80 else ""
            yield (
                rule.pattern,
                Name(rule.pattern, port, allows, is_trusted, service.address, mirror),
            )
    if service.mirror:
        host, port = _server_of(service.mirror)
        inside = mirror_host(own_name, service)
        yield host, Name(inside, port, allows, True, service.address or host)
