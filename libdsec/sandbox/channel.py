"""Gets a call to one sandbox, across dropped connections, expired tickets and restarts."""

import asyncio
import copy
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec

from dsec import api, calls
from dsec.errors import (
    DSecError,
    LimitExceeded,
    SandboxEnded,
    Unauthenticated,
    Unavailable,
    from_code,
)
from dsec.states import State
from dsec.tickets import same_sandbox
from dsec.units import format_size
from libdsec.connections import Connections
from libdsec.errors import ended, os_error
from libdsec.transport import node as transport
from libdsec.transport.node import Answer, NodeConnection

_Reply = TypeVar("_Reply")

# Tickets last far longer, so one that is renewed at this age outlasts hours without a controller.
_TICKET_RENEWAL_S = 3600.0
# A node reports a sandbox's end by itself, so while it answers the controller is seldom asked.
_LONG_CALL_CHECK_S = 30.0
# The node knows of an end a moment before the controller, which has the state and the reason.
_VERDICT_WAIT_S = 5.0
# A controller that has just restarted has no tickets until the node is back.
TICKET_WAIT_S = 10.0
_KILL_WAIT_S = 2.0
_MIN_PAUSE_S = 0.005
_MAX_PAUSE_S = 0.5

_encode = msgspec.msgpack.Encoder().encode


class _Moved(DSecError):
    """The node came back at another address."""

    code = "moved"


class Channel:
    """Bound to one attempt, so that no call reaches a later sandbox of the same task."""

    def __init__(self, connections: Callable[[], Connections], info: api.SandboxInfo) -> None:
        self.connections = connections
        self.id = info.id
        self.task = (info.job_id, info.index)
        self._ticket: api.Ticket | None = None
        self._ticket_at = self._heard_at = self._busy_since = 0.0
        self._ended: SandboxEnded | None = None
        self._bound_to: Connections | None = None
        self._node: NodeConnection | None = None
        self._answers: set[Answer] = set()
        self.hear(info)
        self._bind()

    async def call(self, call: calls.Call, reply: type[_Reply]) -> _Reply:
        encoded = _encode(call)
        if len(encoded) > calls.MAX_INPUT_BYTES:
            raise LimitExceeded(
                f"the call is {len(encoded):,} bytes with its input, and the limit is"
                f" {format_size(calls.MAX_INPUT_BYTES)}; put large data in a workspace or a file"
            )
        failing_since, renewed = None, False
        while not isinstance(answer := await self._exchange(encoded), msgspec.Raw):
            if isinstance(answer, Unauthenticated) and not renewed:
                renewed = True
                await self.refresh()
            elif isinstance(answer, Unavailable):
                failing_since = failing_since or time.monotonic()
                if (failing_s := time.monotonic() - failing_since) > transport.PATIENCE_S:
                    raise answer
                await asyncio.sleep(_pause_s(failing_s))
            elif isinstance(answer, SandboxEnded):
                raise await self._verdict(answer)
            elif not isinstance(answer, _Moved):
                raise answer
        return msgspec.msgpack.decode(answer, type=reply)

    async def do(self, call: calls.Call) -> None:
        await self.call(call, object)

    async def let_run(self, duration_s: float) -> None:
        """Return once the sandbox has run for this long, by the node's count of its pauses."""
        before_s = await self.call(calls.Touch(), float)
        deadline, left_s, paused_s = time.monotonic() + duration_s, duration_s, 0.0
        while left_s > 0:
            await asyncio.sleep(max(left_s, _pause_s(paused_s)))
            paused_s = await self.call(calls.Touch(), float) - before_s
            left_s = deadline + paused_s - time.monotonic()

    async def kill_orphan(self, key: str) -> None:
        """For a cancelled call whose command nobody could find again."""
        if self._node is None or self._ticket is None or self._ended:
            return
        with suppress(DSecError):
            self.connections()  # Raises if the client has been closed meanwhile.
            # It stays queued after the wait, for a node that comes back later.
            _, answer = self._node.send(self._ticket.token, _encode(calls.Kill(key=key)))
            await asyncio.wait([answer], timeout=_KILL_WAIT_S)

    async def refresh(self) -> api.SandboxInfo:
        info = await self.connections().tasks.look_up(self.task)
        self.hear(info)
        return info

    def wants_news(self, now: float) -> bool:
        if self._ended or self._ticket is None:
            return False
        if self._answers:
            if self._node and self._node.is_away:
                return True
            if now - max(self._busy_since, self._heard_at) > _LONG_CALL_CHECK_S:
                return True
        return now - self._ticket_at > _TICKET_RENEWAL_S and now - self._heard_at > 60

    def hear(self, info: api.SandboxInfo) -> None:
        self._heard_at = time.monotonic()
        old, new = self._ticket, info.ticket
        if self._ended:
            return
        if info.state.is_final:
            self._ended = ended(info)
        elif old and (
            info.state is State.PENDING or (new and not same_sandbox(old.token, new.token))
        ):
            self._ended = SandboxEnded(f"sandbox {self.id} has ended, and its task was requeued")
        elif new:
            self._ticket, self._ticket_at = new, self._heard_at
            if old and old.url != new.url:
                self._node = None
                self._interrupt(_Moved())
        if self._ended and self._node:
            # A node that answers may still be sending a result from before the end.
            delay_s = 0 if self._node.is_away else _VERDICT_WAIT_S
            asyncio.get_running_loop().call_later(delay_s, self._interrupt, self._ended)

    def _interrupt(self, error: DSecError) -> None:
        for answer in self._answers:
            if not answer.done():
                answer.set_result(error)

    def _bind(self) -> Connections:
        connections = self.connections()
        if connections is not self._bound_to:  # The client was opened again, or forked.
            self._bound_to, self._node, self._answers = connections, None, set()
            connections.follow(self)
        return connections

    async def _exchange(self, encoded: bytes) -> msgspec.Raw | DSecError:
        """The answer, or an error that another try may mend."""
        connections = self._bind()
        ticket = self._ticket or await self._await_ticket()
        if self._ended:
            raise copy.copy(self._ended)
        node = self._node = self._node or connections.node(ticket.url)
        request_id, answer = node.send(ticket.token, encoded)
        if not self._answers:
            self._busy_since = time.monotonic()
        self._answers.add(answer)
        try:
            response = await answer
        finally:
            self._answers.discard(answer)
            node.abandon(request_id)
        if isinstance(response, Unavailable):
            raise copy.copy(response)  # The connection has been patient already.
        if isinstance(response, DSecError):
            return copy.copy(response)
        if (failure := response.failure) is None:
            return response.answer
        if failure.errno:
            return os_error(failure.errno, failure.message)
        return from_code(failure.code, failure.message)

    async def _await_ticket(self) -> api.Ticket:
        running_since = None
        while not self._ticket:
            if self._ended:
                raise copy.copy(self._ended)
            if running_since:
                if time.monotonic() - running_since > TICKET_WAIT_S:
                    raise out_of_reach(self.id)
                await asyncio.sleep(_MAX_PAUSE_S)
            self.hear(await self.connections().readiness.wait(self.task))
            running_since = running_since or time.monotonic()
        return self._ticket

    async def _verdict(self, from_node: SandboxEnded) -> SandboxEnded:
        began = time.monotonic()
        with suppress(TimeoutError, DSecError):
            async with asyncio.timeout(_VERDICT_WAIT_S):
                while not self._ended:
                    if not (await self.refresh()).state.is_final:
                        await asyncio.sleep(_pause_s(time.monotonic() - began))
        return copy.copy(self._ended) if self._ended else from_node


def _pause_s(failing_s: float) -> float:
    return min(max(failing_s / 4, _MIN_PAUSE_S), _MAX_PAUSE_S)


def out_of_reach(sandbox_id: str) -> Unavailable:
    return Unavailable(
        f"the node of sandbox {sandbox_id} can't be reached from here;"
        " for callers that come by TCP it needs `listen` under [node] in dsec.toml"
    )
