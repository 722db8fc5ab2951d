"""Issues, lists and revokes users' tokens. Of each, only its hash is ever sent here or kept."""

import asyncio
import logging
import pwd
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, Connection, func, select

from dsec.api import TokenFilter, TokenGrant, TokenInfo, token_id
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.changes import Changes
from dsec.dsecctld.db.database import AnyRow, chunks
from dsec.dsecctld.db.tables import tokens
from dsec.dsecctld.idempotency import Receipt
from dsec.dsecctld.identity import (
    Caller,
    Principal,
    Scope,
    check_still_valid,
    listed_account,
    vet_user,
)
from dsec.dsecctld.projects.tree import is_within
from dsec.dsecctld.tickets import TICKET_S, tell_nodes
from dsec.errors import Conflict, InvalidRequest, LimitExceeded, NotFound, PermissionDenied
from dsec.spec import Account

MAX_TOKENS_PER_USER = 100
# With those that ended so lately that their tickets could last. Every node has the revoked ones.
_MAX_ROWS_PER_USER = 5000

log = logging.getLogger(__name__)


async def issue_token(
    ctl: Controller, caller: Caller, grant: TokenGrant, receipt: Receipt
) -> TokenInfo:
    """The token is never an admin's, even where its user is one."""
    issuer = caller.principal
    user = grant.user or issuer.user
    if not issuer.may_touch(user):
        raise PermissionDenied("only the cluster's owner and root may issue another user's token")
    if user != issuer.user:
        vet_user(user)
    account = await asyncio.to_thread(_account, issuer, user)
    async with ctl.projects.lock:
        check_still_valid(ctl.tokens, caller)
        ctl.journal.check_writable()
        holder = _narrowed(ctl, issuer, grant, user, account)
        # Replacing the cluster's own token should not lock out every user.
        parent = None if issuer.is_admin else caller.token_sha256 or None

        def write(connection: Connection) -> tuple[TokenInfo, list[str]]:
            forgotten = _forget_old(connection)
            _check_room(connection, user, grant.sha256)
            added = tokens.insert().values(
                sha256=grant.sha256,
                user_name=user,
                uid=holder.account.uid if holder.account else None,
                scopes=" ".join(sorted(holder.scopes)),
                comment=grant.comment,
                created_at=time.time(),
                project=holder.project,
                parent=parent,
                expires_at=holder.expires_at,
            )
            info = _info(connection.execute(added.returning(tokens)).one())
            Changes(receipts=receipt(info)).write(connection)
            return info, forgotten

        info, forgotten = await ctl.database.write(write)
        for sha256 in forgotten:
            ctl.tokens.holders.pop(sha256, None)
            ctl.tokens.revoked.pop(token_id(sha256), None)
        ctl.tokens.holders[grant.sha256] = holder
    log.info("%s issued token %s for %s", issuer.user, info.id, user)
    return info


def _account(issuer: Principal, user: str) -> Account | None:
    if user == issuer.user:
        return listed_account(issuer.account.uid if issuer.account else None)
    try:
        return listed_account(pwd.getpwnam(user).pw_uid)
    except KeyError:
        return None


def _narrowed(
    ctl: Controller, issuer: Principal, grant: TokenGrant, user: str, account: Account | None
) -> Principal:
    """What was asked for, which must be no more than the issuer has."""
    project = grant.project or issuer.project
    if project:
        project = ctl.projects.choose(issuer, project)
        if not ctl.projects.role_of_user(user, project):
            raise InvalidRequest(
                f"{user} is not in the project {project}; run `dproject add {project} {user}` first"
            )
    may_manage = Scope.MANAGE in issuer.scopes
    if grant.role == "manager" and not may_manage:
        raise PermissionDenied("this token is a plain member's, and can't issue a manager's")
    scopes = [Scope.JOBS, Scope.MANAGE] if may_manage and grant.role != "member" else [Scope.JOBS]
    expires_at = time.time() + grant.lifetime_s if grant.lifetime_s else issuer.expires_at
    if issuer.expires_at and expires_at and expires_at > issuer.expires_at:
        raise PermissionDenied(
            f"this token expires in {issuer.expires_at - time.time():,.0f} seconds,"
            " and can't issue one that lasts longer"
        )
    if grant.host_access and account is None:
        raise PermissionDenied(f"there is no Unix account of {user}'s to hand on")
    # With the account, a host job could read or plant what opens the user's other projects.
    account = account if grant.host_access or not project else None
    return Principal(user, frozenset(scopes), account, project, expires_at)


def _forget_old(connection: Connection) -> list[str]:
    long_ago = time.time() - TICKET_S
    old = (tokens.c.revoked_at < long_ago) | (tokens.c.expires_at < long_ago)
    return list(connection.scalars(tokens.delete().where(old).returning(tokens.c.sha256)))


def _valid() -> ColumnElement[bool]:
    unexpired = tokens.c.expires_at.is_(None) | (tokens.c.expires_at > time.time())
    return tokens.c.revoked_at.is_(None) & unexpired


def _check_room(connection: Connection, user: str, sha256: str) -> None:
    def count(*conditions: ColumnElement[bool]) -> int:
        return connection.execute(select(func.count()).where(*conditions)).scalar_one()

    if count(tokens.c.sha256.startswith(token_id(sha256))):
        raise Conflict("a token with this id exists; draw another")
    if count(tokens.c.user_name == user, _valid()) >= MAX_TOKENS_PER_USER:
        raise LimitExceeded(f"{user} has {MAX_TOKENS_PER_USER} tokens, the limit; revoke some")
    if count(tokens.c.user_name == user) >= _MAX_ROWS_PER_USER:
        raise LimitExceeded(
            f"{user} has had {_MAX_ROWS_PER_USER:,} tokens in {TICKET_S // 3600} hours, the limit"
        )


async def list_tokens(ctl: Controller, caller: Caller, wanted: TokenFilter) -> list[TokenInfo]:
    rows = _matching(ctl, caller.principal, wanted, await valid_tokens(ctl))
    return [_info(row) for row in rows]


async def revoke_tokens(
    ctl: Controller, caller: Caller, wanted: TokenFilter, receipt: Receipt
) -> list[TokenInfo]:
    if not (wanted.ids or wanted.users or wanted.project):
        raise InvalidRequest("say which tokens to revoke: by id, by user or by project")
    async with ctl.projects.lock:
        check_still_valid(ctl.tokens, caller)
        ctl.journal.check_writable()
        valid = await valid_tokens(ctl)
        found = _matching(ctl, caller.principal, wanted, valid)
        chosen = [row for row in found if not _info(row).admin]
        if wanted.ids and len(chosen) < len(found):
            raise Conflict(
                "that is the cluster's own token; to replace it, remove the file `token` from"
                " the cluster's folder and restart the controller"
            )
        rows = with_descendants(chosen, valid)
        reply = [_info(row) for row in rows]
        await revoke(ctl, caller, rows, Changes(receipts=receipt(reply)).write)
    return reply


async def valid_tokens(ctl: Controller) -> list[AnyRow]:
    query = tokens.select().where(_valid()).order_by(tokens.c.created_at)
    return await ctl.database.read(lambda connection: list(connection.execute(query)))


def with_descendants(chosen: Iterable[AnyRow], valid: list[AnyRow]) -> list[AnyRow]:
    children = defaultdict(list)
    for row in valid:
        children[row.parent].append(row)
    found, left = {}, list(chosen)
    while left:
        row = left.pop()
        found[row.sha256] = row
        left += children.pop(row.sha256, ())
    return sorted(found.values(), key=lambda row: row.created_at)


async def revoke(
    ctl: Controller, caller: Caller, rows: list[AnyRow], also: Callable[[Connection], object]
) -> None:
    """In one transaction with `also`. Hold the projects' lock."""
    now = time.time()

    def write(connection: Connection) -> None:
        for chunk in chunks(row.sha256 for row in rows):
            which = tokens.c.sha256.in_(chunk)
            connection.execute(tokens.update().where(which).values(revoked_at=now))
        also(connection)

    await ctl.database.write(write)
    for row in rows:
        del ctl.tokens.holders[row.sha256]
        ctl.tokens.revoked[token_id(row.sha256)] = now
        log.info(
            "%s revoked token %s of %s", caller.principal.user, token_id(row.sha256), row.user_name
        )
    if rows:
        tell_nodes(ctl, ctl.peers)


def _matching(
    ctl: Controller, principal: Principal, wanted: TokenFilter, valid: list[AnyRow]
) -> list[AnyRow]:
    """A token that is named by its id must be among them."""
    users, ids = set(wanted.users), set(wanted.ids)
    is_manager = Scope.MANAGE in principal.scopes and principal.user in ctl.projects.managed
    if not (is_manager or all(map(principal.may_touch, users))):
        raise PermissionDenied("only admins and managers may touch another user's tokens")
    top = wanted.project and ctl.projects.choose(principal, wanted.project)

    def may_revoke(row: AnyRow) -> bool:
        if Scope.MANAGE in row.scopes.split() and Scope.MANAGE not in principal.scopes:
            return False
        if principal.may_touch(row.user_name):
            return not principal.project or is_within(row.project or "", principal.project)
        return bool(row.project) and ctl.projects.role(principal, row.project) == "manager"

    rows = [
        row
        for row in valid
        if (not users or row.user_name in users)
        and (not ids or token_id(row.sha256) in ids)
        and (not top or is_within(row.project or "", top))
        and may_revoke(row)
    ]
    if unknown := ids - {token_id(row.sha256) for row in rows}:
        # Cut short, since a whole token may have been given in place of its id.
        shown = token_id(min(unknown))
        raise NotFound(f"there is no token with the id {shown!r}; `dproject token list` shows ids")
    return rows


def _info(row: AnyRow) -> TokenInfo:
    scopes = row.scopes.split()
    return TokenInfo(
        id=token_id(row.sha256),
        user=row.user_name,
        uid=row.uid,
        admin=Scope.ADMIN in scopes,
        project=row.project,
        role="manager" if Scope.MANAGE in scopes else "member",
        parent=row.parent and token_id(row.parent),
        comment=row.comment or "",
        created_at=datetime.fromtimestamp(row.created_at, UTC),
        expires_at=row.expires_at and datetime.fromtimestamp(row.expires_at, UTC),
    )
