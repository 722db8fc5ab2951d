"""A local port that leads to one in a sandbox."""

import asyncio
import logging
from typing import Self

from dsec import calls
from dsec.errors import DSecError
from libdsec import checks
from libdsec.sandbox.channel import Channel
from libdsec.sandbox.process import Process

log = logging.getLogger(__name__)


class Forward:
    """Comes from `Sandbox.forward`. As a context manager it is closed on exit."""

    def __init__(self, channel: Channel, port: int) -> None:
        self._channel = channel
        self._far_port = port
        self._server: asyncio.Server
        self._connections: set[asyncio.Task[None]] = set()

    @property
    def port(self) -> int:
        """On this machine's loopback, where any of its users can connect."""
        return int(self._server.sockets[0].getsockname()[1])

    async def close(self) -> None:
        """Stop listening, and cut the connections."""
        self._server.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _listen(self, local_port: int) -> None:
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", local_port)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.add(connection := asyncio.create_task(self._carry(reader, writer)))
        connection.add_done_callback(self._connections.discard)

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far = Process(self._channel, checks.key_or_random(None))

        async def send() -> None:
            while data := await reader.read(calls.CHUNK_BYTES):
                await far.write(data)
            await far.close_stdin()

        try:
            await self._channel.do(calls.Connect(key=far.key, port=self._far_port))
            async with asyncio.TaskGroup() as tasks:
                sending = tasks.create_task(send())
                async for data in far.stdout:
                    writer.write(data)
                    await writer.drain()
                sending.cancel()
        except* (DSecError, OSError) as errors:
            # The one who connected sees only that it was closed.
            log.warning("a connection to port %d ended: %s", self._far_port, errors.exceptions[0])
        finally:
            writer.close()
            await self._channel.kill_orphan(far.key)
