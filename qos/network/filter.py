"""Loads `filter.c`, and keeps its maps: the rules of each slot, and what each was denied."""

import ctypes
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from dsec.allowlist import Range
from dsec.errors import LimitExceeded, Unsupported
from dsec.qos.network import addresses
from dsec.qos.network.addresses import Address
from dsec.qos.network.compiler import compile_program
from dsec.spec import KEPT_DENIALS, Denials

ALLOWED_MARK = 1
# Of all the node's sandboxes. Only those in use take memory.
_MOST_RULES = 1 << 22
_GUARDS = 0
_PROTOCOLS = {"": 0, "icmp": 1, "tcp": socket.IPPROTO_TCP, "udp": socket.IPPROTO_UDP}
_PROTOCOL_NAMES = {number: name for name, number in _PROTOCOLS.items()}
# As in filter.c.
_KEY, _DENIED = struct.Struct("=IIBBH16s"), struct.Struct("=BBH16sI")
_BITS_BEFORE_ADDRESS = 64


class Filter:
    def __init__(self) -> None:
        constants = {
            "ALLOWED_MARK": ALLOWED_MARK,
            "FIRST_ADDRESS4": int(addresses.address_of(0)),
            "FIRST_INDEX": addresses.FIRST_INDEX,
            "FIRST_SLOT": addresses.FIRST_SLOT,
            "KEPT_DENIALS": KEPT_DENIALS,
            "MOST_RULES": _MOST_RULES,
            "PREFIX6": int(addresses.address_of(0, 6)) >> 96,
            "SLOTS": addresses.SLOTS,
        }
        self._bpf = compile_program(Path(__file__).with_suffix(".c").read_text(), constants)
        self.from_sandbox, self.to_sandbox = map(self._load, ("from_sandbox", "to_sandbox"))
        self._rules, self._denials = _Map(self._bpf["rules"]), _Map(self._bpf["denials"])
        self._written: dict[int, dict[bytes, Range]] = {}

    def set_rules(self, slot: int, ranges: Iterable[Range]) -> None:
        """In an order in which each packet meanwhile gets the old verdict or the new one."""
        if slot not in self._written:
            self._denials.put(struct.pack("=I", slot), bytes(self._denials.value_bytes))
        written, new = self._written.setdefault(slot, {}), {_key(slot, r): r for r in ranges}
        for key, rule in sorted(new.items(), key=lambda pair: -_narrowness(pair[1])):
            if written.get(key) != rule:
                self._rules.put(key, bytes((rule.allows, rule.prefix_bits)))
                written[key] = rule
        for key in sorted(written.keys() - new.keys(), key=lambda key: _narrowness(written[key])):
            self._rules.delete(key)
            del written[key]

    def set_guards(self, networks: Iterable[addresses.Network]) -> None:
        ranges = (Range(n.network_address.packed, n.prefixlen, "", 0, False) for n in networks)
        self.set_rules(_GUARDS, ranges)

    def forget(self, slot: int) -> None:
        self.set_rules(slot, ())
        self._denials.delete(struct.pack("=I", slot))
        del self._written[slot]

    def allows(self, slot: int, address: Address, protocol: str, port: int) -> bool:
        """What `allows` in filter.c would say."""

        def find(slot: int, protocol: str, port: int) -> bytes | None:
            wanted = Range(address.packed, address.max_prefixlen, protocol, port, True)
            return self._rules.get(_key(slot, wanted))

        found = filter(None, (find(slot, protocol, port), find(slot, protocol, 0)))
        allows, bits = max(found, key=lambda rule: rule[1], default=bytes(2))
        return bool(allows) and bits >= (find(_GUARDS, "", 0) or bytes(2))[1]

    def denials(self, slot: int) -> Denials:
        data = self._denials.get(struct.pack("=I", slot)) or bytes(8)
        targets = {}
        for version, protocol, port, packed, count in _DENIED.iter_unpack(data[8:]):
            if count:
                host = str(ip_address(packed[:4])) if version == 4 else f"[{ip_address(packed)}]"
                host += f":{port}" if port else ""
                targets[f"{host}/{_PROTOCOL_NAMES.get(protocol, protocol)}"] = count
        return Denials(connections=struct.unpack_from("=Q", data)[0], targets=targets)

    def _load(self, name: str) -> int:
        try:
            return int(self._bpf.load_func(name, self._bpf.SCHED_CLS).fd)
        except Exception as error:  # noqa: BLE001 (It raises nothing narrower.)
            raise Unsupported(f"the kernel refuses the filter: {error}") from None


class _Map:
    """One of bcc's tables, by bytes."""

    def __init__(self, table: Any) -> None:
        self._table = table
        self.value_bytes = ctypes.sizeof(table.Leaf)

    def get(self, key: bytes) -> bytes | None:
        found = self._table.get(self._table.Key.from_buffer_copy(key))
        return None if found is None else bytes(found)

    def put(self, key: bytes, value: bytes) -> None:
        table = self._table
        try:
            table[table.Key.from_buffer_copy(key)] = table.Leaf.from_buffer_copy(value)
        except Exception as error:  # noqa: BLE001 (It raises nothing narrower.)
            raise LimitExceeded(f"the node has no room for more network rules: {error}") from None

    def delete(self, key: bytes) -> None:
        with suppress(KeyError):
            del self._table[self._table.Key.from_buffer_copy(key)]


def _key(slot: int, rule: Range) -> bytes:
    bits, version = _BITS_BEFORE_ADDRESS + rule.prefix_bits, 4 if len(rule.address) == 4 else 6
    return _KEY.pack(bits, slot, version, _PROTOCOLS[rule.protocol], rule.port, rule.address)


def _narrowness(rule: Range) -> int:
    return 2 * rule.prefix_bits + bool(rule.port)
