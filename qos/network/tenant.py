"""What the gateway knows of one sandbox."""

import asyncio
import re
from dataclasses import dataclass, field

from dsec.allowlist import AllowList, Name
from dsec.denials import Tally

_HOST = re.compile(r"([\w-]{1,63}\.)*[a-z][\w-]{0,62}", re.ASCII)


@dataclass(eq=False)
class Tenant:
    slot: int
    allowed: AllowList = field(default_factory=AllowList)
    has_ipv6: bool = False
    denied: Tally = field(default_factory=Tally)
    # Each takes a thread, and a wildcard lets it choose names that are slow.
    lookups: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))
    # Its connections through the proxy, each with the host and port that it last asked for.
    connections: dict[asyncio.Task[None], tuple[str, int] | None] = field(default_factory=dict)

    def resolves(self, host: str) -> bool:
        return any(self._find(host, port) for port in self.allowed.ports)

    def admit(self, host: str, port: int) -> Name | None:
        """A refusal is counted."""
        if not (name := self._find(host, port)):
            self.denied.add(f"{host or '(no name)'}:{port}")
        return name

    def cut_connections(self) -> None:
        """Those that are no longer allowed."""
        for task, target in self.connections.items():
            if not (self._find(*target) if target else self.allowed.ports):
                task.cancel()

    def _find(self, host: str, port: int) -> Name | None:
        # An address is no name, not even for `*`.
        return self.allowed.find(host, port) if len(host) < 254 and _HOST.fullmatch(host) else None
