"""Layers in the store. Each is a descriptor, whose digest names the layer, and the chunks it lists.

All calls block. A layer that is missing raises `NotFound`, a damaged one `StorageFailed`, and a
store that is away `Unavailable`.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import accumulate, chain, islice
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from dsec.errors import NotFound, StorageFailed, Unsupported
from dsec.store.chunks import Chunk, Run, cut, put_chunk, read_chunk
from dsec.store.claims import claim, holding
from dsec.store.interface import Store
from dsec.store.keys import DAMAGED, LAYERS, MEMOS, TRACES, content_key, digest_in, digest_of
from dsec.store.threads import in_threads

_VERSION = 1
# A build holds so many chunks in memory, to claim them together.
_CLAIMED_AT_ONCE = 32
_SWEPT = "the store was swept while a layer was written; try again"

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Descriptor(Struct, frozen=True, omit_defaults=True):
    """The layer's EROFS image is its `metadata` chunks and then its `data` chunks."""

    version: int
    metadata: tuple[Chunk, ...] = ()
    data: tuple[Chunk, ...] = ()
    # The first and the last of `chunks` for each file that fills several.
    files: tuple[tuple[int, int], ...] = ()

    @property
    def chunks(self) -> tuple[Chunk, ...]:
        return self.metadata + self.data

    @property
    def size_bytes(self) -> int:
        return sum(chunk.size_bytes for chunk in self.chunks)


class Memo(NamedTuple):
    layer: str
    # The layers that it was made of, if a node may mount it in their place.
    sources: tuple[str, ...]


class LayerReader:
    """Reads any part of a layer's image, and fetches only the chunks that it lies in."""

    def __init__(self, store: Store, descriptor: Descriptor) -> None:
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
    def __init__(self, objects: Store) -> None:
        self.objects = objects

    def put(self, metadata: bytes, data: Iterable[bytes], runs: Sequence[Run] = ()) -> str:
        """Store an image and return its digest. The layer exists only once all of it is on disk."""
        head = list(cut([metadata]))
        named = self._each(_named, chain(head, cut(data, runs)))
        chunks = tuple(self._each(self._put_chunk, self._claimed(named)))
        keys = {chunk.key for chunk in chunks}
        self.objects.delete(*self._damage_marks(chunks))
        self.objects.sync(keys)
        encoded = msgspec.json.encode(_descriptor(chunks[: len(head)], chunks[len(head) :], runs))
        layer = digest_of(encoded)
        key = content_key(LAYERS, layer)
        with holding(self.objects, [key, *keys]):
            # A sweep either sees the descriptor, or spares its chunks from here on.
            if not all(self._each(self.objects.stat, keys)):
                raise StorageFailed(_SWEPT)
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

    def claim(self, layers: Collection[str]) -> bool:
        """Say whether all of them are there. If so, a sweep takes them as just written."""
        keys = [content_key(LAYERS, layer) for layer in layers]
        if keys:
            claim(self.objects, keys)
        return all(self._each(self.objects.stat, keys))

    def seems_whole(self, layer: str) -> bool:
        """All of it is there, and no read has found it damaged."""
        with suppress(NotFound, StorageFailed):
            chunks = self.describe(layer).chunks
            found = self._each(self.objects.stat, {chunk.key for chunk in chunks})
            return all(found) and not self._damage_marks(chunks)
        return False

    def remember(self, recipe: str, layer: str, sources: Sequence[str] = ()) -> None:
        """Note that `recipe`, any text that determines a layer, gave this one.

        With `sources`, a sweep keeps the layer for as long as it keeps all of those.
        """
        key, layer_key = _memo_key(recipe), content_key(LAYERS, layer)
        text = " ".join([layer, *sources]).encode()
        if not sources:
            self.objects.publish(key, text)
            return
        with holding(self.objects, [key, layer_key]):
            if not self.objects.stat(layer_key):
                raise StorageFailed(_SWEPT)
            self.objects.publish(key, text)
        self.objects.sync([key])

    def recall(self, recipe: str) -> str | None:
        """The layer that `recipe` gave, claimed. None if it must be made again, as to repair it."""
        layer = read_memo(self.objects, _memo_key(recipe)).layer
        return layer if layer and self.claim([layer]) and self.seems_whole(layer) else None

    def _claimed(self, named: Iterable[tuple[Chunk, bytes]]) -> Iterator[tuple[Chunk, bytes]]:
        for batch in batches(named, _CLAIMED_AT_ONCE):
            claim(self.objects, {chunk.key for chunk, _ in batch})
            yield from batch

    def _put_chunk(self, named: tuple[Chunk, bytes]) -> Chunk:
        put_chunk(self.objects, *named)
        return named[0]

    def _damage_marks(self, chunks: Iterable[Chunk]) -> set[str]:
        marks = {listed.key for listed in self.objects.scan(DAMAGED)}
        return marks and marks & {chunk.damage_key for chunk in chunks}

    def _each(self, work: Callable[[_In], _Out], items: Iterable[_In]) -> Iterator[_Out]:
        return in_threads(work, items, self.objects.concurrency)


def read_memo(store: Store, key: str) -> Memo:
    """One that is missing or damaged names no layer."""
    with suppress(NotFound):
        words = store.read(key).decode(errors="replace").split()
        if words and all(digest_in(word.removeprefix("sha256:")) == word for word in words):
            return Memo(words[0], tuple(words[1:]))
    return Memo("", ())


def batches(items: Iterable[_In], size: int) -> Iterator[list[_In]]:
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


def _descriptor(
    metadata: tuple[Chunk, ...], data: tuple[Chunk, ...], runs: Iterable[Run]
) -> Descriptor:
    starts = accumulate((chunk.size_bytes for chunk in data), initial=0)
    index_at = {start: index for index, start in enumerate(starts, len(metadata))}
    spans = ((index_at[run.start], index_at[run.end] - 1) for run in runs if run.is_file)
    return Descriptor(_VERSION, metadata, data, tuple(span for span in spans if span[0] < span[1]))


def _named(content: bytes) -> tuple[Chunk, bytes]:
    return Chunk(digest_of(content), len(content)), content


def _memo_key(recipe: str) -> str:
    return content_key(MEMOS, digest_of(recipe.encode()))
