"""What the host's network needs for the gateways' links: forwarding, NAT, and a way past a DROP.

All the gateways of a host share it, and the last one to leave puts back what was there. A chain's
own rules stay first: only its policy, or a last rule that refuses all, is overridden.
"""

import fcntl
import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dsec.errors import Unsupported
from dsec.machine import find_program
from dsec.qos.network.addresses import UPLINKS

LINK_PREFIX = "dsec-"
_MOST_LINKS = 127
_COMMENT = "dsec"
# Only root can open it, each network namespace has its own, and locking it leaves no file behind.
# Byte 0 is for changes, and byte N is held by the gateway with link N.
_LOCKS = "/proc/sys/net/ipv4/route/flush"
# Of one interface. Turning it on for all would make the host a router, and deaf to IPv6 routers.
_SWITCHES = {4: "forwarding", 6: "force_forwarding"}
_OURS = f'"{LINK_PREFIX}*"'
_TABLE = f"""
table inet dsec {{
    set opened4 {{ type ifname; }}
    set opened6 {{ type ifname; }}
    chain forward {{
        type filter hook forward priority filter
        oifname {_OURS} ct state established,related accept
        oifname {_OURS} drop
        meta nfproto ipv4 iifname @opened4 drop
        meta nfproto ipv6 iifname @opened6 drop
    }}
    chain postrouting {{
        type nat hook postrouting priority srcnat
        ip saddr {UPLINKS[4]} masquerade
        ip6 saddr {UPLINKS[6]} masquerade
    }}
}}
"""
_LEGACY = {"iptables-legacy": "ip_tables_names", "ip6tables-legacy": "ip6_tables_names"}


class Firewall:
    """Its methods block. A process has one at most, since locks are the process's."""

    def __init__(self) -> None:
        self._locks = os.open(_LOCKS, os.O_WRONLY)
        # The interfaces on which forwarding was off. The table has them too, for other gateways.
        self._opened: dict[int, set[str]] = {4: set(), 6: set()}

    def claim_link(self) -> int:
        with self._changing():
            for number in range(1, _MOST_LINKS + 1):
                with suppress(BlockingIOError):
                    fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
                    return number
        raise Unsupported(f"a host can have {_MOST_LINKS} nodes with rules for addresses")

    def open(self, versions: set[int]) -> None:
        """Call it again and again: interfaces come and go, and firewalls are loaded anew."""
        with self._changing():
            chains = _listed("chain", "list chains")
            if not any(chain["table"] == "dsec" for chain in chains):
                nft(_TABLE)
            for version in versions:
                self._forward(version)
            for chain in _forwarding(chains):
                _pass_through(chain)
            for program in _legacy_programs():
                _pass_through_legacy(program)

    def close(self) -> None:
        """It also clears up after a gateway that was killed."""
        try:
            with self._changing(), suppress(BlockingIOError):
                fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, _MOST_LINKS, 1)
                self._restore()
        finally:
            os.close(self._locks)

    def _forward(self, version: int) -> None:
        listed, opened = _opened_in_table(version), self._opened[version]
        if _forwards_all(version):
            # Someone else has turned it on since, and so it is theirs.
            opened.clear()
            if listed:
                nft(f"flush set inet dsec opened{version}")
            return
        if not _switch(version, "lo").exists():
            raise Unsupported(
                "rules for IPv6 addresses need Linux 6.17, or net.ipv6.conf.all.forwarding=1"
            )
        names = set(os.listdir(_switch(version, "lo").parent.parent)) - {"all", "default", "lo"}
        off = {name for name in names if _read(_switch(version, name)) == "0"}
        opened |= listed | {name for name in off if not name.startswith(LINK_PREFIX)}
        if missing := opened - listed:
            # First, so that the host never forwards for anyone else.
            elements = ", ".join(map(json.dumps, missing))
            nft(f"add element inet dsec opened{version} {{ {elements} }}")
        for name in off:
            with suppress(FileNotFoundError):
                _switch(version, name).write_text("1")

    def _restore(self) -> None:
        chains = _listed("chain", "list chains")
        has_table = any(chain["table"] == "dsec" for chain in chains)
        for version, opened in self._opened.items():
            opened |= _opened_in_table(version) if has_table else set()
            for name in () if _forwards_all(version) else opened:
                with suppress(FileNotFoundError):
                    _switch(version, name).write_text("0")
        for chain in _forwarding(chains):
            for handle in _our_rules(_name_of(chain)):
                nft(f"delete rule {_name_of(chain)} handle {handle}")
        for program in _legacy_programs():
            if LINK_PREFIX in _run(program, "-w", "-S", "FORWARD"):
                _change_legacy(program, "-D")
        if has_table:
            nft("delete table inet dsec")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, 0)
        try:
            yield
        finally:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, 0)


def nft(script: str) -> None:
    _run("nft", "-f", "-", script=script)


def _run(program: str, *arguments: str, script: str = "") -> str:
    command = [find_program(program) or program, *arguments]
    done = subprocess.run(command, input=script, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Unsupported(f"{program} failed: {done.stderr.strip().partition(chr(10))[0]}")
    return done.stdout


def _listed(kind: str, command: str) -> list[Any]:
    items = json.loads(_run("nft", "--json", command))["nftables"]
    return [item[kind] for item in items if kind in item]


def _forwarding(chains: list[Any]) -> list[Any]:
    return [
        c for c in chains if c.get("hook") == "forward" and c["family"] in ("ip", "ip6", "inet")
    ]


def _pass_through(chain: Any) -> None:
    name = _name_of(chain)
    rules = _listed("rule", f"list chain {name}")
    if rules and _refuses_all(rules[-1]["expr"]):
        place = f"insert rule {name} position {rules[-1]['handle']}"
    elif chain["policy"] == "drop":
        place = f"add rule {name}"
    else:
        return
    if not any(_is_ours(rule["expr"]) for rule in rules):
        rule = f'{place} {{}} {_OURS} counter accept comment "{_COMMENT}"\n'
        nft(rule.format("iifname") + rule.format("oifname"))


def _refuses_all(expressions: list[Any]) -> bool:
    kept = [each for each in expressions if not each.keys() & {"counter", "log"}]
    # iptables' REJECT shows as `xt`.
    return len(kept) == 1 and bool(kept[0].keys() & {"reject", "drop", "xt"})


def _pass_through_legacy(program: str) -> None:
    policy, *rules = _run(program, "-w", "-S", "FORWARD").splitlines()
    if any(LINK_PREFIX in rule for rule in rules):
        return
    if rules and rules[-1].startswith(("-A FORWARD -j REJECT", "-A FORWARD -j DROP")):
        _change_legacy(program, "-I", str(len(rules)))
    elif policy.endswith("DROP"):
        _change_legacy(program, "-A")


def _name_of(chain: Any) -> str:
    return f"{chain['family']} {chain['table']} {chain['name']}"


def _our_rules(chain: str) -> list[int]:
    """By the interface, since `iptables-restore` writes a comment in a way of its own."""
    rules = _listed("rule", f"list chain {chain}")
    return [rule["handle"] for rule in rules if _is_ours(rule["expr"])]


def _is_ours(expressions: list[Any]) -> bool:
    names = [each["match"]["right"] for each in expressions if "match" in each]
    return names == [f"{LINK_PREFIX}*"] and "accept" in expressions[-1]


def _opened_in_table(version: int) -> set[str]:
    return set(_listed("set", f"list set inet dsec opened{version}")[0].get("elem", ()))


def _legacy_programs() -> list[str]:
    """Asking one that is not in use would put its tables in place."""
    used = [name for name, file in _LEGACY.items() if "filter" in _read(Path("/proc/net", file))]
    return [name for name in used if find_program(name)]


def _change_legacy(program: str, verb: str, *place: str) -> None:
    for way in ("-i", "-o"):
        _run(program, "-w", verb, "FORWARD", *place, way, f"{LINK_PREFIX}+", "-j", "ACCEPT")


def _switch(version: int, interface: str) -> Path:
    return Path(f"/proc/sys/net/ipv{version}/conf", interface, _SWITCHES[version])


def _forwards_all(version: int) -> bool:
    return _read(_switch(version, "all").with_name("forwarding")) not in ("", "0")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except FileNotFoundError:
        return ""
