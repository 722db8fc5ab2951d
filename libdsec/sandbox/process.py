"""A command that runs in the background."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from dsec import calls
from dsec.api import Stream
from dsec.errors import Conflict, SandboxEnded
from dsec.spec import Terminal
from libdsec import checks
from libdsec.sandbox.channel import Channel
from libdsec.sandbox.command import CommandResult, result_from


@dataclass(slots=True)
class _Position:
    offset: int = 0
    ended: bool = False
    readers: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class Process:
    """Comes from `Sandbox.start`. As a context manager it is killed on exit."""

    def __init__(self, channel: Channel, key: str) -> None:
        self._channel = channel
        self._key = key
        self._streams: dict[Stream, _Position] = {"stdout": _Position(), "stderr": _Position()}
        self._dropped_bytes = 0
        # One for each `wait`, done when a reader leaves a stream before its end.
        self._alarms: set[asyncio.Future[None]] = set()
        self._input_turn = asyncio.Lock()
        # Unknown at first, since another client may have written to it.
        self._input_offset: int | None = None
        self._input_closed = False
        # Set while it is unknown whether the node has this, as after a cancelled write.
        self._unconfirmed: calls.WriteInput | None = None
        self._serial = 0

    def __repr__(self) -> str:
        return f"<Process {self._key!r} in sandbox {self._channel.id}>"

    @property
    def key(self) -> str:
        """`Sandbox.process` finds this process again by it."""
        return self._key

    @property
    def stdout(self) -> AsyncGenerator[bytes]:
        """Pieces of output as they come, from where the last loop over it stopped."""
        return self._read("stdout")

    @property
    def stderr(self) -> AsyncGenerator[bytes]:
        """Like `stdout`. With a terminal it is empty."""
        return self._read("stderr")

    @property
    def dropped_bytes(self) -> int:
        """How much the streams have skipped so far, because it was no longer kept."""
        return self._dropped_bytes

    async def write(self, data: checks.Data) -> None:
        """Send input, waiting while the process is behind. Text is sent as UTF-8."""
        whole = checks.data("data", data)
        async with self._input_turn:
            if self._input_closed:
                raise Conflict("the input of this process has been closed")
            for start in range(0, len(whole), calls.CHUNK_BYTES):
                await self._send_input(whole[start : start + calls.CHUNK_BYTES], close=False)

    async def close_stdin(self) -> None:
        """The process sees the end of its input."""
        async with self._input_turn:
            self._input_closed = True
            await self._send_input(b"", close=True)

    async def signal(self, number: int) -> None:
        """Send a signal, such as `signal.SIGINT`, to its process group."""
        # From the clock, so that it also differs from what an earlier client has sent.
        self._serial = max(self._serial + 1, time.time_ns() // 1000)
        number = checks.integer("the signal", number, 1, 64)
        await self._channel.do(calls.Signal(key=self._key, number=number, serial=self._serial))

    async def resize(self, rows: int, columns: int) -> None:
        """Change the size of its terminal."""
        await self._channel.do(calls.Resize(key=self._key, terminal=new_terminal(rows, columns)))

    async def kill(self) -> None:
        """Kill it and all that it started, and return once they are gone."""
        await self._channel.do(calls.Kill(key=self._key))

    async def wait(self, timeout: float | None = None) -> CommandResult:
        """Its result. After `timeout` seconds this raises `TimeoutError`, and it goes on.

        Time in which the sandbox is paused does not count.
        """
        if (timeout_s := checks.timeout_s(timeout)) is None:
            return await self._result()
        result = asyncio.create_task(self._result())
        limit = asyncio.create_task(self._channel.let_run(timeout_s))
        try:
            await asyncio.wait([result, limit], return_when=asyncio.FIRST_COMPLETED)
            # Of a sandbox that has ended, there may still be a result.
            if result.done() or isinstance(limit.exception(), SandboxEnded):
                return await result
            limit.result()
        finally:
            result.cancel()
            limit.cancel()
            await asyncio.gather(result, limit, return_exceptions=True)
        raise TimeoutError(f"the process has not ended after {timeout} seconds, and goes on")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(SandboxEnded):
            await self.kill()

    async def _result(self) -> CommandResult:
        await asyncio.sleep(0)  # Readers that were started beside this call come first.
        while (result := await self._wait_with_these_readers()) is None:
            pass
        return result_from(result)

    async def _wait_with_these_readers(self) -> calls.Result | None:
        """None once a reader has left, since the process must no longer wait for that one."""
        unread = tuple(name for name, at in self._streams.items() if not at.readers)
        wait = calls.Wait(key=self._key, unread=unread)
        answer = asyncio.create_task(self._channel.call(wait, calls.Result))
        alarm: asyncio.Future[None] = asyncio.Future()
        self._alarms.add(alarm)
        try:
            either: list[asyncio.Future[Any]] = [answer, alarm]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() else None
        finally:
            answer.cancel()
            self._alarms.discard(alarm)

    async def _read(self, stream: Stream) -> AsyncGenerator[bytes]:
        at = self._streams[stream]
        at.readers += 1
        try:
            while not at.ended:
                async with at.turn:
                    call = calls.ReadOutput(key=self._key, stream=stream, offset=at.offset)
                    chunk = await self._channel.call(call, calls.Chunk)
                    self._dropped_bytes += max(chunk.offset - at.offset, 0)
                    at.offset, at.ended = chunk.offset + len(chunk.data), chunk.end
                if chunk.data:
                    yield chunk.data
        finally:
            at.readers -= 1
            while self._alarms and not at.ended:
                self._alarms.pop().set_result(None)

    async def _send_input(self, data: bytes, *, close: bool) -> None:
        if self._unconfirmed:
            await self._channel.do(self._unconfirmed)
        if self._input_offset is None:
            question = calls.WriteInput(key=self._key, offset=0)
            self._input_offset = await self._channel.call(question, int)
        self._unconfirmed = calls.WriteInput(
            key=self._key, offset=self._input_offset, data=data, close=close
        )
        self._input_offset += len(data)
        await self._channel.do(self._unconfirmed)
        self._unconfirmed = None


def new_terminal(rows: int, columns: int) -> Terminal:
    return Terminal(
        rows=checks.integer("rows", rows, 0, 65535),
        columns=checks.integer("columns", columns, 0, 65535),
    )
