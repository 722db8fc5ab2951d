"""Keeps a sandbox from the host's Unix sockets, which a read-only mount does not."""

import ctypes
import os
from functools import cache
from pathlib import Path

from dsec.plan import Plan

_CREATE_RULESET, _ASK_VERSION = 444, 1
# Landlock's rights and scopes, and the version of its interface that brought the later two.
_REFER, _RESOLVE_UNIX, _ABSTRACT_SOCKETS = 1 << 13, 1 << 16, 1
_SCOPES_VERSION, _RESOLVE_UNIX_VERSION = 6, 9


@cache
def landlock_version() -> int:
    arguments = map(ctypes.c_long, (_CREATE_RULESET, 0, 0, _ASK_VERSION))
    return max(int(ctypes.CDLL(None).syscall(*arguments)), 0)


def blocks_every_socket() -> bool:
    return landlock_version() >= _RESOLVE_UNIX_VERSION


def block_sockets(plan: Plan, slot: int, allowed: list[str]) -> None:
    """Steps after which only `allowed` sockets, and the sandbox's own, can be connected to."""
    if blocks_every_socket():
        # A ruleset for files denies moves between folders unless it grants them.
        rules = {"/": _REFER} | dict.fromkeys(allowed, _RESOLVE_UNIX)
        plan.landlock(slot, _REFER | _RESOLVE_UNIX, _ABSTRACT_SOCKETS, rules)
    elif landlock_version() >= _SCOPES_VERSION:
        plan.landlock(slot, 0, _ABSTRACT_SOCKETS, {})


def sockets_to_cover() -> list[str]:
    """Where Landlock can't block them: the sockets that the host has bound by now."""
    if blocks_every_socket():
        return []
    lines = Path("/proc/net/unix").read_bytes().splitlines()[1:]
    names = {os.fsdecode(line.split(maxsplit=7)[-1]) for line in lines}
    # Agents' sockets are in the cluster's home, which is hidden whole.
    wanted = (name for name in names if name.startswith("/") and not name.endswith("/agent.sock"))
    return sorted({os.path.realpath(name) for name in wanted if not name.startswith("/proc/")})
