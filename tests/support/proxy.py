"""Stands between a client and a daemon's Unix socket, to count what passes or to break it."""

import asyncio
import re
from collections import Counter
from contextlib import asynccontextmanager, suppress

from dsec.home import socket_address

_REQUEST_LINE = re.compile(rb"(?:GET|POST) (/v1/[\w/]+)\S* HTTP/1.1")


class Proxy:
    def __init__(self, path, target):
        self.url = f"unix://{path}"
        self.connections = 0
        self.requests = Counter()
        # While it is clear, the daemon's answers are held back.
        self.answers_pass = asyncio.Event()
        self.answers_pass.set()
        self.held_an_answer = asyncio.Event()
        self.refuses = False
        # Each connection is dropped once this much has passed, counting both ways.
        self.drop_after_bytes = None
        self._target = target
        self._writers = set()
        self._pumps = set()

    def drop(self):
        """End every connection at once. What was held back is lost."""
        for writer in self._writers:
            writer.transport.abort()
        self._writers.clear()
        for pump in self._pumps:
            pump.cancel()

    async def _serve(self, from_client, to_client):
        self.connections += 1
        writers, passed = [to_client], [0]
        with suppress(OSError):
            if not self.refuses:
                with socket_address(self._target) as address:
                    from_daemon, to_daemon = await asyncio.open_unix_connection(address)
                writers.append(to_daemon)
                self._writers.update(writers)
                pumps = [
                    asyncio.create_task(self._pump(from_client, to_daemon, passed, False)),
                    asyncio.create_task(self._pump(from_daemon, to_client, passed, True)),
                ]
                self._pumps.update(pumps)
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
                for pump in pumps:
                    pump.cancel()
        for writer in writers:
            self._writers.discard(writer)
            writer.close()

    async def _pump(self, reader, writer, passed, is_answer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                passed[0] += len(data)
                if self.drop_after_bytes and passed[0] > self.drop_after_bytes:
                    return
                if not is_answer:
                    self.requests.update(path.decode() for path in _REQUEST_LINE.findall(data))
                elif not self.answers_pass.is_set():
                    self.held_an_answer.set()
                    await self.answers_pass.wait()
                writer.write(data)
                await writer.drain()


@asynccontextmanager
async def proxy_to(target, path):
    proxy = Proxy(path, target)
    server = await asyncio.start_unix_server(proxy._serve, path)
    try:
        yield proxy
    finally:
        server.close()
        proxy.drop()
        await asyncio.sleep(0)
