"""Hands out tickets, by which a caller reaches a live sandbox on its node."""

import time
from datetime import UTC, datetime

from dsec.api import Ticket
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.identity import Caller, holder
from dsec.dsecctld.peers import ticket_key
from dsec.scheduler.model import Attempt
from dsec.tickets import sign_ticket

# So long may the controller be away before a client loses a sandbox that it has just opened.
_TICKET_S = 12 * 3600


def node_url(ctl: Controller, caller: Caller, attempt: Attempt) -> str:
    """Empty if the caller can't reach the node."""
    peer = ctl.peers[attempt.node.name]
    return peer.unix_url if caller.by_unix_socket else peer.tcp_url


def ticket_for(ctl: Controller, caller: Caller, attempt: Attempt) -> Ticket | None:
    """The caller must be one who may touch the attempt's job."""
    if caller.token_sha256:  # It may have been revoked while the request waited.
        holder(ctl.tokens, caller.token_sha256)
    if not (url := node_url(ctl, caller, attempt)):
        return None
    expires_at = int(time.time()) + _TICKET_S
    token = sign_ticket(ticket_key(ctl.secret, attempt.node.name), attempt.id, expires_at)
    return Ticket(url=url, token=token, expires_at=datetime.fromtimestamp(expires_at, UTC))
