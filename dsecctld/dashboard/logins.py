"""Who is looking. A link works once, and gives the browser a cookie and a key.

A browser sends a cookie to every port of a host, and at other sites' bidding, so the cookie opens
only the page's own files. All data takes the key, which the page keeps and sends as a header.
"""

import hashlib
import hmac
import secrets
import time
from typing import Literal

import msgspec

from dsec.dsecctld.controller import Controller
from dsec.dsecctld.dashboard.state import Link, Login
from dsec.dsecctld.identity import Caller, holder, unix_principal
from dsec.errors import Unauthenticated
from dsec.spec import Account

LINK_S = 10 * 60
LOGIN_S = 12 * 3600
_MAX_LINKS_PER_USER = 20
_ADVICE = "run `dsec dashboard`, and open the link that it prints"

Purpose = Literal["cookie", "key"]


def new_link(ctl: Controller, caller: Caller) -> tuple[str, float]:
    """Its code, and when that expires."""
    account = None if caller.token_sha256 else caller.principal.account
    login = Login(
        token_sha256=caller.token_sha256,
        account=account and Account(uid=account.uid, gid=account.gid),
        expires_at=time.time() + LINK_S,
    )
    links, code = ctl.dashboard.links, secrets.token_urlsafe(24)
    alike = [each for each in links if links[each].user == caller.principal.user]
    for old in alike[: 1 - _MAX_LINKS_PER_USER]:
        del links[old]
    links[_hashed(code)] = Link(caller.principal.user, login)
    return code, login.expires_at


def redeem(ctl: Controller, code: str) -> Login:
    link = ctl.dashboard.links.pop(_hashed(code), None)
    if link is None or link.login.expires_at <= time.time():
        raise Unauthenticated(f"a link works once, within {LINK_S // 60} minutes; {_ADVICE}")
    _caller(ctl, link.login)
    return msgspec.structs.replace(link.login, expires_at=time.time() + LOGIN_S)


def _hashed(code: str) -> bytes:
    return hashlib.sha256(code.encode(errors="replace")).digest()


def check(ctl: Controller, purpose: Purpose, signed: str) -> Caller:
    return _caller(ctl, _verified(ctl, purpose, signed))


def sign(ctl: Controller, purpose: Purpose, login: Login) -> str:
    claim = msgspec.msgpack.encode(login).hex()
    return f"{claim}.{_signature(ctl, purpose, claim)}"


def _verified(ctl: Controller, purpose: Purpose, signed: str) -> Login:
    claim, _, signature = signed.partition(".")
    if not (signed.isascii() and hmac.compare_digest(signature, _signature(ctl, purpose, claim))):
        raise Unauthenticated(f"you are not logged in; {_ADVICE}")
    login = msgspec.msgpack.decode(bytes.fromhex(claim), type=Login)
    if login.expires_at <= time.time():
        raise Unauthenticated(f"the login has expired; {_ADVICE}")
    return login


def _caller(ctl: Controller, login: Login) -> Caller:
    if login.account:
        principal = unix_principal(login.account.uid, login.account)
    else:
        principal = holder(ctl.tokens, login.token_sha256)
    # Its tickets are for the controller's own use, from the controller's host.
    return Caller(principal, True, "", True, login.token_sha256)


def _signature(ctl: Controller, purpose: Purpose, claim: str) -> str:
    return hmac.digest(ctl.secret, f"dashboard {purpose} {claim}".encode(), "sha256")[:16].hex()
