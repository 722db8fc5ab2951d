"""Reads network rules: a service, a host name, or a range of addresses, each allowed or denied."""

import re
from collections.abc import Iterable, Mapping
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import NamedTuple

from dsec.errors import InvalidRequest, LimitExceeded

PROTOCOLS = ("tcp", "udp", "icmp")
# Of one sandbox. Each port of a span counts as a rule.
MAX_RULES = 4096

_FORMS = "a service (pypi), a host (example.com:443) or an address (192.0.2.0/24:443/tcp)"
_TAIL = r"(?::(?P<low>\d{1,5})(?:-(?P<high>\d{1,5}))?)?(?:/(?P<protocol>[a-z]+))?"
_SERVICE = re.compile(r"[a-z][a-z0-9_-]{0,62}")
_HOST = re.compile(r"(?P<host>\*|(\*\.|[\w-]{1,63}\.)([\w-]{1,63}\.)*[a-z][\w-]{0,62})\.?" + _TAIL)
_URL = re.compile(r"(?P<scheme>\w+://)?(?P<host>[\w.-]*[a-z](:\d+)?)(?(scheme)/?|/)(?P<path>.*)")
_RANGES = (
    re.compile(r"(?P<range>[\d.]+(/\d+)?)" + _TAIL),
    re.compile(r"\[(?P<range>[\da-f:.]+(/\d+)?)\](?P<prefix>/\d+)?" + _TAIL),
    re.compile(r"(?P<range>[\da-f.]*:[\da-f.]*:[\da-f:.]*(/\d+)?)(?:/(?P<protocol>[a-z]+))?"),
)


class HostRule(NamedTuple):
    # A name, `*.` before one, or `*`.
    pattern: str
    ports: tuple[int, ...]


class AddressRule(NamedTuple):
    network: IPv4Network | IPv6Network
    # Zero alone is every port.
    ports: range
    protocols: tuple[str, ...]


def read_rules(given: object) -> dict[str, bool]:
    """From a mapping to True and False, or from text or a list, where `!` before a rule denies."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, Iterable) and not isinstance(given, bytes):
        texts = [given] if isinstance(given, str) else list(given)
        if not all(isinstance(text, str) for text in texts):
            raise InvalidRequest(f"each rule must be text: {_FORMS}")
        words = [word for text in texts for word in re.split(r"[\s,;\ufeff]+", text) if word]
        words = [] if words == ["none"] else words
        pairs = [(word.removeprefix("!"), word[0] != "!") for word in words]
    else:
        raise InvalidRequest(f"rules are a dict, a list or text, not {type(given).__name__}")
    rules: dict[str, bool] = {}
    for text, allows in pairs:
        if not (isinstance(text, str) and isinstance(allows, bool)):
            raise InvalidRequest(f"rules map text to True or False, not {text!r} to {allows!r}")
        if rules.setdefault(text.strip().lower(), allows) != allows:
            raise InvalidRequest(f"{text!r} is both allowed and denied")
    parse_rules(rules)
    return rules


def format_rules(rules: Mapping[str, bool]) -> str:
    return ",".join(text if allows else f"!{text}" for text, allows in rules.items()) or "none"


def parse_rules(texts: Iterable[str]) -> list[str | HostRule | AddressRule]:
    """A service stays its name."""
    rules, count = [], 0
    for text in texts:
        rules.append(rule := parse_rule(text))
        if (count := count + (1 if isinstance(rule, str) else len(rule.ports))) > MAX_RULES:
            raise LimitExceeded(
                f"a sandbox may have {MAX_RULES:,} network rules, and each port counts as one"
            )
    return rules


def parse_rule(text: str) -> str | HostRule | AddressRule:
    if text in ("none", "host"):
        raise InvalidRequest(f"{text!r} is no rule, and can only stand alone as a job's --network")
    if (url := _URL.fullmatch(text[:300])) and (url["scheme"] or url["path"] not in PROTOCOLS):
        raise InvalidRequest(f"a rule has no scheme and no path; write {url['host']!r}")
    if len(text) < 300 and text.isascii():
        if _SERVICE.fullmatch(text):
            return text
        if found := _HOST.fullmatch(text):
            return _host_rule(text, found.groupdict())
        for pattern in _RANGES:
            if found := pattern.fullmatch(text):
                return _address_rule(text, found.groupdict())
    raise InvalidRequest(f"{text[:80]!r} is not {_FORMS}")


def _host_rule(text: str, parts: dict[str, str]) -> HostRule:
    if parts["protocol"] not in (None, "tcp") or parts["high"]:
        raise InvalidRequest(
            f"{text!r}: a host name takes one TCP port; for more, give its address"
        )
    return HostRule(parts["host"], tuple(_ports(text, parts)) if parts["low"] else (80, 443))


def _address_rule(text: str, parts: dict[str, str]) -> AddressRule:
    try:
        network = ip_network(parts["range"] + (parts.get("prefix") or ""))
    except ValueError as error:
        raise InvalidRequest(f"{text!r}: {error}") from None
    if network.is_loopback:
        raise InvalidRequest(
            f"{text!r} is the sandbox's own loopback, which is always open; to reach a server on"
            " the node's, make it the `mirror` of a service in dsec.toml"
        )
    if (protocol := parts["protocol"]) not in (None, *PROTOCOLS):
        raise InvalidRequest(f"{text!r}: the protocol is one of {', '.join(PROTOCOLS)}")
    if not parts.get("low"):
        return AddressRule(network, range(1), (protocol,) if protocol else PROTOCOLS)
    if protocol == "icmp":
        raise InvalidRequest(f"{text!r}: ICMP has no ports")
    return AddressRule(network, _ports(text, parts), (protocol,) if protocol else ("tcp", "udp"))


def _ports(text: str, parts: dict[str, str]) -> range:
    low, high = int(parts["low"]), int(parts["high"] or parts["low"])
    if not 0 < low <= high < 65536:
        raise InvalidRequest(f"{text!r}: ports go from 1 to 65535, and a span from low to high")
    return range(low, high + 1)
