"""Opens the WebSocket of `dsec.calls`, and ends it without waiting for a node that is frozen."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress

import aiohttp

from dsec import api, calls
from dsec.errors import DSecError
from dsec.units import MIB
from libdsec.transport.asynchronous import new_connector, origin
from libdsec.transport.endpoint import Endpoint
from libdsec.transport.wire import CONNECT_TIMEOUT_S, decode_reply

# A node that is silent for this long gets a ping, and half as long again to answer it.
HEARTBEAT_S = 10.0
# Several times the largest answer: two full streams at the highest `output_bytes`.
_MAX_RESPONSE_FRAME_BYTES = 512 * MIB


@asynccontextmanager
async def open_websocket(endpoint: Endpoint) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
    """A node's refusal is raised as its `DSecError`."""
    transports: list[asyncio.Transport] = []

    async def inspect(response: aiohttp.ClientResponse) -> None:
        if response.status != 101:
            decode_reply(endpoint, api.HEALTH, response.status, await response.read())
            raise DSecError(f"{endpoint.url} is not a node")
        if response.connection and response.connection.transport:
            transports.append(response.connection.transport)

    headers = {
        "Authorization": f"Bearer {endpoint.token}",
        calls.VERSION_HEADER: str(calls.VERSION),
    }
    with ExitStack() as lifetime:
        connector = new_connector(endpoint, lifetime)
        async with aiohttp.ClientSession(connector=connector, raise_for_status=inspect) as http:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                websocket = await http.ws_connect(
                    origin(endpoint) + endpoint.path_prefix + calls.PATH,
                    headers=headers,
                    heartbeat=HEARTBEAT_S,
                    max_msg_size=_MAX_RESPONSE_FRAME_BYTES,
                )
            try:
                yield websocket
            finally:
                # A polite close would wait until the node had read all that is buffered.
                for transport in transports:
                    with suppress(AttributeError):  # asyncio's, if it has closed after a flush.
                        transport.abort()
                await websocket.close()
