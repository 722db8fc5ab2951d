"""Deletes the layers, chunks and uploads that nothing needs.

It may run beside builds, and be killed at any point: descriptors go before their chunks, so every
layer that exists is whole.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from dsec.errors import NotFound, StorageFailed
from dsec.store.claims import ABANDONED_NS, Deleter
from dsec.store.interface import Listed, Store
from dsec.store.keys import CHUNKS, DAMAGED, DRAFTS, LAYERS, MEMOS, TRACES, UPLOADS, digest_in
from dsec.store.layers import LayerStore, Memo, batches, read_memo
from dsec.store.threads import in_threads

# As many as S3 deletes in one request. A build waits for one batch at most.
_BATCH = 1000
_SECOND_NS = 10**9


class Swept(NamedTuple):
    layers: int
    uploads: int
    freed_bytes: int


def sweep(
    store: Store,
    layers: Collection[str],
    uploads: Collection[str],
    idle_s: float,
    now_ns: int | None = None,
    may_go_on: Callable[[], bool] = lambda: True,
) -> Swept:
    """Keep these layers and uploads, and all that was written or claimed in the last `idle_s`.

    A build claims all that it reuses. So `idle_s` must reach back to the start of the oldest
    build or snapshot whose result is not among `layers`. Whoever comes to need an old layer or
    upload while this runs must claim it first. It blocks, and only one may run at a time.

    `idle_s` counts back from `now_ns`: the store's time before the needs were looked up.
    `may_go_on` is asked just before each batch of deletions.
    """
    now_ns = now_ns or store.now_ns()
    before_ns = now_ns - int(idle_s * _SECOND_NS)
    if now_ns % _SECOND_NS == 0:
        # This clock counts whole seconds, and so may date an object up to one too early.
        before_ns -= before_ns % _SECOND_NS
    deleter = Deleter(store, before_ns, now_ns, may_go_on)

    def delete(unneeded: Iterable[Listed], before_ns: int = before_ns) -> list[Listed]:
        idle = (listed for listed in unneeded if listed.written_ns < before_ns)
        return [listed for batch in batches(idle, _BATCH) for listed in deleter.delete(batch)]

    memos = _memos(store)
    layers = _with_derived(layers, memos.values())
    gone_layers = delete(_others(store, LAYERS, layers))
    store.sync(listed.key for listed in gone_layers)
    left = set(filter(None, (digest_in(listed.key) for listed in store.scan(LAYERS))))
    chunks = _needed_chunks(store, left, layers)
    gone = delete(_others(store, CHUNKS, chunks)) + delete(_others(store, DAMAGED, chunks))
    gone_uploads = delete(_others(store, UPLOADS, uploads))
    gone += delete(listed for listed, memo in memos.items() if memo.layer not in left)
    gone += delete(_others(store, TRACES, left))
    gone += delete(store.scan(DRAFTS), min(before_ns, now_ns - ABANDONED_NS))
    freed_bytes = sum(listed.size_bytes for listed in gone + gone_layers + gone_uploads)
    return Swept(len(gone_layers), len(gone_uploads), freed_bytes)


def _memos(store: Store) -> dict[Listed, Memo]:
    listed = list(store.scan(MEMOS))
    read = in_threads(lambda each: read_memo(store, each.key), listed, store.concurrency)
    return dict(zip(listed, read, strict=True))


def _with_derived(layers: Collection[str], memos: Iterable[Memo]) -> set[str]:
    """A node may have mounted what it made of layers in their place, and no name says so."""
    kept, derived = set(layers), [memo for memo in memos if memo.sources]
    while more := {memo.layer for memo in derived if kept.issuperset(memo.sources)} - kept:
        kept |= more
    return kept


def _others(store: Store, area: str, kept: Collection[str]) -> Iterator[Listed]:
    wanted = {None, *kept}
    return (listed for listed in store.scan(area) if digest_in(listed.key) not in wanted)


def _needed_chunks(store: Store, left: Collection[str], kept: Collection[str]) -> set[str]:
    def chunks_of(layer: str) -> list[str]:
        try:
            with suppress(NotFound):
                return [chunk.digest for chunk in LayerStore(store).describe(layer).chunks]
        except StorageFailed as error:
            # Its chunks are unknown, and may be all that is left of a snapshot.
            advice = "remove what uses it" if layer in kept else "try again later"
            raise StorageFailed(f"{error}; no chunk was deleted, so {advice}") from None
        return []

    return {chunk for chunks in in_threads(chunks_of, left, store.concurrency) for chunk in chunks}
