"""One connection to a node, shared by the calls to all of its sandboxes.

Requests of one turn of the event loop leave in one frame. When the connection drops it is made
again, and whatever was unanswered is sent again in its first order.
"""

import asyncio
import itertools
import time
from collections import deque

import aiohttp
import msgspec

from dsec import calls
from dsec.errors import DSecError, Unauthenticated, Unavailable
from dsec.units import MIB
from libdsec.transport.endpoint import Endpoint
from libdsec.transport.retry import cause_of
from libdsec.transport.websocket import open_websocket

# Well past the time in which the controller declares a node lost, which is the better answer.
PATIENCE_S = 120.0
# A frame is sent once it is this full. One request may be larger, and travels alone.
_FRAME_BYTES = MIB
_ENVELOPE_BYTES = 128
# A connection that ends sooner, with nothing answered, does not end an outage.
_STEADY_S = 5.0
_MIN_PAUSE_S = 0.02
_MAX_PAUSE_S = 0.5

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[calls.Response]).decode

# An error stands for a failure of the connection, after which it has given up.
Answer = asyncio.Future[calls.Response | DSecError]


class NodeConnection:
    """Connects when there is something to send, and stays connected."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count(1)
        self._unanswered: dict[int, tuple[calls.Request, Answer]] = {}
        # Of the current WebSocket: what it has yet to send, and what it has sent.
        self._unsent: deque[int] = deque()
        self._abandons: list[calls.Request] = []
        self._in_flight: set[int] = set()
        self._has_work = asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None
        self._away_since: float | None = None

    @property
    def is_away(self) -> bool:
        return self._away_since is not None

    def send(self, token: str, call: bytes) -> tuple[int, Answer]:
        """Queue an encoded call. Unless the node answers it, `abandon` it by the id returned."""
        request = calls.Request(next(self._ids), token, msgspec.Raw(call))
        answer: Answer = self._loop.create_future()
        self._unanswered[request.id] = request, answer
        self._unsent.append(request.id)
        self._has_work.set()
        if self._keeper is None:
            self._keeper = self._loop.create_task(self._stay_connected())
        return request.id, answer

    def abandon(self, request_id: int) -> None:
        entry = self._unanswered.pop(request_id, None)
        if entry and request_id in self._in_flight:
            self._in_flight.remove(request_id)
            call = msgspec.Raw(_encode(calls.Abandon(request_id=request_id)))
            self._abandons.append(calls.Request(next(self._ids), entry[0].ticket, call))
            self._has_work.set()

    async def aclose(self) -> None:
        if keeper := self._keeper:
            keeper.cancel()
            await asyncio.wait([keeper])
        self._fail(DSecError("the client is closed"))

    async def _stay_connected(self) -> None:
        try:
            while self._unanswered:
                token = next(reversed(self._unanswered.values()))[0].ticket
                try:
                    await self._converse(Endpoint(self.url, token))
                except Unauthenticated as error:
                    self._fail(error, token)  # Another sandbox's ticket may still open the door.
                except (Unavailable, aiohttp.ClientError, OSError) as error:
                    await asyncio.sleep(self._pause_after(error))
                except DSecError as error:
                    self._fail(error)
                except msgspec.DecodeError as error:
                    self._fail(DSecError(f"{self.url} did not answer as a node does ({error})"))
        finally:
            self._keeper = self._away_since = None
            self._fail(DSecError("the client is closed"))

    def _pause_after(self, error: Exception) -> float:
        now = time.monotonic()
        if self._away_since is None:
            self._away_since = now
        away_s = now - self._away_since
        if away_s >= PATIENCE_S:
            cause = getattr(error, "certificate_error", None) or getattr(error, "os_error", error)
            problem = f"has not answered for {away_s:.0f} seconds ({cause_of(cause)})"
            self._fail(Unavailable(f"the sandbox's node at {self.url} {problem}"))
            return 0
        return min(max(away_s / 4, _MIN_PAUSE_S), _MAX_PAUSE_S)

    def _fail(self, error: DSecError, token: str | None = None) -> None:
        for request, answer in list(self._unanswered.values()):
            if token in (None, request.ticket):
                del self._unanswered[request.id]
                if not answer.done():
                    answer.set_result(error)

    async def _converse(self, endpoint: Endpoint) -> None:
        """Carry calls until the connection fails, and raise why it did."""
        self._unsent = deque(self._unanswered)
        async with open_websocket(endpoint) as websocket:
            steady = self._loop.call_later(_STEADY_S, setattr, self, "_away_since", None)
            halves = [self._loop.create_task(half(websocket)) for half in (self._read, self._write)]
            try:
                await asyncio.wait(halves, return_when=asyncio.FIRST_COMPLETED)
            finally:
                steady.cancel()
                for task in halves:
                    task.cancel()
                ends = await asyncio.gather(*halves, return_exceptions=True)
                self._in_flight.clear()
                self._abandons.clear()
        raise next((end for end in ends if isinstance(end, Exception)), ConnectionResetError())

    async def _read(self, websocket: aiohttp.ClientWebSocketResponse) -> None:
        while (frame := await websocket.receive()).type is aiohttp.WSMsgType.BINARY:
            self._away_since = None
            for response in _decode(frame.data):
                self._in_flight.discard(response.id)
                entry = self._unanswered.pop(response.id, None)
                if entry and not entry[1].done():
                    entry[1].set_result(response)
            if self._unsent:
                self._has_work.set()
        cause = websocket.exception()
        raise cause if isinstance(cause, OSError) else ConnectionError("the connection was closed")

    async def _write(self, websocket: aiohttp.ClientWebSocketResponse) -> None:
        while True:
            self._has_work.clear()
            while frame := self._next_frame():
                await websocket.send_bytes(_encode(frame))  # Waits while the socket is full.
            await self._has_work.wait()

    def _next_frame(self) -> list[calls.Request]:
        frame, self._abandons = self._abandons, []
        size_bytes = len(frame) * _ENVELOPE_BYTES
        while self._unsent and len(self._in_flight) < calls.MAX_CALLS_IN_FLIGHT:
            if entry := self._unanswered.get(self._unsent[0]):
                size_bytes += len(entry[0].call) + _ENVELOPE_BYTES
                if frame and size_bytes > _FRAME_BYTES:
                    break
                frame.append(entry[0])
                self._in_flight.add(entry[0].id)
            self._unsent.popleft()
        return frame
