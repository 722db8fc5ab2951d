"""Gets chunks from the cache or the store: patiently for a read, in passing for a prefetch."""

import asyncio
import random
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

from dsec.errors import NotFound, StorageFailed, Unavailable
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


class Loading(NamedTuple):
    """All who want the chunk share these, so none may cancel them."""

    content: asyncio.Future[bytes]
    # It follows, once the cache has had its chance to keep the chunk. It never fails.
    end: asyncio.Future[None]


class Fetcher:
    """It makes no tasks, which would cost a small chunk more than its bytes do."""

    def __init__(self, store: LayerStore, cache: ChunkCache) -> None:
        self.fetched_bytes = self.job_count = 0
        self.store = store
        self._cache = cache
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(_THREADS, "fetch")
        self._loading: dict[Chunk, Loading] = {}
        self._in_memory: dict[Chunk, Loading] = {}
        # What is left of each prefetch. They take turns.
        self._prefetches: deque[deque[Chunk]] = deque()
        self._free_turns = _PREFETCHES_AT_ONCE

    async def in_thread(self, work: Callable[[], T]) -> T:
        self.job_count += 1
        return await self._loop.run_in_executor(self._threads, work)

    def load(self, chunk: Chunk) -> Loading:
        """One try."""
        if (loading := self._loading.get(chunk) or self._in_memory.get(chunk)) is None:
            loading = Loading(self._loop.create_future(), self._loop.create_future())
            self._loading[chunk] = loading
            self.job_count += 1
            self._threads.submit(self._load, chunk)
        return loading

    def prefetch(self, chunks: Iterable[Chunk]) -> None:
        """In this order, several at once, until one fails. Whoever needs that will try again."""
        self._prefetches.append(deque(chunks))
        self._take_turns()

    def _take_turns(self) -> None:
        while self._free_turns and self._prefetches:
            if left := self._prefetches.popleft():
                self._prefetches.append(left)
                chunk = left.popleft()
                if chunk not in self._loading and not self._cache.is_ready(chunk):
                    self._free_turns -= 1
                    content, end = self.load(chunk)
                    end.add_done_callback(partial(self._end_turn, left, content))

    def _end_turn(self, left: deque[Chunk], content: asyncio.Future[bytes], _: object) -> None:
        if content.exception():
            left.clear()
        self._free_turns += 1
        self._take_turns()

    def _load(self, chunk: Chunk) -> None:
        """In a thread. Readers get the content before the cache does."""
        tell, is_cached = self._loop.call_soon_threadsafe, False
        try:
            cached = self._cache.get(chunk)
            content = self.store.read_chunk(chunk) if cached is None else cached
        except Exception as error:  # noqa: BLE001 (its readers raise it)
            tell(self._fail, chunk, error)
            return
        tell(self._hand_out, chunk, content, cached is None)
        try:
            is_cached = cached is not None or self._cache.put(chunk, content)
        finally:
            tell(self._end, chunk, is_cached)

    def _fail(self, chunk: Chunk, error: Exception) -> None:
        content, end = self._loading.pop(chunk)
        content.set_exception(error)
        content.exception()  # Its readers may all have left.
        end.set_result(None)

    def _hand_out(self, chunk: Chunk, content: bytes, was_fetched: bool) -> None:
        self.fetched_bytes += len(content) if was_fetched else 0
        self._loading[chunk].content.set_result(content)

    def _end(self, chunk: Chunk, is_cached: bool) -> None:
        loading = self._loading.pop(chunk)
        loading.end.set_result(None)
        if not is_cached:
            self._in_memory[chunk] = loading
            if len(self._in_memory) > _MAX_IN_MEMORY:
                del self._in_memory[next(iter(self._in_memory))]


async def patiently(
    attempt: Callable[[], Awaitable[T]],
    timeout_s: float,
    pause: Callable[[float], Awaitable[None]] = asyncio.sleep,
) -> T:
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
                await pause(pause_s * random.uniform(0.5, 1))
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
    except TimeoutError:
        limit = f"{format_duration(timeout_s)} (node.store_timeout_s)"
        raise StorageFailed(f"the store did not answer within {limit}{cause}") from None
