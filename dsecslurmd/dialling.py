"""How a node reaches its controller: by the socket in its home, or by TLS from another host."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from itertools import cycle
from pathlib import Path
from typing import Protocol

import aiohttp

from dsec import link
from dsec.errors import Unauthenticated
from dsec.home import socket_address
from dsec.host_credentials import HostCredentials
from dsec.tls import CONTROLLER_NAME, enrolled_context

# A host that is gone answers nothing, and its standby is waiting.
_CONNECT_TIMEOUT_S = 3
_CLOSING = aiohttp.ClientWSTimeout(ws_close=0.1)

Socket = aiohttp.ClientWebSocketResponse


class Dial(Protocol):
    def __call__(self) -> AbstractAsyncContextManager[Socket]: ...


def by_socket(path: Path) -> Dial:
    @asynccontextmanager
    async def dial() -> AsyncIterator[Socket]:
        with socket_address(path) as address:
            async with (
                aiohttp.ClientSession(connector=aiohttp.UnixConnector(address)) as session,
                session.ws_connect(
                    f"http://controller{link.PATH}", max_msg_size=0, timeout=_CLOSING
                ) as socket,
            ):
                yield socket

    return dial


def by_tls(credentials: HostCredentials) -> Dial:
    """Each call tries the next controller. One that refuses the node raises `Unauthenticated`."""
    context, urls = enrolled_context(credentials.pair, credentials.ca), cycle(credentials.urls)
    patience = aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT_S, total=4 * _CONNECT_TIMEOUT_S)

    @asynccontextmanager
    async def dial() -> AsyncIterator[Socket]:
        async with aiohttp.ClientSession(timeout=patience) as session:
            try:
                socket = await session.ws_connect(
                    next(urls).rstrip("/") + link.PATH,
                    ssl=context,
                    server_hostname=CONTROLLER_NAME,
                    max_msg_size=0,
                    timeout=_CLOSING,
                )
            except aiohttp.WSServerHandshakeError as error:
                if error.status == Unauthenticated.http_status:
                    raise Unauthenticated(f"node {credentials.name} has been revoked") from None
                raise
            async with socket:
                yield socket

    return dial
