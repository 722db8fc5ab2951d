"""Deletes the layers, chunks and uploads that nothing needs.

It may run beside builds, and be killed at any point: descriptors go before their chunks, so every
layer that exists is whole.
"""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from dsec.errors import NotFound, StorageFailed
from dsec.store.folder import FolderStore, Listed
from dsec.store.keys import CHUNKS, LAYERS, MEMOS, UPLOADS, content_key, digest_in
from dsec.store.layers import LayerStore

# A draft that has not grown for this long has lost its writer, even if that was a slow client.
_DRAFT_IDLE_NS = 3600 * 10**9


class Swept(NamedTuple):
    layers: int
    uploads: int
    freed_bytes: int


def sweep(
    store: FolderStore,
    layers: Collection[str],
    uploads: Collection[str],
    idle_s: float,
    now_ns: int | None = None,
) -> Swept:
    """Keep these layers and uploads, and all that was written or touched in the last `idle_s`.

    A build touches all that it reuses. So `idle_s` must reach back to the start of the oldest
    build or snapshot whose result is not among `layers`. Whoever comes to need an old layer or
    upload while this runs must touch it first. It blocks.

    `idle_s` counts back from `now_ns`: the store's time before the needs were looked up.
    """
    now_ns = now_ns or store.now_ns()
    before_ns = now_ns - int(idle_s * 1e9)

    def delete(unneeded: Iterable[Listed]) -> list[Listed]:
        return [listed for listed in unneeded if _delete_if_idle(store, listed, before_ns, now_ns)]

    gone_layers = delete(_others(store, LAYERS, layers))
    store.sync(listed.key for listed in gone_layers)
    gone_chunks = delete(_others(store, CHUNKS, _needed_chunks(store, layers)))
    gone_uploads = delete(_others(store, UPLOADS, uploads))
    gone_memos = delete(listed for listed in store.scan(MEMOS) if _is_stale(store, listed))
    return Swept(
        layers=sum(digest_in(listed.key) is not None for listed in gone_layers),
        uploads=sum(digest_in(listed.key) is not None for listed in gone_uploads),
        freed_bytes=sum(
            listed.size_bytes for listed in gone_layers + gone_chunks + gone_uploads + gone_memos
        ),
    )


def _others(store: FolderStore, area: str, kept: Collection[str]) -> Iterable[Listed]:
    wanted = set(kept)
    return (listed for listed in store.scan(area) if digest_in(listed.key) not in wanted)


def _needed_chunks(store: FolderStore, kept: Collection[str]) -> set[str]:
    needed: set[str] = set()
    for layer in filter(None, (digest_in(listed.key) for listed in store.scan(LAYERS))):
        try:
            with suppress(NotFound):
                needed.update(chunk.digest for chunk in LayerStore(store).describe(layer).chunks)
        except StorageFailed as error:
            # Its chunks are unknown, and may be all that is left of a snapshot.
            advice = "remove what uses it" if layer in kept else "try again later"
            raise StorageFailed(f"{error}; no chunk was deleted, so {advice}") from None
    return needed


def _is_stale(store: FolderStore, memo: Listed) -> bool:
    if digest_in(memo.key) is None:
        return True
    try:
        return store.stat(content_key(LAYERS, store.read(memo.key).decode())) is None
    except NotFound:
        return False


def _delete_if_idle(store: FolderStore, listed: Listed, before_ns: int, now_ns: int) -> bool:
    if digest_in(listed.key) is None:
        before_ns = min(before_ns, now_ns - _DRAFT_IDLE_NS)
    if listed.used_ns >= before_ns:
        return False
    with store.locked(to_delete=True):
        again = store.stat(listed.key)
        if again is None or again.used_ns >= before_ns:
            return False
        store.delete(listed.key)
    return True
