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
from libdsec.transport.failover import LOOK_S, Addresses
from libdsec.transport.retry import DEFAULT_RETRY_S, Retry
from libdsec.transport.wire import HttpRequest, decode_reply, encode_request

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
        self._addresses = Addresses(endpoint)
        self._sessions: dict[Endpoint, tuple[aiohttp.ClientSession, str]] = {}
        self._address = ExitStack()
        # With several addresses: the one that each call under way uses, by what would end the call.
        self._under_way: dict[asyncio.Timeout, Endpoint] = {}
        self._lookout: asyncio.Task[None] | None = None

    async def aclose(self) -> None:
        self._closed = True
        with self._address:
            if self._lookout:
                self._lookout.cancel()
            for session, _ in self._sessions.values():
                await session.close()

    async def call(
        self, route: Route[Request, Reply], request: Request, *, retry_s: float | None = None
    ) -> Reply:
        """The daemon's reply, or the `DSecError` that it raised."""
        message = encode_request(self._endpoint, route, request)
        retry_s = self._retry_s if retry_s is None else retry_s
        retry = Retry(self._endpoint, message, retry_s, has_answered=self._has_answered)
        turn = nullcontext() if getattr(request, "wait_s", 0) else self._prompt_calls
        exchange = self._watched_exchange if self._addresses.are_several else self._exchange
        while True:
            try:
                async with turn:
                    used = self._addresses.current
                    status, body = await exchange(used, message)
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
            self._addresses.move_on(used)
            await asyncio.sleep(pause_s)

    async def _watched_exchange(self, used: Endpoint, message: HttpRequest) -> tuple[int, bytes]:
        if self._lookout is None or self._lookout.done():
            self._lookout = asyncio.create_task(self._look_out())
        try:
            async with asyncio.timeout(None) as ending:
                self._under_way[ending] = used
                return await self._exchange(used, message)
        except TimeoutError:
            if ending.expired():
                raise aiohttp.ClientConnectionError("another has taken over") from None
            raise
        finally:
            self._under_way.pop(ending, None)

    async def _look_out(self) -> None:
        while self._under_way:
            before = set(self._under_way)
            await asyncio.sleep(LOOK_S)
            for used in {self._under_way[call] for call in before & self._under_way.keys()}:
                if await asyncio.to_thread(self._addresses.find_successor, used):
                    for call in [c for c, each in self._under_way.items() if each is used]:
                        del self._under_way[call]
                        call.reschedule(0)

    async def _exchange(self, used: Endpoint, message: HttpRequest) -> tuple[int, bytes]:
        session, start = self._open_session(used)
        connect_s = self._addresses.connect_timeout_s
        upload_s = len(message.body or b"") / _SLOWEST_UPLOAD_BYTES_PER_S
        async with session.request(
            message.method,
            URL(start + message.target, encoded=True),
            headers=message.headers,
            data=io.BytesIO(message.body) if message.body else None,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(message.timeout_s + upload_s, connect_s),
        ) as response:
            return response.status, await response.read()

    def _open_session(self, used: Endpoint) -> tuple[aiohttp.ClientSession, str]:
        """With the start of its URLs."""
        if self._closed:
            raise DSecError("the client is closed")
        if used not in self._sessions:
            connector = new_connector(used, self._address)
            self._sessions[used] = aiohttp.ClientSession(connector=connector), origin(used)
        return self._sessions[used]


def origin(endpoint: Endpoint) -> str:
    scheme = "https" if endpoint.tls else "http"
    return str(URL.build(scheme=scheme, host=endpoint.host, port=endpoint.port))


def new_connector(endpoint: Endpoint, lifetime: ExitStack) -> aiohttp.BaseConnector:
    """It can connect until `lifetime` is closed."""
    if path := endpoint.socket_path:
        return aiohttp.UnixConnector(lifetime.enter_context(socket_address(path)), limit=0)
    return aiohttp.TCPConnector(limit=0, ssl=endpoint.tls_context() if endpoint.tls else True)
