"""Issues, lists and revokes users' tokens. Of each, only its hash is ever sent here or kept."""

import asyncio
import logging
import pwd
import re
import time
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, Connection, func, select

from dsec.api import TokenFilter, TokenGrant, TokenInfo
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.changes import Changes
from dsec.dsecctld.db.database import AnyRow, chunks
from dsec.dsecctld.db.tables import tokens
from dsec.dsecctld.idempotency import Receipt
from dsec.dsecctld.identity import Caller, Principal, Scope, listed_account
from dsec.errors import (
    Conflict,
    InvalidRequest,
    LimitExceeded,
    NotFound,
    PermissionDenied,
    Unauthenticated,
)
from dsec.spec import Account

MAX_TOKENS_PER_USER = 100
# A token's id is the start of its hash.
_ID_CHARACTERS = 12
_USER_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._@-]{0,63}")

log = logging.getLogger(__name__)


async def issue_token(
    ctl: Controller, caller: Caller, grant: TokenGrant, receipt: Receipt
) -> TokenInfo:
    """The token is for that user's own jobs, even where the user is an admin."""
    issuer = caller.principal
    user = grant.user or issuer.user
    if not issuer.may_touch(user):
        raise PermissionDenied("only the cluster's owner and root may issue another user's token")
    if user != issuer.user and not _USER_NAME.fullmatch(user):
        raise InvalidRequest(
            f"{user!r} is no name for a user; use up to 64 letters, digits, . _ @ and -"
        )
    account = await asyncio.to_thread(_account, issuer, user)
    ctl.journal.check_writable()

    def write(connection: Connection) -> TokenInfo:
        def count(*conditions: ColumnElement[bool]) -> int:
            return connection.execute(select(func.count()).where(*conditions)).scalar_one()

        # Or a token could be renewed by a request that raced with its revocation.
        if caller.token_sha256 and not count(tokens.c.sha256 == caller.token_sha256):
            raise Unauthenticated("the token has been revoked")
        if count(tokens.c.sha256.startswith(grant.sha256[:_ID_CHARACTERS])):
            raise Conflict("a token with this id exists; draw another")
        if count(tokens.c.user_name == user) >= MAX_TOKENS_PER_USER:
            raise LimitExceeded(f"{user} has {MAX_TOKENS_PER_USER} tokens, the limit; revoke some")
        added = tokens.insert().values(
            sha256=grant.sha256,
            user_name=user,
            uid=account.uid if account else None,
            scopes=Scope.JOBS.value,
            comment=grant.comment,
            created_at=time.time(),
        )
        info = _info(connection.execute(added.returning(tokens)).one())
        Changes(receipts=receipt(info)).write(connection)
        return info

    info = await ctl.database.write(write)
    ctl.tokens[grant.sha256] = Principal(user, frozenset([Scope.JOBS]), account)
    log.info("%s issued token %s for %s", issuer.user, info.id, user)
    return info


async def list_tokens(ctl: Controller, caller: Caller, wanted: TokenFilter) -> list[TokenInfo]:
    rows = await ctl.database.read(lambda connection: _find(connection, caller.principal, wanted))
    return [_info(row) for row in rows]


async def revoke_tokens(
    ctl: Controller, caller: Caller, wanted: TokenFilter, receipt: Receipt
) -> list[TokenInfo]:
    if not (wanted.ids or wanted.users):
        raise InvalidRequest("say which tokens to revoke: by id or by user")
    ctl.journal.check_writable()

    def write(connection: Connection) -> dict[str, TokenInfo]:
        found = {row.sha256: _info(row) for row in _find(connection, caller.principal, wanted)}
        revoked = {sha256: info for sha256, info in found.items() if not info.admin}
        if wanted.ids and len(revoked) < len(found):
            raise Conflict(
                "that is the cluster's own token; to replace it, remove the file `token` from"
                " the cluster's folder and restart the controller"
            )
        for chunk in chunks(revoked):
            connection.execute(tokens.delete().where(tokens.c.sha256.in_(chunk)))
        Changes(receipts=receipt(list(revoked.values()))).write(connection)
        return revoked

    revoked = await ctl.database.write(write)
    for sha256, info in revoked.items():
        del ctl.tokens[sha256]
        log.info("%s revoked token %s of %s", caller.principal.user, info.id, info.user)
    return list(revoked.values())


def _account(issuer: Principal, user: str) -> Account | None:
    if user == issuer.user:
        return listed_account(issuer.account.uid if issuer.account else None)
    try:
        return listed_account(pwd.getpwnam(user).pw_uid)
    except KeyError:
        return None


def _find(connection: Connection, principal: Principal, wanted: TokenFilter) -> list[AnyRow]:
    """A token that is named by its id must be among them."""
    users, ids = set(wanted.users), set(wanted.ids)
    if not all(map(principal.may_touch, users)):
        raise PermissionDenied("only the cluster's owner and root may touch another user's tokens")
    query = tokens.select().order_by(tokens.c.created_at)
    if not principal.is_admin:
        query = query.where(tokens.c.user_name == principal.user)
    rows = [
        row
        for row in connection.execute(query)
        if (not users or row.user_name in users) and (not ids or row.sha256[:_ID_CHARACTERS] in ids)
    ]
    if unknown := ids - {row.sha256[:_ID_CHARACTERS] for row in rows}:
        # Cut short, since a whole token may have been given in place of its id.
        shown = min(unknown)[:_ID_CHARACTERS]
        raise NotFound(f"there is no token with the id {shown!r}; `dproject token list` shows ids")
    return rows


def _info(row: AnyRow) -> TokenInfo:
    return TokenInfo(
        id=row.sha256[:_ID_CHARACTERS],
        user=row.user_name,
        uid=row.uid,
        admin=Scope.ADMIN in row.scopes.split(),
        comment=row.comment or "",
        created_at=datetime.fromtimestamp(row.created_at, UTC),
    )
