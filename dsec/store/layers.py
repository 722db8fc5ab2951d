"""Layers in the store. Each is a descriptor, whose digest names the layer, and the chunks it lists.

All calls block. A layer that is missing raises `NotFound`, and a damaged one `StorageFailed`.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import lru_cache, partial
from itertools import accumulate, chain
from typing import IO, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from dsec.errors import NotFound, StorageFailed, Unsupported
from dsec.store.chunks import Chunk, cut, put_chunk, read_chunk, seems_sound
from dsec.store.folder import FolderStore
from dsec.store.keys import LAYERS, MEMOS, TRACES, content_key, digest_of

_VERSION = 1
# Hashing, compressing and fsync all release the GIL, and fsyncs that overlap share a commit.
_THREADS = 4

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Descriptor(Struct, frozen=True):
    """The layer's EROFS image is its `metadata` chunks and then its `data` chunks."""

    version: int
    metadata: tuple[Chunk, ...] = ()
    data: tuple[Chunk, ...] = ()

    @property
    def chunks(self) -> tuple[Chunk, ...]:
        return self.metadata + self.data

    @property
    def size_bytes(self) -> int:
        return sum(chunk.size_bytes for chunk in self.chunks)


class Sizes(NamedTuple):
    # Of the images, as a node holds them.
    size_bytes: int
    # In the store: compressed, and each chunk once.
    stored_bytes: int


class LayerReader:
    """Reads any part of a layer's image, and fetches only the chunks that it lies in."""

    def __init__(self, store: FolderStore, descriptor: Descriptor) -> None:
        self._chunks = descriptor.chunks
        self._starts = [0, *accumulate(chunk.size_bytes for chunk in self._chunks)]
        # A walk goes back and forth between inodes, listings and contents.
        self._content = lru_cache(maxsize=8)(partial(read_chunk, store))

    def read(self, offset: int, size_bytes: int) -> bytes:
        pieces, end = [], min(offset + size_bytes, self._starts[-1])
        while offset < end:
            index = bisect_right(self._starts, offset) - 1
            start = self._starts[index]
            pieces.append(self._content(self._chunks[index])[offset - start : end - start])
            offset = self._starts[index + 1]
        return b"".join(pieces)


class LayerStore:
    def __init__(self, objects: FolderStore) -> None:
        self.objects = objects

    def put(self, metadata: bytes, data: Iterable[bytes]) -> str:
        """Store an image and return its digest. The layer exists only once all of it is on disk."""
        head = list(cut([metadata]))
        chunks = tuple(_in_threads(partial(put_chunk, self.objects), chain(head, cut(data))))
        keys = {chunk.key for chunk in chunks}
        self.objects.sync(keys)
        encoded = msgspec.json.encode(
            Descriptor(_VERSION, chunks[: len(head)], chunks[len(head) :])
        )
        layer = digest_of(encoded)
        key = content_key(LAYERS, layer)
        with self.objects.locked():
            # A sweep either sees this descriptor, or began before these touches.
            if not all(map(self.objects.touch, keys)):
                raise StorageFailed("the store was swept while a layer was written; try again")
            self.objects.publish(key, encoded)
        self.objects.sync([key])
        return layer

    def describe(self, layer: str) -> Descriptor:
        try:
            encoded = self.objects.read(content_key(LAYERS, layer))
        except NotFound:
            raise NotFound(f"layer {layer} is not in the store") from None
        if digest_of(encoded) != layer:
            raise StorageFailed(f"layer {layer} is damaged: it does not match its digest")
        descriptor = msgspec.json.decode(encoded, type=Descriptor)
        if descriptor.version != _VERSION:
            raise Unsupported(f"layer {layer} was written by a newer release of DSec")
        return descriptor

    def open(self, layer: str) -> LayerReader:
        return LayerReader(self.objects, self.describe(layer))

    def read_chunk(self, chunk: Chunk) -> bytes:
        """Its content, verified."""
        return read_chunk(self.objects, chunk)

    def read_trace(self, layer: str) -> bytes:
        """Which chunks a start read, as a node noted it. It is only a hint, and not verified."""
        return self.objects.read(content_key(TRACES, layer))

    def write_trace(self, layer: str, trace: bytes) -> None:
        self.objects.publish(content_key(TRACES, layer), trace)

    def fetch(self, layer: str, target: IO[bytes]) -> None:
        """Write the whole image, each chunk verified. On an error `target` holds only its start."""
        for content in _in_threads(partial(read_chunk, self.objects), self.describe(layer).chunks):
            target.write(content)

    def touch(self, layer: str) -> bool:
        """Say whether the layer is there. If so, a sweep takes it as just written."""
        with self.objects.locked():
            return self.objects.touch(content_key(LAYERS, layer))

    def seems_whole(self, layer: str) -> bool:
        """All of it is there, and no read has found it damaged."""
        with suppress(NotFound, StorageFailed):
            return all(seems_sound(self.objects, chunk) for chunk in self.describe(layer).chunks)
        return False

    def sizes(self, layers: Iterable[str]) -> Sizes:
        descriptors = [self.describe(layer) for layer in set(layers)]
        keys = {chunk.key for descriptor in descriptors for chunk in descriptor.chunks}
        return Sizes(
            sum(descriptor.size_bytes for descriptor in descriptors),
            sum(listed.size_bytes for listed in map(self.objects.stat, keys) if listed),
        )

    def making(self, recipe: str) -> AbstractContextManager[None]:
        """Builders that make the same layer take turns, so that the second can recall it."""
        return self.objects.turn(_memo_key(recipe))

    def remember(self, recipe: str, layer: str) -> None:
        """Note that `recipe`, any text that determines a layer, gave this one."""
        self.objects.publish(_memo_key(recipe), layer.encode())

    def recall(self, recipe: str) -> str | None:
        """The layer that `recipe` gave, touched. None if it must be made again, as to repair it."""
        with suppress(NotFound, StorageFailed):
            layer = self.objects.read(_memo_key(recipe)).decode()
            if self.touch(layer) and self.seems_whole(layer):
                return layer
        return None


def _memo_key(recipe: str) -> str:
    return content_key(MEMOS, digest_of(recipe.encode()))


def _in_threads(work: Callable[[_In], _Out], items: Iterable[_In]) -> Iterator[_Out]:
    """Like `map`, with a few items under way at a time."""
    with ThreadPoolExecutor(_THREADS) as pool:
        under_way: deque[Future[_Out]] = deque()
        for item in items:
            under_way.append(pool.submit(work, item))
            if len(under_way) > 2 * _THREADS:
                yield under_way.popleft().result()
        for future in under_way:
            yield future.result()
