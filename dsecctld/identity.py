"""Who is calling: a Unix user whom the kernel names, or the holder of a token."""

import hashlib
import os
import pwd
import secrets
import socket
import struct
import time
from array import array
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from pathlib import Path

from aiohttp import web
from sqlalchemy import Connection

from dsec.api import IDEMPOTENCY_HEADER
from dsec.dsecctld.db import tables
from dsec.errors import PermissionDenied, Unauthenticated
from dsec.serving import bearer_token
from dsec.spec import Account

_UCRED = struct.Struct("iII")
_SO_PEERGROUPS = 59
# The most that Python lets `getsockopt` return.
_MAX_OPTION_BYTES = 1024
_BRIEF_REQUEST_BYTES = 4096


class Scope(StrEnum):
    # Submit jobs, and see and steer one's own.
    JOBS = "jobs"
    # See and steer all jobs, and drain nodes.
    ADMIN = "admin"
    # Open a node's link.
    NODE = "node"


@dataclass(frozen=True, slots=True)
class Principal:
    user: str
    scopes: frozenset[Scope]
    account: Account | None

    @property
    def is_admin(self) -> bool:
        return Scope.ADMIN in self.scopes

    def may_touch(self, owner: str) -> bool:
        return self.is_admin or owner == self.user


@dataclass(frozen=True, slots=True)
class Caller:
    """A principal, and how its request came."""

    principal: Principal
    by_unix_socket: bool
    idempotency_key: str
    # Handing a request of this size to a thread would take longer than the work.
    is_brief: bool
    # Empty for a caller whom the kernel named.
    token_sha256: str


# By the SHA-256 of each.
Tokens = dict[str, Principal]


def identify(tokens: Tokens, scope: Scope, http: web.Request) -> Caller:
    connection = http.get_extra_info("socket")
    if connection is None:
        raise ConnectionResetError
    by_unix_socket = connection.family == socket.AF_UNIX
    token = bearer_token(http)
    if token_sha256 := token and _sha256(token):
        principal = holder(tokens, token_sha256)
    elif by_unix_socket:
        principal = _unix_peer(connection)
    else:
        raise Unauthenticated("a call over TCP needs a token; set DSEC_TOKEN")
    if scope not in principal.scopes:
        raise PermissionDenied(
            f"only the cluster's owner and root may do this, not {principal.user}"
        )
    is_brief = http.content_length is not None and http.content_length <= _BRIEF_REQUEST_BYTES
    key = http.headers.get(IDEMPOTENCY_HEADER, "")
    return Caller(principal, by_unix_socket, key, is_brief, token_sha256)


def holder(tokens: Tokens, token_sha256: str) -> Principal:
    if token_sha256 not in tokens:
        raise Unauthenticated("this cluster does not know the token; check DSEC_TOKEN")
    return tokens[token_sha256]


def load_tokens(connection: Connection, owner_file: Path) -> Tokens:
    """Issues the owner's token if its file has none that is valid. That revokes the one before."""
    table = tables.tokens
    known = set(connection.scalars(table.select().with_only_columns(table.c.sha256)))
    if not (
        owner_file.exists() and _sha256(owner_file.read_text(errors="replace").strip()) in known
    ):
        token = secrets.token_hex(32)
        owner = {"user_name": _user_name(os.geteuid()), "scopes": " ".join(Scope)}
        connection.execute(table.delete().filter_by(**owner))
        connection.execute(
            table.insert(),
            {"sha256": _sha256(token), "uid": os.geteuid(), "created_at": time.time(), **owner},
        )
        owner_file.unlink(missing_ok=True)
        owner_file.touch(mode=0o600, exist_ok=False)
        owner_file.write_text(f"{token}\n")
    return {
        row.sha256: Principal(
            row.user_name, frozenset(map(Scope, row.scopes.split())), listed_account(row.uid)
        )
        for row in connection.execute(table.select())
    }


def _unix_peer(connection: socket.socket) -> Principal:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    _, uid, gid = _UCRED.unpack(credentials)
    owner = os.geteuid()
    if owner != 0 and uid not in (0, owner):
        raise PermissionDenied(
            f"this cluster is {_user_name(owner)}'s own; start yours with `dsec up`"
        )
    try:
        packed = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _MAX_OPTION_BYTES)
        groups = tuple(array("I", packed))
    except OSError:  # More groups than fit.
        groups = tuple(os.getgrouplist(_user_name(uid), gid))
    scopes = frozenset(Scope if uid in (0, owner) else [Scope.JOBS])
    return Principal(_user_name(uid), scopes, Account(uid=uid, gid=gid, groups=groups))


def listed_account(uid: int | None) -> Account | None:
    if uid is None:
        return None
    if uid == os.geteuid():
        return Account(uid=uid, gid=os.getegid(), groups=tuple(os.getgroups()))
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return None
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    return Account(uid=uid, gid=entry.pw_gid, groups=tuple(groups))


@lru_cache(maxsize=4096)  # A lookup may go to a directory server.
def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _sha256(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
