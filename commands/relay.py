"""Joins this process's streams and terminal to a command in a sandbox, losing no byte."""

import asyncio
import signal
from collections.abc import Collection
from contextlib import nullcontext, suppress

from dsec import api, calls
from dsec.commands.streams import STDERR, STDIN, STDOUT, Stream
from dsec.commands.terminal import raw_mode, terminal_size
from dsec.errors import DSecError, SandboxEnded
from libdsec.sandbox.channel import Channel

_DESCRIPTORS: dict[api.Stream, int] = {"stdout": STDOUT, "stderr": STDERR}
# A node takes a reader for gone after ten minutes of silence.
_TOUCH_INTERVAL_S = 60


class Remote:
    """The way to the command's sandbox."""

    def __init__(self, channel: Channel) -> None:
        self.tell = channel.do
        self._channel = channel

    async def read(self, call: calls.ReadOutput) -> calls.Chunk:
        return await self._channel.call(call, calls.Chunk)


async def relay(
    remote: Remote, key: str, *, on_terminal: bool, muted: Collection[api.Stream] = ()
) -> None:
    """Return once both streams have been printed to their end."""
    with raw_mode() if on_terminal else nullcontext():
        try:
            async with asyncio.TaskGroup() as group:
                inward = [group.create_task(_feed(remote, key))]
                if on_terminal:
                    inward.append(group.create_task(_follow_size(remote, key)))
                outward = [
                    group.create_task(_print(remote, key, stream, muted=stream in muted))
                    for stream in _DESCRIPTORS
                ]
                await asyncio.wait(outward)
                for task in inward:
                    task.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


async def _feed(remote: Remote, key: str) -> None:
    source, offset = Stream(STDIN), 0
    with suppress(SandboxEnded):
        while data := await source.read(calls.CHUNK_BYTES):
            await remote.tell(calls.WriteInput(key=key, offset=offset, data=data))
            offset += len(data)
        await remote.tell(calls.WriteInput(key=key, offset=offset, close=True))


async def _follow_size(remote: Remote, key: str) -> None:
    resized = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, resized.set)
    with suppress(SandboxEnded):
        while True:  # At once too, since the size may have changed while the task was queued.
            resized.clear()
            await remote.tell(calls.Resize(key=key, terminal=terminal_size()))
            await resized.wait()


async def _print(remote: Remote, key: str, stream: api.Stream, *, muted: bool) -> None:
    sink, offset = Stream(_DESCRIPTORS[stream]), 0
    while True:
        chunk = await remote.read(calls.ReadOutput(key=key, stream=stream, offset=offset))
        if chunk.offset > offset and not muted:
            raise DSecError(
                f"{chunk.offset - offset:,} bytes of {stream} were dropped, since nobody read them"
            )
        if chunk.data and not muted:
            await _write(remote, sink, chunk.data)
        if chunk.end:
            return
        offset = chunk.offset + len(chunk.data)


async def _write(remote: Remote, sink: Stream, data: bytes) -> None:
    writing = sink.write(data)
    try:
        while not (await asyncio.wait([writing], timeout=_TOUCH_INTERVAL_S))[0]:
            with suppress(DSecError):  # The next read meets it too.
                await remote.tell(calls.Touch())
        writing.result()
    finally:
        writing.cancel()
