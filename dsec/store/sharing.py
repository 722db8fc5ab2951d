"""How much room layers take in the store, and how much of it other layers use too. Calls block."""

from array import array
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from dsec.errors import NotFound, StorageFailed
from dsec.store.chunks import Chunk
from dsec.store.interface import Store
from dsec.store.layers import LayerStore
from dsec.store.threads import in_threads


class Outline(NamedTuple):
    size_bytes: int
    # Eight bytes of each chunk's digest, which is 22M for a terabyte of layers.
    fingerprints: "array[int]"


class Room(NamedTuple):
    # Compressed, and each chunk once.
    stored_bytes: int
    shared_bytes: int
    missing_chunks: int


# Past this many, the rest are read each time.
_MAX_OUTLINES = 250_000
_outlines: dict[tuple[Store, str], Outline] = {}


def outline(store: Store, layer: str) -> Outline:
    """A layer that is missing or damaged counts as empty, so that its name is still listed."""
    with suppress(NotFound, StorageFailed):
        if (found := _outlines.get((store, layer))) is None:
            found = _read_outline(store, layer)
            if len(_outlines) < _MAX_OUTLINES:
                _outlines[store, layer] = found
        return found
    return Outline(0, array("Q"))


def forget_outlines(kept: Collection[str]) -> None:
    for store, layer in list(_outlines):
        if layer not in kept:
            _outlines.pop((store, layer), None)


def room(store: Store, layers: Collection[str], others: Collection[str]) -> Room:
    """Of `layers`. Each of the `others` is read once, until it is forgotten."""
    chunks = {chunk for layer in set(layers) for chunk in LayerStore(store).describe(layer).chunks}
    alone = set(map(_fingerprint, chunks))

    def outlines(layers: list[str]) -> list[Outline]:
        return [outline(store, layer) for layer in layers]

    count, listed = store.concurrency, list(others)
    for share in in_threads(outlines, (listed[start::count] for start in range(count)), count):
        for other in share:
            alone.difference_update(other.fingerprints)
    found = in_threads(lambda chunk: (chunk, store.stat(chunk.key)), chunks, count)
    sizes = {chunk: stored.size_bytes for chunk, stored in found if stored}
    shared = (size for chunk, size in sizes.items() if _fingerprint(chunk) not in alone)
    return Room(sum(sizes.values()), sum(shared), len(chunks) - len(sizes))


def _read_outline(store: Store, layer: str) -> Outline:
    descriptor = LayerStore(store).describe(layer)
    return Outline(descriptor.size_bytes, array("Q", set(map(_fingerprint, descriptor.chunks))))


def _fingerprint(chunk: Chunk) -> int:
    return int(chunk.digest[-16:], 16)
