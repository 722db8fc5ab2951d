"""Gets chunks from the cache or the store: patiently for a read, in passing for a prefetch."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from dsec.errors import DSecError, NotFound, StorageFailed, Unavailable
from dsec.fsmount.once import Once
from dsec.fsmount.server.chunk_cache import ChunkCache
from dsec.store.chunks import Chunk
from dsec.store.layers import LayerStore
from dsec.units import format_duration

# Prefetches get only some of the threads, so that no read waits behind them.
_THREADS, _PREFETCHES_AT_ONCE = 32, 12
# A store that answers, but with the wrong bytes or with none, is asked this often.
_TRIES_AT_DAMAGE = 3
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2.0
# Chunks for which the disk had no room, since the next reads are likely to want them again.
_MAX_IN_MEMORY = 32

T = TypeVar("T")


class Fetcher:
    def __init__(self, store: LayerStore, cache: ChunkCache) -> None:
        self.fetched_bytes = 0
        self.store = store
        self._cache = cache
        self._threads = ThreadPoolExecutor(_THREADS, "fetch")
        self._loading: Once[bytes] = Once()
        self._prefetch_turns = asyncio.Semaphore(_PREFETCHES_AT_ONCE)
        self._in_memory: dict[Chunk, bytes] = {}

    async def in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def get(self, chunk: Chunk) -> bytes:
        """One try."""
        if (content := self._in_memory.get(chunk)) is not None:
            return content
        return await self._loading.run(chunk, partial(self._load, chunk))

    async def prefetch(self, chunks: Iterable[Chunk]) -> None:
        """In this order, several at once, until one fails. Whoever needs that will try again."""
        left = iter(chunks)

        async def work() -> None:
            with suppress(DSecError, OSError):
                for chunk in left:
                    async with self._prefetch_turns:
                        if not self._cache.is_ready(chunk):
                            await self.get(chunk)

        await asyncio.gather(*(work() for _ in range(_PREFETCHES_AT_ONCE)))

    async def _load(self, chunk: Chunk) -> bytes:
        def load() -> tuple[bytes, int, bool]:
            if (content := self._cache.get(chunk)) is not None:
                return content, 0, True
            content = self.store.read_chunk(chunk)
            return content, len(content), self._cache.put(chunk, content)

        content, fetched_bytes, is_cached = await self.in_thread(load)
        self.fetched_bytes += fetched_bytes
        if not is_cached:
            self._in_memory[chunk] = content
            if len(self._in_memory) > _MAX_IN_MEMORY:
                del self._in_memory[next(iter(self._in_memory))]
        return content


async def patiently(attempt: Callable[[], Awaitable[T]], timeout_s: float) -> T:
    """Try until the store answers. Raises `StorageFailed` if it does not, or has it damaged."""
    pause_s, damage_count, cause = _FIRST_PAUSE_S, 0, ""
    try:
        async with asyncio.timeout(timeout_s):
            while True:
                try:
                    return await attempt()
                except (Unavailable, OSError) as error:
                    cause = f": {error}"
                except (NotFound, StorageFailed) as error:
                    if (damage_count := damage_count + 1) == _TRIES_AT_DAMAGE:
                        raise StorageFailed(str(error)) from None
                await asyncio.sleep(pause_s * random.uniform(0.5, 1))
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
    except TimeoutError:
        limit = f"{format_duration(timeout_s)} (node.store_timeout_s)"
        raise StorageFailed(f"the store did not answer within {limit}{cause}") from None
