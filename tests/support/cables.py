"""TCP proxies on loopback that can be cut. A cut one passes nothing and says nothing."""

import asyncio
import threading
from contextlib import contextmanager, suppress


class Cables:
    """They run in a thread, so a test may block."""

    def __init__(self, loop):
        self._loop = loop
        self._servers = []
        self._ends = set()
        self._cut = set()
        self._changed = asyncio.Condition()

    def lay(self, port, *tags):
        """Returns a port that leads to `port`, while none of `tags` is cut."""

        async def serve(reader, writer):
            self._ends.add(writer)
            with suppress(OSError, asyncio.CancelledError):
                await self._whole(tags)
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
                self._ends.add(far_writer)
                await asyncio.gather(
                    self._pump(reader, far_writer, tags), self._pump(far_reader, writer, tags)
                )
            writer.close()

        self._servers.append(server := self._run(asyncio.start_server(serve, "127.0.0.1", 0)))
        return server.sockets[0].getsockname()[1]

    def cut(self, *tags):
        """With no tag it mends all, and what was held back arrives late."""

        async def change():
            async with self._changed:
                self._cut = set(tags)
                self._changed.notify_all()

        self._run(change())

    def close(self):
        async def close():
            for each in (*self._servers, *self._ends):
                each.close()
            for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self._run(close())

    async def _whole(self, tags):
        async with self._changed:
            await self._changed.wait_for(lambda: self._cut.isdisjoint(tags))

    async def _pump(self, reader, writer, tags):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                await self._whole(tags)
                writer.write(data)
                await writer.drain()
        await self._whole(tags)
        writer.close()
        self._ends.discard(writer)

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


@contextmanager
def cables():
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever)).start()
    laid = Cables(loop)
    try:
        yield laid
    finally:
        laid.close()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
