"""Passes requests and WebSockets on as they come, and no faster than the other side takes them."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress

import aiohttp
from aiohttp import WSMsgType, web
from multidict import CIMultiDict
from yarl import URL

from dsec import __version__, calls, routing
from dsec.dsecctld.ingress.controllers import Controllers
from dsec.errors import InvalidRequest, Unavailable
from dsec.host_credentials import HostCredentials
from dsec.serving import new_app
from dsec.tls import CONTROLLER_NAME, enrolled_context, pinned_context
from dsec.units import MIB

# It answers while the controller is away, since calls to sandboxes still work then.
HEALTH_PATH = "/v1/ingress/health"
_CONNECT_TIMEOUT_S = 3
# As between a client and a node.
_NODE_PING_S, _CLIENT_PING_S = 10, 60
_MAX_RESPONSE_FRAME_BYTES = 512 * MIB
_CLOSE_S = 0.1
# These are about one connection, and not about the message.
_HOP_HEADERS = frozenset(
    ("connection", "expect", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade")
)
_NO_CONNECTION = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_FAILURES = (aiohttp.ClientError, OSError)

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class _Refused(Exception):
    """Carries a node's answer to a WebSocket that it would not open."""


@asynccontextmanager
async def relaying(
    credentials: HostCredentials, max_requests: int
) -> AsyncIterator[web.Application]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        # The caller bounds how long it waits, and its leaving ends the request.
        timeout=aiohttp.ClientTimeout(connect=_CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),  # Callers share this session.
        auto_decompress=False,
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
        raise_for_status=_check_upgrade,
    ) as session:
        tls = enrolled_context(credentials.pair, credentials.ca)
        controllers = Controllers(credentials.urls, session, tls)
        relay, app = _Relay(credentials.route_key, controllers, session, max_requests), new_app(MIB)
        app.router.add_get(HEALTH_PATH, _health)
        app.router.add_get(f"{routing.PREFIX}/{{route}}{calls.PATH}", relay.carry_calls)
        app.router.add_route("*", f"{routing.PREFIX}/{{route}}/{{rest:.*}}", relay.ask_node)
        app.router.add_route("*", "/{rest:.*}", relay.ask_controller)
        async with asyncio.TaskGroup() as group:
            lookout = group.create_task(controllers.look_out())
            yield app
            lookout.cancel()


class _Relay:
    def __init__(
        self,
        route_key: str,
        controllers: Controllers,
        session: aiohttp.ClientSession,
        max_requests: int,
    ) -> None:
        self._route_key = route_key
        self._controllers = controllers
        self._session = session
        self._room = max_requests

    async def ask_controller(self, http: web.Request) -> web.StreamResponse:
        controllers = self._controllers
        with self._counted():
            for url in list(controllers.urls):
                try:
                    async with controllers.using(url):
                        answer = await self._session.request(
                            http.method,
                            URL(url + http.rel_url.raw_path_qs, encoded=True),
                            headers=_headers_of(http),
                            data=http.content if http.body_exists else None,
                            allow_redirects=False,
                            ssl=controllers.tls,
                            server_hostname=CONTROLLER_NAME,
                        )
                        controllers.prefer(url)
                        return await _pass_back(answer, http)
                except _NO_CONNECTION:
                    continue  # Nothing of the body has been read.
                except _FAILURES:
                    raise Unavailable(
                        "the controller stopped answering the ingress; the request may have been"
                        " carried out"
                    ) from None
            raise Unavailable(f"the ingress reaches no controller at {', '.join(controllers.urls)}")

    async def ask_node(self, http: web.Request) -> web.StreamResponse:
        url, fingerprint = self._way_to_node(http)
        with self._counted(), _blaming_the_node():
            answer = await self._session.request(
                http.method,
                url,
                headers=_headers_of(http),
                data=http.content if http.body_exists else None,
                allow_redirects=False,
                ssl=pinned_context(fingerprint),
            )
            return await _pass_back(answer, http)

    async def carry_calls(self, http: web.Request) -> web.StreamResponse:
        url, fingerprint = self._way_to_node(http)
        client = web.WebSocketResponse(
            compress=False,
            timeout=_CLOSE_S,
            heartbeat=_CLIENT_PING_S,
            max_msg_size=calls.MAX_REQUEST_FRAME_BYTES + 1,
        )
        if not client.can_prepare(http):
            raise InvalidRequest("bad request: calls come by WebSocket")
        wanted = ("Authorization", calls.VERSION_HEADER)
        with self._counted():
            try:
                with _blaming_the_node():
                    node = await self._session.ws_connect(
                        url,
                        headers={key: http.headers[key] for key in wanted if key in http.headers},
                        ssl=pinned_context(fingerprint),
                        heartbeat=_NODE_PING_S,
                        max_msg_size=_MAX_RESPONSE_FRAME_BYTES,
                        timeout=aiohttp.ClientWSTimeout(ws_close=_CLOSE_S),
                    )
            except _Refused as refusal:
                status, body = refusal.args
                return web.Response(status=status, body=body, content_type="application/json")
            try:
                await client.prepare(http)
                await _join(client, node)
            finally:
                # A polite close would wait until a frozen node had read all that is buffered.
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CLOSE_S):
                        await node.close()
        return client

    def _way_to_node(self, http: web.Request) -> tuple[URL, str]:
        route = http.match_info["route"]
        origin, _, fingerprint = routing.node_url_of(self._route_key, route).partition("#")
        target = http.rel_url.raw_path_qs.removeprefix(f"{routing.PREFIX}/{route}")
        return URL(origin + target, encoded=True), fingerprint

    @contextmanager
    def _counted(self) -> Iterator[None]:
        if not self._room:
            raise Unavailable("the ingress has too many requests under way; run more of them")
        self._room -= 1
        try:
            yield
        finally:
            self._room += 1


async def _health(http: web.Request) -> web.Response:
    return web.json_response({"version": __version__})


async def _check_upgrade(response: aiohttp.ClientResponse) -> None:
    if "Upgrade" in response.request_info.headers and response.status != 101:
        async with response:
            raise _Refused(response.status, await response.content.read(MIB))


@contextmanager
def _blaming_the_node() -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        raise Unavailable(f"the ingress can't reach the node ({type(error).__name__})") from None


def _headers_of(http: web.Request) -> CIMultiDict[str]:
    if "Content-Encoding" in http.headers:  # Its body has been decoded, and has another length.
        raise InvalidRequest("bad request: an ingress takes no compressed body")
    return _end_to_end(http.headers)


def _end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict(pair for pair in headers.items() if pair[0].lower() not in _HOP_HEADERS)


async def _pass_back(answer: aiohttp.ClientResponse, http: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(status=answer.status, headers=_end_to_end(answer.headers))
    is_whole = False
    async with answer:
        try:
            with suppress(*_FAILURES):
                await response.prepare(http)
                async for piece in answer.content.iter_any():
                    await response.write(piece)
                is_whole = True
        finally:
            if http.transport and not is_whole:  # Or the caller would take a part for the whole.
                http.transport.abort()
    return response


async def _join(one: Socket, other: Socket) -> None:
    """Until either ends. The client then sends again whatever has no answer."""

    async def pump(source: Socket, sink: Socket) -> None:
        with suppress(*_FAILURES):
            while (frame := await source.receive()).type is WSMsgType.BINARY:
                await sink.send_bytes(frame.data)

    async with asyncio.TaskGroup() as group:
        pumps = [group.create_task(pump(one, other)), group.create_task(pump(other, one))]
        await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        for each in pumps:
            each.cancel()
