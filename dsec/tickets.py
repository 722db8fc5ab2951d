"""Signed, expiring tokens by which the controller lets a client reach one sandbox on its node."""

import hmac
from collections.abc import Container

from dsec.errors import Unauthenticated
from dsec.ids import AttemptId


def sign_ticket(key: bytes, attempt: AttemptId, expires_at: float, token_id: str = "") -> str:
    """`token_id` is of the token with which it was asked for. Revoking that ends the ticket."""
    claim = ".".join(map(str, (*attempt, int(expires_at), token_id)))
    return f"{claim}.{_signature(key, claim)}"


def verify_ticket(key: bytes, token: str, now: float, revoked: Container[str] = ()) -> AttemptId:
    claim, _, signature = token.rpartition(".")
    if not (key and token.isascii() and hmac.compare_digest(signature, _signature(key, claim))):
        raise Unauthenticated("this is not a ticket for a sandbox on this node")
    *numbers, token_id = claim.split(".")
    job_id, index, number, expires_at = map(int, numbers)
    if token_id in revoked:
        raise Unauthenticated("the token that got this ticket has been revoked")
    if now > expires_at:
        raise Unauthenticated("the ticket has expired; ask the controller for another")
    return AttemptId(job_id, index, number)


def same_sandbox(token: str, other: str) -> bool:
    """Whether two tickets are for the same attempt. It checks neither."""
    return token.split(".")[:3] == other.split(".")[:3]


def _signature(key: bytes, claim: str) -> str:
    return hmac.digest(key, claim.encode(), "sha256").hex()
