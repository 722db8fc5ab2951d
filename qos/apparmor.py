"""A profile for each sandbox with file rules: a second lock on them, which reports refusals."""

import asyncio
import os
import re
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dsec.denials import Tally
from dsec.errors import Unsupported
from dsec.machine import find_program
from dsec.plan import Plan

_CONTROL = Path("/sys/kernel/security/apparmor")
_AUDIT, _READ_LOG = 9, 1
# A stat of a hidden folder is reported too, but listing its parent does that innocently.
_DENIAL = re.compile(
    rb'apparmor="(?:DENIED"|AUDIT" operation="open")'
    rb'.* profile="([\w.-]+)" name=(?:"([^"]*)"|([0-9A-F]+))'
)


def is_available() -> bool:
    return os.access(_CONTROL / ".replace", os.W_OK) and bool(find_program("apparmor_parser"))


def profile_text(name: str, protect: Sequence[str], hide: Sequence[str]) -> str:
    """It allows all else, which seccomp and the namespaces see to."""
    rules = ["file", "capability", "network", "signal", "ptrace", "unix"]
    rules += [f'audit deny "{_literal(path)}{{,/,/**}}" wl' for path in (*protect, *hide)]
    for path in map(_literal, hide):
        # A hidden folder is empty, and a look into it is only reported.
        rules += [f'audit deny "{path}{below}" rkmx' for below in ("", "/**")]
        rules.append(f'audit "{path}/" r')
    body = "".join(f"  {rule},\n" for rule in rules)
    return f"profile {name} flags=(attach_disconnected,mediate_deleted) {{\n{body}}}\n"


def _literal(path: str) -> str:
    return re.sub(rb"[^\w/.-]", lambda found: b"\\x%02x" % found[0][0], path.encode()).decode()


class Profiles:
    """A node's. They stay loaded while its daemon is away, but refusals are then not counted."""

    def __init__(self, prefix: str) -> None:
        self._prefix = re.sub(r"[^\w.-]", "_", prefix, flags=re.ASCII)
        self._denied: dict[str, Tally] = {}
        self._audit: socket.socket | None = None

    async def load(self, sandbox: str, protect: Sequence[str], hide: Sequence[str]) -> None:
        """One that is loaded is replaced, also for the processes that run under it."""
        text = profile_text(self._name(sandbox), protect, hide)
        command = [find_program("apparmor_parser") or "", "--replace", "--skip-cache", "--quiet"]
        done = await asyncio.to_thread(
            subprocess.run, command, input=text, capture_output=True, text=True
        )
        if done.returncode:
            raise Unsupported(f"AppArmor refuses the sandbox's profile: {done.stderr.strip()}")
        self.adopt(sandbox)

    def adopt(self, sandbox: str) -> None:
        self._denied.setdefault(self._name(sandbox), Tally())
        if self._audit is None:
            with suppress(OSError):  # The kernel has no auditing, or this is a container.
                self._audit = self._listen()

    def confine(self, plan: Plan, sandbox: str) -> None:
        """A step of a command's plan."""
        plan.write("/proc/self/attr/apparmor/exec", f"exec {self._name(sandbox)}")

    def denied(self, sandbox: str) -> Tally:
        self._read_audit()
        return self._denied.get(self._name(sandbox)) or Tally()

    def remove(self, sandbox: str) -> None:
        self._denied.pop(self._name(sandbox), None)
        with suppress(FileNotFoundError):
            (_CONTROL / ".remove").write_text(self._name(sandbox))

    def close(self) -> None:
        if self._audit:
            asyncio.get_running_loop().remove_reader(self._audit)
            self._audit.close()

    def _name(self, sandbox: str) -> str:
        return f"{self._prefix}-{sandbox}"

    def _listen(self) -> socket.socket:
        audit = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, _AUDIT)
        audit.bind((0, _READ_LOG))
        asyncio.get_running_loop().add_reader(audit, self._read_audit)
        return audit

    def _read_audit(self) -> None:
        with suppress(OSError):
            while self._audit:
                found = _DENIAL.search(self._audit.recv(1 << 14))
                if found and (tally := self._denied.get(found[1].decode())):
                    path = bytes.fromhex(found[3].decode()) if found[3] else found[2]
                    tally.add(path.decode(errors="replace"))
