"""Passes bytes between a client and a server: as they are, or as HTTP, a request at a time.

Each request is parsed and written anew, so none can hide behind another that was checked.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import h11

_READ_BYTES = 256 * 1024
# Each is about one hop. After an upgrade the proxy could no longer see the host.
_NOT_PASSED = (b"connection", b"keep-alive", b"upgrade", b"http2-settings")


class Streams(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


async def pipe(client: Streams, server: Streams) -> None:
    """Until the server has finished."""

    async def copy(source: Streams, sink: Streams) -> None:
        while data := await source.reader.read(_READ_BYTES):
            sink.writer.write(data)
            await sink.writer.drain()
        sink.writer.write_eof()

    await _beside(copy(server, client), copy(client, server))


class _Side:
    def __init__(self, streams: Streams, role: type[h11.CLIENT | h11.SERVER]) -> None:
        self.streams = streams
        self.parser = h11.Connection(role)

    async def receive(self) -> Any:
        while (event := self.parser.next_event()) is h11.NEED_DATA:
            self.parser.receive_data(await self.streams.reader.read(_READ_BYTES))
        await asyncio.sleep(0)  # One read may hold thousands of chunks, and others are waiting.
        return event

    async def send(self, event: h11.Event) -> None:
        if data := self.parser.send(event):
            self.streams.writer.write(data)
            await self.streams.writer.drain()


class HttpRelay:
    _request: h11.Request

    def __init__(self, client: Streams, first: bytes) -> None:
        self._client = _Side(client, h11.SERVER)
        self._client.parser.receive_data(first)

    async def next_host(self, patience_s: float) -> str:
        """Of the next request. Empty if there will be none."""
        parser = self._client.parser
        if parser.our_state is not h11.IDLE:
            if set(parser.states.values()) != {h11.DONE}:
                return ""
            parser.start_next_cycle()
        async with asyncio.timeout(patience_s):
            request = await self._client.receive()
        if not isinstance(request, h11.Request):
            return ""
        self._request = request
        host = dict(request.headers).get(b"host", b"").decode("latin-1").lower()
        name, colon, port = host.partition(":")
        # A target that is a whole URL would override the header.
        if request.method == b"CONNECT" or not request.target.startswith(b"/"):
            return f"(proxy for {request.target[:200].decode('latin-1')})"
        return (host if colon and not port.isdecimal() else name.removesuffix(".")) or "(no name)"

    async def exchange(self, streams: Streams, mirror: str) -> None:
        """With `mirror`, the request is for its path below that URL."""
        request, server = self._request, _Side(streams, h11.CLIENT)
        headers, target = _passed(request), request.target
        if mirror:
            url = urlsplit(mirror)
            target = url.path.rstrip("/").encode() + target
            headers = [(k, url.netloc.encode() if k.lower() == b"host" else v) for k, v in headers]
        headers.append((b"Connection", b"close"))
        await server.send(h11.Request(method=request.method, target=target, headers=headers))
        await _beside(self._relay_response(server), self._relay_body(server))

    async def fail(self, status: int, text: str) -> None:
        """It ends the connection. Once an answer has begun, it cuts that short."""
        if self._client.parser.our_state is not h11.SEND_RESPONSE:
            raise ConnectionAbortedError
        body = f"dsec: {text}\n".encode(errors="replace")
        headers = {"Content-Type": "text/plain", "Content-Length": len(body), "Connection": "close"}
        pairs = [(name, str(value)) for name, value in headers.items()]
        await self._client.send(h11.Response(status_code=status, headers=pairs))
        if self._request.method != b"HEAD":
            await self._client.send(h11.Data(data=body))

    async def _relay_body(self, server: _Side) -> None:
        while isinstance(event := await self._client.receive(), h11.Data):
            await server.send(event)
        await server.send(h11.EndOfMessage())

    async def _relay_response(self, server: _Side) -> None:
        while not isinstance(event := await server.receive(), h11.EndOfMessage):
            if isinstance(event, h11.Response | h11.InformationalResponse):
                status, headers = event.status_code, _passed(event)
                event = type(event)(status_code=status, reason=event.reason, headers=headers)
            await self._client.send(event)
        await self._client.send(h11.EndOfMessage())


def _passed(event: h11.Request | h11.Response | h11.InformationalResponse) -> list[Any]:
    """A length beside a chunked encoding is how one request is smuggled in another."""
    is_chunked = any(name == b"transfer-encoding" for name, _ in event.headers)
    dropped = (*_NOT_PASSED, b"content-length") if is_chunked else _NOT_PASSED
    return [pair for pair in event.headers.raw_items() if pair[0].lower() not in dropped]


async def _beside(main: Coroutine[Any, Any, None], other: Coroutine[Any, Any, None]) -> None:
    """Until `main` has ended, or either has failed."""
    try:
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(other)
            await main
            running.cancel()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
