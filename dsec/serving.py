"""Serves the routes of `api.py` with aiohttp, for both daemons."""

import logging
import socket
import ssl
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from dsec.api import ErrorReply, Reply, Request, Route
from dsec.errors import DSecError, InvalidRequest, LimitExceeded
from dsec.home import socket_address
from dsec.units import KIB, format_size

Caller = TypeVar("Caller")

# A list of ids in a query string can be long.
_MAX_URL_BYTES = 256 * KIB
_BACKLOG = 4096
_NOT_HTTP = (HttpProcessingError, web.RequestPayloadError)

# An application's routes, and how often it has answered with each code of error.
ROUTES = web.AppKey("routes", list[Route[Any, Any]])
ERRORS = web.AppKey("errors", Counter[str])

log = logging.getLogger(__name__)
# What is not HTTP gets a 400. With a traceback for each, a stranger could flush the log.
logging.getLogger("aiohttp.server").addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], _NOT_HTTP))
)


class Body(NamedTuple):
    size_bytes: int
    pieces: AsyncIterator[bytes]


def new_app(max_request_bytes: int) -> web.Application:
    app = web.Application(middlewares=[_errors_as_json], client_max_size=max_request_bytes)
    app[ROUTES], app[ERRORS] = [], Counter({DSecError.code: 0})
    return app


def add_route(
    app: web.Application,
    route: Route[Request, Reply],
    identify: Callable[[web.Request], Caller],
    handle: Callable[[Caller, Request], Awaitable[Reply | web.StreamResponse]],
) -> None:
    """`identify` runs first, so no stranger's request is ever read."""
    lists = {
        field.name
        for field in msgspec.inspect.type_info(route.request).fields  # type: ignore[attr-defined]
        if isinstance(field.type, msgspec.inspect.VarTupleType)
    }

    async def respond(http: web.Request) -> web.StreamResponse:
        caller = identify(http)
        try:
            if route.method == "POST":
                request = _decode_body(route, await _read_body(http), http.match_info)
            else:
                query = http.query
                fields: dict[str, Any] = {
                    key: query.getall(key) if key in lists else query[key] for key in query
                }
                request = msgspec.convert(fields | http.match_info, route.request, strict=False)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidRequest(f"bad request: {error}") from None
        reply = await handle(caller, request)
        return reply if isinstance(reply, web.StreamResponse) else json_response(reply)

    app.router.add_route(route.method, route.path, respond)
    app[ROUTES].append(route)


def add_put_route(
    app: web.Application,
    route: Route[Request, Reply],
    identify: Callable[[web.Request], Caller],
    handle: Callable[[Caller, Request, Body], Awaitable[Reply]],
) -> None:
    """The body is left for `handle` to bound and to read."""

    async def respond(http: web.Request) -> web.StreamResponse:
        caller = identify(http)
        try:
            request = msgspec.convert(
                {**http.query, **http.match_info}, route.request, strict=False
            )
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"bad request: {error}") from None
        if http.content_length is None:
            raise InvalidRequest("bad request: a PUT needs a Content-Length")
        body = Body(http.content_length, http.content.iter_any())
        return json_response(await handle(caller, request, body))

    app.router.add_route(route.method, route.path, respond)
    app[ROUTES].append(route)


def bearer_token(http: web.Request) -> str:
    scheme, _, token = http.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


@asynccontextmanager
async def serving(
    app: web.Application,
    socket_path: Path | None,
    listen: str,
    tls: ssl.SSLContext | None = None,
    *,
    ends_with_caller: bool = False,
) -> AsyncIterator[str]:
    """Serve on a Unix socket, and on `listen` (HOST:PORT) if set. Yields that URL, or "".

    With `ends_with_caller`, a handler is cancelled when its caller leaves.
    """
    runner = web.AppRunner(
        app,
        access_log=None,
        shutdown_timeout=0.1,
        max_line_size=_MAX_URL_BYTES,
        handler_cancellation=ends_with_caller,
    )
    await runner.setup()
    try:
        with _bound(socket_path) if socket_path else nullcontext() as listener:
            if listener:
                await web.SockSite(runner, listener, backlog=_BACKLOG).start()
            yield await _serve_tcp(runner, listen, tls) if listen or not listener else ""
    finally:
        await runner.cleanup()


@contextmanager
def _bound(path: Path) -> Iterator[socket.socket]:
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with socket_address(path) as address:
        listener.bind(address)
    # Anyone may connect; each request is then judged by who sent it.
    path.chmod(0o666)
    try:
        yield listener
    finally:
        path.unlink(missing_ok=True)


async def _serve_tcp(runner: web.AppRunner, listen: str, tls: ssl.SSLContext | None) -> str:
    host, _, port = listen.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise InvalidRequest(f"can't listen on {listen!r}; write HOST:PORT, such as 127.0.0.1:6817")
    await web.TCPSite(
        runner, host.strip("[]"), int(port), backlog=_BACKLOG, ssl_context=tls
    ).start()
    if host in ("0.0.0.0", "[::]"):
        host = socket.gethostname()
    return f"{'https' if tls else 'http'}://{host}:{runner.addresses[-1][1]}"


async def _read_body(http: web.Request) -> bytes | bytearray:
    limit = http.client_max_size
    refusal = LimitExceeded(f"the request is larger than the limit of {format_size(limit)}")
    if (http.content_length or 0) > limit:
        raise refusal
    body = bytearray()
    async for chunk in http.content.iter_any():
        body += chunk
        if len(body) > limit:
            raise refusal
    return body


def _decode_body(
    route: Route[Request, Reply], body: bytes | bytearray, in_path: Mapping[str, str]
) -> Request:
    """What the path names is what the request acts on. The body may repeat that."""
    if in_path:
        fields = msgspec.json.decode(body, type=dict[str, Any])
        for field in msgspec.structs.fields(route.request):
            if field.name in in_path:
                value = msgspec.convert(in_path[field.name], field.type, strict=False)
                if fields.setdefault(field.name, value) != value:
                    raise InvalidRequest(
                        f"bad request: the path and the body differ in {field.name}"
                    )
        body = msgspec.json.encode(fields)
    return msgspec.json.decode(body, type=route.request)


def json_response(reply: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(reply)
    return web.Response(body=body, status=status, content_type="application/json")


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except DSecError as error:
        request.app[ERRORS][error.code] += 1
        return json_response(ErrorReply(code=error.code, message=str(error)), error.http_status)
    except web.HTTPClientError as error:
        message = f"{request.method} {request.path}: {error.reason}"
        return json_response(ErrorReply(code=InvalidRequest.code, message=message), error.status)
    except web.RequestPayloadError:
        message = "bad request: the body is not encoded as its headers say"
        response = json_response(ErrorReply(code=InvalidRequest.code, message=message), 400)
        response.force_close()
        return response
    except ConnectionError:
        return web.Response(status=400)  # The client has left.
    except Exception as error:
        request.app[ERRORS][DSecError.code] += 1
        log.exception("%s %r failed", request.method, request.path)
        message = f"internal error ({type(error).__name__}); the daemon's log has the details"
        return json_response(ErrorReply(code=DSecError.code, message=message), 500)
