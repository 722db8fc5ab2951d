"""Stores for tests: a folder, or a prefix in a real S3 server."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness.s3 import BUCKET
from dsec.config import StoreConfig
from dsec.home import Home
from dsec.store.folder import FolderStore
from dsec.store.opening import open_store


def folder_store(path):
    store = FolderStore(Path(path))
    store.mark()
    return store


def whole_image(store, layer):
    """From a `LayerStore`, with each chunk verified."""
    return b"".join(map(store.read_chunk, store.describe(layer).chunks))


class S3:
    """An empty place of one test's own, in the server that all tests share."""

    def __init__(self, server):
        self.server = server
        self.location = f"s3://{BUCKET}/{os.urandom(8).hex()}/store"

    def settings(self, **changes):
        return StoreConfig(**(self.server.settings(self.location) | changes))

    def config(self, **changes):
        """For dsec.toml."""
        return self.server.config(self.location, **changes)

    def open(self, **changes):
        return open_store(Home("/nonexistent"), self.settings(**changes))

    @contextmanager
    def frozen(self):
        """The server takes connections, and answers none."""
        os.kill(self.server.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.server.pid, signal.SIGCONT)
