"""A channel to a guest's agent, which outlives each connection to its monitor.

A machine that is saved has none. So what is unanswered is kept, and sent again on the next one,
as after a restart of the daemon. `guest.c` is the other side.
"""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar, cast

from dsec.backends.agent.channel import AgentLost, Channel, GuestDied
from dsec.backends.agent.protocol import Verb
from dsec.frames import HEADER

_ESCAPE, _LITERAL, _RESET = b"\xdb", b"\xdb\x00", b"\xdb\x01"
_GREETING_BYTES = 16
# A guest that is silent for this long has hung.
PATIENCE_S = 120

T = TypeVar("T")


class GuestChannel(Channel):
    breach = GuestDied

    def __init__(self, on_need: Callable[[], object], on_cut: Callable[[], object]) -> None:
        """They are called when a connection is needed, and when the other side has closed one."""
        super().__init__()
        self._on_need = on_need
        self._on_cut = on_cut
        self._unanswered: dict[int, bytes] = {}
        self._wire: _Wire | None = None
        self._is_sending = False
        self.has_unsent = False
        self.connection_made(_Outlet(self))

    @property
    def is_attached(self) -> bool:
        return self._wire is not None

    async def attach(self, connection: socket.socket, has_agent: bool = True) -> None:
        """Returns once the agent has answered, so it also waits for a guest to boot."""
        wire = _Wire(self)
        await self._loop.create_unix_connection(lambda: wire, sock=connection)
        try:
            if has_agent:
                await wire.greet()
        except BaseException:
            wire.transport.abort()
            raise
        self._wire, self._is_sending, self.has_unsent = wire, has_agent, False
        for frame in self._unanswered.values():
            wire.send(frame)

    async def detach(self, settle_s: float = 0) -> None:
        """The agent has first taken all that was sent, and what it still owes can be repeated.

        With `settle_s`, the guest has that long to get ready for the next connection.
        """
        if self._is_sending:
            taken, self._is_sending = self.ask(Verb.HELLO), False
            await self.in_time(taken)
        if settle_s and self._wire:
            self._wire.transport.write(_RESET)
            await asyncio.sleep(settle_s)
        self._drop_wire()

    async def in_time(self, answer: Awaitable[T], patience_s: float = PATIENCE_S) -> T:
        """For what no honest guest keeps the node waiting for."""
        try:
            async with asyncio.timeout(patience_s) as limit:
                return await answer
        except TimeoutError:
            if not limit.expired():
                raise
            self.fail(AgentLost("the guest stopped answering"))
            raise self.loss() from None

    def fail(self, why: AgentLost) -> None:
        self._lost = self._lost or why
        self.close()

    def _drop_wire(self) -> None:
        wire, self._wire, self._is_sending = self._wire, None, False
        self._received.clear()
        if wire:
            wire.transport.abort()

    def _send(self, frame: bytes) -> None:
        self._unanswered[HEADER.unpack_from(frame)[1]] = frame
        if self._wire and self._is_sending:
            self._wire.send(frame)
        else:
            self.has_unsent = True
            self._on_need()

    def _take_frame(self) -> bool:
        request_id = HEADER.unpack_from(self._received)[1]
        if is_whole := super()._take_frame():
            del self._unanswered[request_id]
        return is_whole


class _Outlet(asyncio.Transport):
    """What `Channel` takes for its one connection."""

    def __init__(self, channel: GuestChannel) -> None:
        self._channel = channel
        self._is_closing = False

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._channel._send(bytes(data))

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview]) -> None:
        for data in list_of_data:
            self.write(data)

    def is_closing(self) -> bool:
        return self._is_closing

    def abort(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            self._channel._drop_wire()
            asyncio.get_running_loop().call_soon(self._channel.connection_lost, None)


class _Wire(asyncio.Protocol):
    def __init__(self, channel: GuestChannel) -> None:
        self._channel = channel
        self._greeting = os.urandom(_GREETING_BYTES)
        self._greeted: asyncio.Future[None] | None = None
        # The end of what came before the greeting, which was meant for an earlier connection.
        self._stale = b""

    async def greet(self) -> None:
        if self.transport.is_closing():
            raise ConnectionResetError
        self._greeted = asyncio.get_running_loop().create_future()
        self.transport.write(_RESET)
        self.send(self._greeting)
        await self._greeted

    def send(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data.replace(_ESCAPE, _LITERAL))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._greeted and not self._greeted.done():
            self._stale = self._stale[-_GREETING_BYTES:] + data
            if self._greeting in self._stale:
                self._greeted.set_result(None)
        elif self._greeted and self._channel._wire is self:
            self._channel.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._greeted and not self._greeted.done():
            self._greeted.set_exception(ConnectionResetError())
        elif self._channel._wire is self:
            self._channel._on_cut()
