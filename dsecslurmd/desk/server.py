"""What a node serves to the holders of tickets: the WebSocket for calls, live output, and rules."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress

import msgspec
from aiohttp import WSMsgType, web

from dsec import api, calls
from dsec.backends.agent.channel import AgentLost
from dsec.dsecslurmd.attempt import Attempt
from dsec.dsecslurmd.desk.dispatch import guard, perform, reach
from dsec.dsecslurmd.desk.failures import as_failure
from dsec.dsecslurmd.desk.ledger import Answer
from dsec.dsecslurmd.identity import Identity
from dsec.errors import DSecError, InvalidRequest, NotFound, SandboxEnded, Unavailable, Unsupported
from dsec.ids import AttemptId
from dsec.serving import add_route, bearer_token, new_app
from dsec.tickets import verify_ticket
from dsec.units import MIB

# Finds a client whose host has gone, so that its calls stop counting as activity.
_PING_S = 60
# For each connection. Past the first the node reads no more until files have been written, and
# past the second it refuses.
_MAX_UNWRITTEN_BYTES = 64 * MIB
_MAX_REQUEST_BYTES = 1024 * MIB
# So many large answers are in memory at once for a client that is slow to take them.
_MAX_BULKY_ANSWERS = 16
_BULKY_CALLS = (calls.ReadFile, calls.ListFolder, calls.History)

_decode_requests = msgspec.msgpack.Decoder(list[calls.Request]).decode
_decode_call = msgspec.msgpack.Decoder(calls.AnyCall).decode
_encode = msgspec.msgpack.Encoder().encode
_NOTHING = msgspec.Raw(_encode(None))

log = logging.getLogger(__name__)


class Desk:
    def __init__(self, attempts: Mapping[AttemptId, Attempt], identity: Identity) -> None:
        self._attempts = attempts
        self._identity = identity

    def app(self) -> web.Application:
        app = new_app(MIB)
        add_route(app, api.LIVE_OUTPUT, lambda http: self.holder(bearer_token(http)), self._output)
        add_route(app, api.GUARDING, self._attempt_of, lambda attempt, _: guard(attempt, None))
        add_route(app, api.CHANGE_RULES, self._attempt_of, guard)
        app.router.add_get(calls.PATH, self._serve_calls)
        return app

    def holder(self, ticket: str) -> AttemptId:
        return verify_ticket(self._identity.ticket_key, ticket, time.time(), self._identity.revoked)

    def attempt(self, ticket: str) -> Attempt:
        if attempt := self._attempts.get(self.holder(ticket)):
            return attempt
        raise SandboxEnded("the sandbox has ended")

    def _attempt_of(self, http: web.Request) -> Attempt:
        return self.attempt(bearer_token(http))

    async def _output(self, key: AttemptId, query: api.LiveOutputQuery) -> api.OutputChunk:
        attempt = self._attempts.get(key)
        if attempt and attempt.sandbox and attempt.started_at and not attempt.forgotten.is_set():
            with suppress(AgentLost):
                try:
                    offset, data, end = await attempt.sandbox.agent.read_output(
                        calls.SCRIPT_KEY, query.stream, query.offset, query.wait_s
                    )
                except ProcessLookupError:
                    # An interactive task has no output of its own.
                    await asyncio.sleep(min(query.wait_s, 1))
                    offset, data, end = query.offset, b"", False
                return api.OutputChunk(attempt=key.number, offset=offset, data=data, end=end)
        raise NotFound(f"this node has no running sandbox for {key}")

    async def _serve_calls(self, http: web.Request) -> web.StreamResponse:
        self.holder(bearer_token(http))
        if (version := http.headers.get(calls.VERSION_HEADER, "1")) != str(calls.VERSION):
            raise Unsupported(f"the node speaks version {calls.VERSION} of calls, not {version!r}")
        socket = web.WebSocketResponse(
            compress=False, heartbeat=_PING_S, max_msg_size=calls.MAX_REQUEST_FRAME_BYTES + 1
        )
        await socket.prepare(http)
        await _Conversation(self, socket).run()
        return socket


class _Conversation:
    def __init__(self, desk: Desk, socket: web.WebSocketResponse) -> None:
        self._desk = desk
        self._socket = socket
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._request_bytes = self._unwritten_bytes = 0
        self._wrote = asyncio.Event()
        self._bulky = asyncio.Semaphore(_MAX_BULKY_ANSWERS)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            with suppress(msgspec.DecodeError, UnicodeError):
                async for message in self._socket:
                    if message.type is not WSMsgType.BINARY:
                        break
                    for request in _decode_requests(message.data):
                        await self._take(request, tasks)
                    while self._unwritten_bytes > _MAX_UNWRITTEN_BYTES:
                        self._wrote.clear()
                        await self._wrote.wait()
            for task in self._calls.values():
                task.cancel()

    async def _take(self, request: calls.Request, tasks: asyncio.TaskGroup) -> None:
        try:
            try:
                call: calls.AnyCall = _decode_call(request.call)
            except (msgspec.DecodeError, UnicodeError) as error:
                raise InvalidRequest(f"bad call: {error}") from None
            if isinstance(call, calls.Abandon):
                if abandoned := self._calls.get(call.request_id):
                    abandoned.cancel()
                return
            attempt = self._desk.attempt(request.ticket)
            if request.id in self._calls:
                raise InvalidRequest(f"request {request.id} is already under way")
            is_full = self._request_bytes > _MAX_REQUEST_BYTES
            if is_full or len(self._calls) >= calls.MAX_CALLS_IN_FLIGHT:
                raise Unavailable("the node has too many calls from this client under way")
        except DSecError as error:
            await self._send(request.id, as_failure(error))
            return
        request_id, size_bytes = request.id, len(request.call)
        # One that waits for a paused sandbox must not hold up the calls to all others.
        is_writing = isinstance(call, calls.WriteEntries) and not attempt.pause_cause
        unwritten_bytes = size_bytes if is_writing else 0
        self._request_bytes += size_bytes
        self._unwritten_bytes += unwritten_bytes

        def done(task: asyncio.Task[None]) -> None:
            del self._calls[request_id]
            self._request_bytes -= size_bytes
            self._unwritten_bytes -= unwritten_bytes
            self._wrote.set()

        self._calls[request_id] = tasks.create_task(self._answer(request_id, attempt, call))
        self._calls[request_id].add_done_callback(done)

    async def _answer(self, request_id: int, attempt: Attempt, call: calls.AnyCall) -> None:
        try:
            await reach(attempt, call)
            async with self._turn(isinstance(call, _BULKY_CALLS)):
                answer = await perform(attempt, call)
                if not isinstance(answer, Answer):
                    await self._send(request_id, None, _encode(answer))
                    return
            async with self._turn(not isinstance(answer.data, bytes)):
                data = await answer.load()
                if not answer.failed:
                    await self._send(request_id, None, data)
                    return
            failure = msgspec.msgpack.decode(data, type=calls.Failure)
        except (DSecError, OSError) as error:
            failure = as_failure(error)
        except Exception as error:
            log.exception("%s: unexpected error in %s", attempt.id, type(call).__name__)
            failure = as_failure(DSecError(f"internal error: {error!r}"))
        if failure.code == SandboxEnded.code and attempt.outcome:
            failure = as_failure(attempt.ended_error())
        await self._send(request_id, failure)

    def _turn(self, is_bulky: bool) -> AbstractAsyncContextManager[None]:
        return self._bulky if is_bulky else nullcontext()

    async def _send(
        self, request_id: int, failure: calls.Failure | None, data: bytes = b""
    ) -> None:
        response = calls.Response(request_id, failure, msgspec.Raw(data) if data else _NOTHING)
        with suppress(ConnectionError):  # The client will ask again.
            await self._socket.send_bytes(_encode([response]))
