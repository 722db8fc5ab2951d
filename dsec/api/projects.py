"""Projects and tokens."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta

from dsec.api.base import Report, Route
from dsec.spec import (
    Name,
    Record,
)


class TokenGrant(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Makes a token valid. The caller draws it at random, and sends only its hash."""

    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}$", max_length=64)]
    # By default the caller. Only an admin may name another.
    user: Name = ""
    comment: Name = ""


class TokenInfo(Report, frozen=True, kw_only=True):
    id: str
    user: str
    # None for a user with no Unix account, whose jobs can't touch the host's files.
    uid: int | None
    admin: bool
    comment: str
    created_at: datetime


class TokenFilter(Record, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Tokens that match every field that is set, among the caller's own, or all for an admin."""

    ids: tuple[str, ...] = ()
    users: tuple[str, ...] = ()


TOKENS = Route("GET", "/v1/tokens", TokenFilter, list[TokenInfo])
ISSUE_TOKEN = Route("POST", "/v1/tokens", TokenGrant, TokenInfo)
# A filter with no field set is refused. Tickets that were handed out last until they expire.
REVOKE_TOKENS = Route("POST", "/v1/tokens/revoke", TokenFilter, list[TokenInfo])
