"""One HTTP exchange with a server inside a sandbox, which is trusted no more than the agent."""

import errno

import h11

from dsec import calls
from dsec.backends.agent.messages import Bounds, Cause
from dsec.backends.agent.protocol import Agent
from dsec.errors import InvalidRequest
from dsec.units import MIB, format_size

# Room for the headers and the framing of chunks.
_FRAMING_BYTES = MIB
_POLL_S = 30
_OWN_HEADERS = ("connection", "content-length", "transfer-encoding")


class Exchange:
    """The agent keeps the whole response, so a later daemon can read it from the start."""

    def __init__(self, agent: Agent, call: calls.Http) -> None:
        self._agent = agent
        self._call = call
        self._parser = h11.Connection(h11.CLIENT)

    async def send(self) -> None:
        call = self._call
        headers = [header for header in call.headers if header[0].lower() not in _OWN_HEADERS]
        if not any(name.lower() == "host" for name, _ in headers):
            headers.insert(0, ("Host", f"localhost:{call.port}"))
        headers.append(("Connection", "close"))
        if call.body or call.method not in ("GET", "HEAD"):
            headers.append(("Content-Length", str(len(call.body))))
        try:
            request = h11.Request(method=call.method, target=call.target, headers=headers)
            events = (request, h11.Data(data=call.body), h11.EndOfMessage())
            data = b"".join(self._parser.send(event) or b"" for event in events)
        except (h11.LocalProtocolError, UnicodeError) as error:
            raise InvalidRequest(f"this is not an HTTP request: {error}") from None
        kept_bytes = calls.MAX_HTTP_RESPONSE_BYTES + _FRAMING_BYTES
        bounds = Bounds(timeout_s=call.timeout_s or 0, head_bytes=kept_bytes, tail_bytes=1)
        try:
            await self._agent.connect(call.key, bounds, call.port, data)
        except OSError as error:
            raise OSError(error.errno, error.strerror, f"port {call.port}") from None

    async def response(self) -> calls.HttpResponse:
        place = f"port {self._call.port}"
        try:
            return await self._read(place)
        except h11.RemoteProtocolError as error:
            raise OSError(errno.ECONNRESET, f"No whole HTTP response ({error})", place) from None
        finally:
            self._agent.stop(self._call.key)

    async def _read(self, place: str) -> calls.HttpResponse:
        key, offset, body = self._call.key, 0, bytearray()
        head: h11.Response | None = None
        while True:
            event = self._parser.next_event()
            if isinstance(event, h11.Response):
                head = event
            elif isinstance(event, h11.Data):
                body += event.data
            elif isinstance(event, h11.EndOfMessage) and head:
                headers = [(n.decode("latin-1"), v.decode("latin-1")) for n, v in head.headers]
                return calls.HttpResponse(
                    status=head.status_code, headers=tuple(headers), body=bytes(body)
                )
            elif event is h11.PAUSED or isinstance(event, h11.ConnectionClosed):
                raise h11.RemoteProtocolError("the server left HTTP")
            elif event is h11.NEED_DATA:
                chunk = await self._agent.read_output(key, "stdout", offset, _POLL_S)
                if chunk.offset != offset or offset > calls.MAX_HTTP_RESPONSE_BYTES:
                    limit = format_size(calls.MAX_HTTP_RESPONSE_BYTES)
                    raise OSError(
                        errno.EMSGSIZE, f"The response is over the limit of {limit}", place
                    )
                offset += len(chunk.data)
                # A body that ends with the connection is whole only if the server closed that.
                if (
                    chunk.end
                    and not chunk.data
                    and (await self._agent.wait(key)).cause is Cause.TIMEOUT
                ):
                    raise OSError(errno.ETIMEDOUT, "No whole response within the timeout", place)
                if chunk.data or chunk.end:
                    self._parser.receive_data(chunk.data)
