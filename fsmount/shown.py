"""Reads the layers that the layer server shows, from outside it."""

import os
from collections.abc import Callable
from functools import cache, lru_cache, partial

from dsec.fsmount.detached import mount_detached
from dsec.fsmount.erofs.reader import read_image
from dsec.fsmount.server.chunk_cache import read_verified
from dsec.fsmount.server.messages import PROBE_FILE, Shown
from dsec.fsmount.trees.model import Folder
from dsec.store.chunks import Chunk
from dsec.store.layers import LayerReader, LayerStore


def shown_tree(store: LayerStore, layer: str, shown: Shown) -> Folder:
    """As `read_tree`, but with the metadata that the server has just fetched."""
    whole: Callable[[], LayerReader] = cache(partial(store.open, layer))

    @lru_cache(maxsize=8)
    def content(chunk: Chunk) -> bytes:
        return read_verified(shown.chunks_folder, chunk) or store.read_chunk(chunk)

    def read(offset: int, size_bytes: int) -> bytes:
        start = 0
        for chunk in shown.metadata:
            if start <= offset and offset + size_bytes <= start + chunk.size_bytes:
                return content(chunk)[offset - start : offset - start + size_bytes]
            start += chunk.size_bytes
        return whole().read(offset, size_bytes)

    return read_image(read)


def fails_short_reads(probe_path: str) -> bool:
    """Whether EROFS on a file fails a read that is cut short. Some kernels fill it with zeros.

    FUSE splits a large read, and cuts it short if a later part fails or its reader is killed.
    """
    root = mount_detached("erofs", source=probe_path)
    try:
        with open(PROBE_FILE, "rb", opener=partial(os.open, dir_fd=root)) as file:
            try:
                file.read()
            except OSError:
                return True
            return False
    finally:
        os.close(root)
