"""Hands out tickets, by which a caller reaches a live sandbox on its node, and takes them back."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime

from dsec import link
from dsec.api import Ticket, token_id
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.identity import Caller, check_still_valid
from dsec.dsecctld.peers import ticket_key
from dsec.dsecctld.projects.view import View
from dsec.scheduler.model import Attempt
from dsec.tickets import sign_ticket

# So long may the controller be away before a client loses a sandbox that it has just opened.
TICKET_S = 12 * 3600


def node_url(ctl: Controller, caller: Caller, attempt: Attempt) -> str:
    """Empty if the caller can't reach the node."""
    peer = ctl.peers[attempt.node.name]
    if caller.ingress_url and peer.tcp_url:
        from dsec.routing import path_to  # Few clusters have an ingress, and it is slow to load.

        # On the ingress's host, a node's loopback would be another's.
        is_private = peer.tcp_url.startswith("http:")
        return "" if is_private else caller.ingress_url + path_to(ctl.secret, peer.tcp_url)
    return (caller.by_unix_socket and peer.unix_url) or peer.tcp_url


def ticket_for(ctl: Controller, caller: Caller, attempt: Attempt) -> Ticket | None:
    """None for a caller who can't reach the node, or may not enter the job."""
    check_still_valid(ctl.tokens, caller)
    principal, url = caller.principal, node_url(ctl, caller, attempt)
    if not (url and View.of(ctl.projects, principal).enters(ctl.jobs[attempt.id.job_id].header)):
        return None
    expires_at = int(min(time.time() + TICKET_S, principal.expires_at or float("inf")))
    node = attempt.node.name
    key = ticket_key(ctl.secret, node, ctl.peers[node].fingerprint)
    token = sign_ticket(key, attempt.id, expires_at, token_id(caller.token_sha256))
    return Ticket(url=url, token=token, expires_at=datetime.fromtimestamp(expires_at, UTC))


def tell_nodes(ctl: Controller, nodes: Iterable[str]) -> None:
    """Which tokens' tickets to refuse. One that is away is told when it joins."""
    long_ago = time.time() - TICKET_S
    ids = frozenset(each for each, at in ctl.tokens.revoked.items() if at > long_ago)
    for node in nodes:
        if ids and (outbox := ctl.peers[node].outbox):
            outbox.put(link.Revoked(token_ids=ids))
