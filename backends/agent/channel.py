"""Requests and replies over one connection to an agent, which is trusted with nothing."""

import asyncio
import copy
import os
import socket
from collections.abc import Callable
from typing import cast

from dsec.errors import DSecError, LimitExceeded
from dsec.frames import HEADER, BadFrame, Fields
from dsec.units import MIB

# The largest honest reply is two chunks of 1 MiB and a few numbers.
MAX_REPLY_BYTES = 3 * MIB
_MAX_ERRNO = 4095
# An agent hangs up on a larger one.
_MAX_REQUEST_BYTES = 16 * MIB


class AgentLost(DSecError):
    """The agent has died, or has sent what no honest agent sends."""


class GuestDied(AgentLost):
    """A virtual machine ended or broke its agent from inside, which is its task's own doing."""


def abandon(reply: asyncio.Future[Fields]) -> None:
    if not reply.cancel() and not reply.cancelled():
        reply.exception()


class Channel(asyncio.Protocol):
    # The error for an agent that breaks the protocol.
    breach = AgentLost

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._asked: dict[int, asyncio.Future[Fields]] = {}
        self._last_id = 0
        self._held: list[bytes] = []
        self._is_held = False
        self._lost: AgentLost | None = None
        self.closed = asyncio.Event()
        # This side closed it, so the agent may live on.
        self.was_given_up = False
        self.on_closed: Callable[[AgentLost], None] | None = None

    @classmethod
    async def over(cls, connection: socket.socket) -> "Channel":
        _, channel = await asyncio.get_running_loop().create_unix_connection(cls, sock=connection)
        return channel

    def ask(self, verb: int, fields: bytes = b"", wait_ms: int = 0) -> asyncio.Future[Fields]:
        """Send at once, so that requests can be pipelined. A refusal raises `OSError`."""
        if len(fields) > _MAX_REQUEST_BYTES:
            raise LimitExceeded("the command, once quoted, is over the limit of 16M")
        reply: asyncio.Future[Fields] = self._loop.create_future()
        if self._transport.is_closing():
            reply.set_exception(self.loss())
            return reply
        self._last_id = self._last_id % 0xFFFFFFFF + 1
        self._asked[self._last_id] = reply
        write = self._held.append if self._is_held else self._transport.write
        write(HEADER.pack(len(fields), self._last_id, verb, wait_ms) + fields)
        return reply

    def ask_together(self, *requests: tuple[int, bytes]) -> list[asyncio.Future[Fields]]:
        """In one write, so that the agent wakes once."""
        was_held, self._is_held = self._is_held, True
        try:
            return [self.ask(verb, fields) for verb, fields in requests]
        finally:
            if not was_held:
                self._send_held()

    def tell(self, verb: int, fields: bytes = b"") -> None:
        """Send a request whose answer does not matter."""
        abandon(self.ask(verb, fields))

    def hold(self) -> None:
        """Keep later requests back, in order."""
        self._is_held = True

    def release(self, first: int) -> asyncio.Future[Fields]:
        """Ask `first`, and then send what was held."""
        self._is_held = False
        reply = self.ask(first)
        self._send_held()
        return reply

    def _send_held(self) -> None:
        held, self._held, self._is_held = self._held, [], False
        if not self._transport.is_closing():
            self._transport.writelines(held)

    def close(self) -> None:
        self.was_given_up = True
        self._transport.abort()

    def loss(self) -> AgentLost:
        """Why it has closed."""
        return copy.copy(self._lost) if self._lost else AgentLost("the sandbox's agent has died")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        if self.on_closed:
            self.on_closed(self.loss())
        for reply in self._asked.values():
            if not reply.done():
                reply.set_exception(self.loss())
        self._asked.clear()

    def data_received(self, data: bytes) -> None:
        self._received += data
        try:
            while len(self._received) >= HEADER.size and self._take_frame():
                pass
        except BadFrame as error:
            self._lost = self.breach(f"the sandbox's agent broke the protocol: {error}")
            self._received.clear()
            self.close()

    def _take_frame(self) -> bool:
        length, request_id, code, _ = HEADER.unpack_from(self._received)
        if length > MAX_REPLY_BYTES or code > _MAX_ERRNO or request_id not in self._asked:
            raise BadFrame("a frame answers no request, or is too large")
        end = HEADER.size + length
        if len(self._received) < end:
            return False
        fields = Fields(bytes(self._received[HEADER.size : end]))
        del self._received[:end]
        purpose = fields.data().decode(errors="replace") if code and fields else None
        reply = self._asked.pop(request_id)
        if reply.cancelled():
            return True
        if code:
            reply.set_exception(OSError(code, os.strerror(code), purpose))
        else:
            reply.set_result(fields)
        return True
