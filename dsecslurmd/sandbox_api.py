"""What a node serves to the holder of a ticket, with or without the controller."""

import time

from aiohttp import web

from dsec import api
from dsec.backends.agent.channel import AgentLost
from dsec.dsecslurmd.attempt import Attempt
from dsec.dsecslurmd.batch import SCRIPT_KEY
from dsec.dsecslurmd.identity import Identity
from dsec.dsecslurmd.node import Node
from dsec.errors import NotFound
from dsec.serving import add_route, bearer_token, new_app
from dsec.tickets import verify_ticket
from dsec.units import MIB


def sandbox_app(node: Node, identity: Identity) -> web.Application:
    def ticketed(http: web.Request) -> Attempt:
        key = verify_ticket(identity.ticket_key, bearer_token(http), time.time())
        attempt = node.attempts.get(key)
        if attempt is None or attempt.forgotten.is_set():
            raise NotFound(f"there is no sandbox for {key} on {node.name}")
        return attempt

    app = new_app(MIB)
    add_route(app, api.LIVE_OUTPUT, ticketed, _live_output)
    return app


async def _live_output(attempt: Attempt, query: api.LiveOutputQuery) -> api.OutputChunk:
    if not (attempt.sandbox and attempt.started_at):
        raise NotFound(f"{attempt.id} has not started")
    try:
        offset, data, end = await attempt.sandbox.agent.read_output(
            SCRIPT_KEY, query.stream, query.offset, query.wait_s
        )
    except AgentLost:
        raise NotFound(f"the sandbox of {attempt.id} is gone") from None
    return api.OutputChunk(attempt=attempt.id.number, offset=offset, data=data, end=end)
