"""What one import works with: the store, scratch files, its limits, and its progress."""

import fcntl
import shutil
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from dsec.errors import LimitExceeded, StorageFailed
from dsec.fsmount.build.requests import Progress, Request
from dsec.store.layers import LayerStore
from dsec.units import format_size

_PROGRESS_STEPS = 200


class Workshop:
    def __init__(
        self, store: LayerStore, request: Request, report: Callable[[Progress], None]
    ) -> None:
        self.store = store
        self.limits = request.limits
        self.warnings: list[str] = []
        self._scratch = request.scratch
        self._turns = Path(request.home, "builders.lock")
        # Twice the node's own floor, so that the build stops before any task is turned away.
        self._floor_bytes = 2 * request.min_free_disk_bytes
        self._report = report
        self._reporting = threading.Lock()
        self._total_bytes = self._done_bytes = self._reported_bytes = 0.0
        self._built_bytes = 0

    def scratch_file(self) -> IO[bytes]:
        """It has no name, so it goes with the process."""
        return tempfile.TemporaryFile(dir=self._scratch)

    @contextmanager
    def making(self, recipe: str) -> Iterator[None]:
        """This machine's builders take turns at one layer, so that the second can recall it."""
        self._turns.touch(0o600)
        with self._turns.open("ab") as file:
            fcntl.lockf(file, fcntl.LOCK_EX, 1, zlib.crc32(recipe.encode()))
            yield

    def check_room(self) -> None:
        """Call this as a scratch file grows. Sandboxes write to the same disk."""
        if shutil.disk_usage(self._scratch).free < self._floor_bytes:
            raise StorageFailed("the node's disk has too little room for the build")

    def check_size(self, size_bytes: int) -> None:
        """Refuse to go on if so much more would be past the limit."""
        if self._built_bytes + size_bytes > self.limits.image_bytes:
            raise LimitExceeded(
                f"it holds more than {format_size(self.limits.image_bytes)}, "
                "which is `image_bytes` under [limits] in dsec.toml"
            )

    def count_layer(self, layer: str) -> None:
        size_bytes = self.store.describe(layer).size_bytes
        self.check_size(size_bytes)
        self._built_bytes += size_bytes

    def expect(self, total_bytes: int) -> None:
        self._total_bytes = total_bytes
        self._report(Progress(done_bytes=0, total_bytes=total_bytes))

    def advance(self, done_bytes: float) -> None:
        with self._reporting:
            self._done_bytes = done = min(self._done_bytes + done_bytes, self._total_bytes)
            if done - self._reported_bytes > self._total_bytes / _PROGRESS_STEPS:
                self._reported_bytes = done
                self._report(Progress(done_bytes=int(done), total_bytes=int(self._total_bytes)))

    def advancing(self, pieces: Iterable[bytes], per_byte: float) -> Iterator[bytes]:
        for piece in pieces:
            yield piece
            self.advance(len(piece) * per_byte)
