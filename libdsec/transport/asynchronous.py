"""Connections to one daemon, the controller or a node, for many calls at once."""

import asyncio
import io
from contextlib import ExitStack, nullcontext

import aiohttp
from yarl import URL

from dsec.api import Reply, Request, Route
from dsec.errors import DSecError
from dsec.home import socket_address
from dsec.units import KIB
from libdsec.transport.endpoint import Endpoint
from libdsec.transport.retry import DEFAULT_RETRY_S, Retry
from libdsec.transport.wire import CONNECT_TIMEOUT_S, HttpRequest, decode_reply, encode_request

# A burst of calls shares this many connections. Calls that wait on the daemon don't count, or
# they would hold up the rest.
_MAX_PROMPT_CALLS = 32
_SLOWEST_UPLOAD_BYTES_PER_S = 256 * KIB


class AsyncConnection:
    """The twin of `blocking.Connection`. It belongs to the event loop of its first call."""

    def __init__(self, endpoint: Endpoint, *, retry_s: float = DEFAULT_RETRY_S) -> None:
        self._endpoint = endpoint
        self._retry_s = retry_s
        self._has_answered = False
        self._closed = False
        self._prompt_calls = asyncio.Semaphore(_MAX_PROMPT_CALLS)
        self._session: aiohttp.ClientSession | None = None
        self._address = ExitStack()
        self._origin = origin(endpoint)

    async def aclose(self) -> None:
        self._closed = True
        with self._address:
            if self._session:
                await self._session.close()

    async def call(
        self, route: Route[Request, Reply], request: Request, *, retry_s: float | None = None
    ) -> Reply:
        """The daemon's reply, or the `DSecError` that it raised."""
        message = encode_request(self._endpoint, route, request)
        retry_s = self._retry_s if retry_s is None else retry_s
        retry = Retry(self._endpoint, message, retry_s, has_answered=self._has_answered)
        turn = nullcontext() if getattr(request, "wait_s", 0) else self._prompt_calls
        while True:
            try:
                async with turn:
                    status, body = await self._exchange(message)
                self._has_answered = True
                return decode_reply(self._endpoint, route, status, body)
            except DSecError as error:
                pause_s = retry.after_refusal(error)
            except aiohttp.ClientConnectorCertificateError as error:
                pause_s = retry.after_no_trust(error.certificate_error)
            except aiohttp.ClientConnectorError as error:
                pause_s = retry.after_no_connection(error.os_error)
            except aiohttp.ConnectionTimeoutError as error:
                pause_s = retry.after_no_connection(error)
            except (aiohttp.ClientError, TimeoutError) as error:
                pause_s = retry.after_drop(error)
            except OSError as error:  # The folder of a socket with a long path can't be opened.
                pause_s = retry.after_no_connection(error)
            await asyncio.sleep(pause_s)

    async def _exchange(self, message: HttpRequest) -> tuple[int, bytes]:
        upload_s = len(message.body or b"") / _SLOWEST_UPLOAD_BYTES_PER_S
        async with self._open_session().request(
            message.method,
            URL(self._origin + message.target, encoded=True),
            headers=message.headers,
            data=io.BytesIO(message.body) if message.body else None,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(message.timeout_s + upload_s, CONNECT_TIMEOUT_S),
        ) as response:
            return response.status, await response.read()

    def _open_session(self) -> aiohttp.ClientSession:
        if self._closed:
            raise DSecError("the client is closed")
        if self._session is None:
            connector = new_connector(self._endpoint, self._address)
            self._session = aiohttp.ClientSession(connector=connector)
        return self._session


def origin(endpoint: Endpoint) -> str:
    scheme = "https" if endpoint.tls else "http"
    return str(URL.build(scheme=scheme, host=endpoint.host, port=endpoint.port))


def new_connector(endpoint: Endpoint, lifetime: ExitStack) -> aiohttp.BaseConnector:
    """It can connect until `lifetime` is closed."""
    if path := endpoint.socket_path:
        return aiohttp.UnixConnector(lifetime.enter_context(socket_address(path)), limit=0)
    return aiohttp.TCPConnector(limit=0, ssl=endpoint.tls_context() if endpoint.tls else True)
