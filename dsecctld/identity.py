"""Who is calling: a Unix user whom the kernel names, the holder of a token, or an enrolled host."""

import asyncio
import hashlib
import os
import pwd
import re
import secrets
import socket
import struct
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from aiohttp import web
from sqlalchemy import Connection, select

from dsec.api import IDEMPOTENCY_HEADER, HostKind, token_id
from dsec.dsecctld.db import tables
from dsec.errors import InvalidRequest, PermissionDenied, Unauthenticated
from dsec.ids import AttemptId
from dsec.serving import bearer_token
from dsec.spec import Account
from dsec.tls import fingerprint_of

WORKER_TOKEN_PREFIX = "task-"

_UCRED = struct.Struct("iII")
_SO_PEERGROUPS = 59
# The most that Python lets `getsockopt` return.
_MAX_OPTION_BYTES = 1024
_BRIEF_REQUEST_BYTES = 4096
_AUTHORITY = re.compile(r"([\w.-]{1,253}|\[[\da-fA-F:.]{2,45}\])(:\d{1,5})?", re.ASCII)
_USER_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._@-]{0,63}")


class Scope(StrEnum):
    # Submit jobs, and see and steer one's own.
    JOBS = "jobs"
    # Act as a manager, in the projects where the user is one.
    MANAGE = "manage"
    # See and steer all jobs, and drain nodes.
    ADMIN = "admin"
    # Open a node's link.
    NODE = "node"


@dataclass(frozen=True, slots=True)
class Principal:
    user: str
    scopes: frozenset[Scope]
    account: Account | None
    # These are a token's. It reaches only that project and those below it.
    project: str | None = None
    expires_at: float | None = None
    # Of a task with --allow-sandboxes. It reaches only the sandboxes that this attempt made.
    worker_task: AttemptId | None = None

    @property
    def is_admin(self) -> bool:
        return Scope.ADMIN in self.scopes

    def may_touch(self, owner: str) -> bool:
        return self.is_admin or owner == self.user

    def own_key(self, key: str) -> str:
        """A worker task's keys find nothing of its user's, or of its earlier attempts."""
        return f"task {self.worker_task} {key}" if key and self.worker_task else key


class Identity(NamedTuple):
    """A node or an ingress on another host, known by its certificate."""

    name: str
    kind: HostKind
    fingerprint: str
    enrolled_at: float


@dataclass(frozen=True, slots=True)
class Caller:
    """A principal, and how its request came."""

    principal: Principal
    by_unix_socket: bool
    idempotency_key: str
    # Handing a request of this size to a thread would take longer than the work.
    is_brief: bool
    # Empty for a caller whom the kernel named, and for a worker task.
    token_sha256: str
    # Set if the caller is an enrolled node.
    identity: Identity | None = None
    # Set if it came through an ingress: where it reaches that.
    ingress_url: str = ""


@dataclass(slots=True)
class Tokens:
    # By the SHA-256 of each.
    holders: dict[str, Principal] = field(default_factory=dict)
    # By id, when each was revoked, for as long as its tickets could last.
    revoked: dict[str, float] = field(default_factory=dict)
    # By the fingerprint of each.
    enrolled: dict[str, Identity] = field(default_factory=dict)
    # Held by whoever changes those.
    enrolling: asyncio.Lock = field(default_factory=asyncio.Lock)
    # Worker tasks' tokens are not kept, but checked by this.
    identify_worker: Callable[[str, web.Request], Principal] | None = None


def identify(tokens: Tokens, scope: Scope, http: web.Request) -> Caller:
    connection = http.get_extra_info("socket")
    if connection is None:
        raise ConnectionResetError
    by_unix_socket = connection.family == socket.AF_UNIX
    token, identity = bearer_token(http), _identity(tokens, http)
    if identity and identity.kind == "node":
        if scope is not Scope.NODE:
            raise PermissionDenied(f"node {identity.name} can't act as a user")
        principal = Principal(f"node {identity.name}", frozenset([Scope.NODE]), None)
        return Caller(principal, False, "", True, "", identity)
    if identity and not _AUTHORITY.fullmatch(http.host):
        raise InvalidRequest("bad request: its Host is not HOST:PORT")
    if token.startswith(WORKER_TOKEN_PREFIX) and tokens.identify_worker:
        principal, token_sha256 = tokens.identify_worker(token, http), ""
    elif token_sha256 := token and _sha256(token):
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
    key = principal.own_key(http.headers.get(IDEMPOTENCY_HEADER, ""))
    ingress_url = f"https://{http.host}" if identity else ""
    return Caller(principal, by_unix_socket, key, is_brief, token_sha256, None, ingress_url)


def _identity(tokens: Tokens, http: web.Request) -> Identity | None:
    """It is looked up for each request, so a connection does not outlast a revocation."""
    tls = http.get_extra_info("ssl_object")
    if not (tls and (certificate := tls.getpeercert(binary_form=True))):
        return None
    if identity := tokens.enrolled.get(fingerprint_of(certificate)):
        return identity
    raise Unauthenticated("the credentials of this node or ingress have been revoked")


def holder(tokens: Tokens, token_sha256: str) -> Principal:
    principal = tokens.holders.get(token_sha256)
    if principal is None:
        if token_id(token_sha256) in tokens.revoked:
            raise Unauthenticated("the token has been revoked; check DSEC_TOKEN")
        raise Unauthenticated("this cluster does not know the token; check DSEC_TOKEN")
    if principal.expires_at and principal.expires_at <= time.time():
        raise Unauthenticated("the token has expired; put a new one in DSEC_TOKEN")
    return principal


def check_still_valid(tokens: Tokens, caller: Caller) -> None:
    """Its token may have ended while the request waited."""
    if caller.token_sha256:
        holder(tokens, caller.token_sha256)


def load_tokens(connection: Connection, owner_file: Path) -> Tokens:
    """Issues the owner's token if its file has none that is valid. That revokes the one before."""
    table = tables.tokens
    valid = table.c.revoked_at.is_(None)
    known = set(connection.scalars(select(table.c.sha256).where(valid)))
    if not (
        owner_file.exists() and _sha256(owner_file.read_text(errors="replace").strip()) in known
    ):
        token, now = secrets.token_hex(32), time.time()
        before = table.c.scopes.contains(Scope.ADMIN.value)
        connection.execute(table.update().where(valid, before).values(revoked_at=now))
        connection.execute(
            table.insert().values(
                sha256=_sha256(token),
                user_name=_user_name(os.geteuid()),
                uid=os.geteuid(),
                scopes=" ".join(Scope),
                created_at=now,
            )
        )
        owner_file.unlink(missing_ok=True)
        owner_file.touch(mode=0o600, exist_ok=False)
        owner_file.write_text(f"{token}\n")
    tokens = Tokens()
    for row in connection.execute(select(*tables.enrolments.c[Identity._fields])):
        tokens.enrolled[row.fingerprint] = Identity(*row)
    for row in connection.execute(table.select()):
        if row.revoked_at:
            tokens.revoked[token_id(row.sha256)] = row.revoked_at
        else:
            scopes = frozenset(map(Scope, row.scopes.split()))
            tokens.holders[row.sha256] = Principal(
                row.user_name, scopes, listed_account(row.uid), row.project, row.expires_at
            )
    return tokens


def vet_user(user: str) -> None:
    """For a name that a caller gives. The kernel's are taken as they come."""
    if not _USER_NAME.fullmatch(user):
        raise InvalidRequest(
            f"{user!r} is no name for a user; use up to 64 letters, digits, . _ @ and -"
        )


def _unix_peer(connection: socket.socket) -> Principal:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    _, uid, gid = _UCRED.unpack(credentials)
    try:
        packed = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _MAX_OPTION_BYTES)
        groups = tuple(array("I", packed))
    except OSError:  # More groups than fit.
        groups = tuple(os.getgrouplist(_user_name(uid), gid))
    return unix_principal(uid, Account(uid=uid, gid=gid, groups=groups))


def unix_principal(uid: int, account: Account | None) -> Principal:
    owner = os.geteuid()
    if owner != 0 and uid not in (0, owner):
        raise PermissionDenied(
            f"this cluster is {_user_name(owner)}'s own; start yours with `dsec up`"
        )
    scopes = frozenset(Scope if uid in (0, owner) else [Scope.JOBS, Scope.MANAGE])
    return Principal(_user_name(uid), scopes, account)


def is_admin_user(user: str) -> bool:
    return user in (_user_name(0), _user_name(os.geteuid()))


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
