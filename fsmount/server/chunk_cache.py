"""Chunks on a node's disk, each once. The least recently used go first. Any thread may call.

Nothing is synced. Instead each server has a folder of its own, which alone is read unchecked, and
a chunk moves there from an earlier server's only once it has matched its digest again.
"""

import os
import shutil
import threading
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from dsec.files import write_file
from dsec.store.chunks import Chunk
from dsec.store.keys import digest_of

_PREFIX = "chunks-"
_BLOCK_BYTES = 4096


def read_verified(folder: str, chunk: Chunk) -> bytes | None:
    with suppress(OSError), open(f"{folder}/{_name(chunk)}", "rb", buffering=0) as file:
        if digest_of(content := file.read(chunk.size_bytes)) == chunk.digest:
            return content
    return None


class ChunkCache:
    def __init__(self, parent: Path) -> None:
        """It keeps nothing new, and drops nothing, until it has been given bounds."""
        self.size_bytes = 0
        self._bounds: tuple[int, int] | None = None
        self._lock = threading.Lock()
        # The folder of each file, by its name, the least recently used first.
        self._files: OrderedDict[str, str] = OrderedDict()
        numbers = sorted(
            int(path.name.removeprefix(_PREFIX)) for path in parent.glob(f"{_PREFIX}*")
        )
        for number in numbers:
            self._take_over(f"{parent}/{_PREFIX}{number}")
        self.folder = f"{parent}/{_PREFIX}{max(numbers, default=0) + 1}"
        os.mkdir(self.folder)

    def set_bounds(self, most_bytes: int, free_disk_bytes: int) -> None:
        self._bounds = most_bytes, free_disk_bytes

    def __contains__(self, chunk: Chunk) -> bool:
        return _name(chunk) in self._files

    def is_ready(self, chunk: Chunk) -> bool:
        """The fast half can read it."""
        return self._files.get(_name(chunk)) == self.folder

    def touch(self, chunk: Chunk) -> None:
        """Without the lock, which may be held while the disk is slow."""
        with suppress(KeyError):
            self._files.move_to_end(_name(chunk))

    def get(self, chunk: Chunk) -> bytes | None:
        """A copy that does not match its digest is dropped."""
        name = _name(chunk)
        if (folder := self._files.get(name)) is None:
            return None
        content = read_verified(folder, chunk)
        with self._lock:
            if self._files.get(name) == folder:
                if content is None:
                    self._remove(name, self._files.pop(name))
                elif folder != self.folder:
                    with suppress(OSError):
                        os.rename(f"{folder}/{name}", f"{self.folder}/{name}")
                        self._files[name] = self.folder
        self.touch(chunk)
        return content

    def put(self, chunk: Chunk, content: bytes) -> bool:
        """Say whether there was room. Only one thread at a time may get or put a given chunk."""
        name = _name(chunk)
        with self._lock:
            if not self._make_room(_room_bytes(name)):
                return False
            self.size_bytes += _room_bytes(name)
        try:
            write_file(partial := f"{self.folder}/{name}.partial", content, mode=0o666)
            os.rename(partial, f"{self.folder}/{name}")
        except OSError:
            with self._lock, suppress(OSError):
                self.size_bytes -= _room_bytes(name)
                os.unlink(partial)
            return False
        self._files[name] = self.folder
        return True

    def trim(self) -> None:
        with self._lock:
            self._make_room(0)

    def _make_room(self, wanted_bytes: int) -> bool:
        if self._bounds is None or wanted_bytes > self._bounds[0]:
            return False
        most_bytes, free_disk_bytes = self._bounds
        spare_bytes = shutil.disk_usage(self.folder).free - free_disk_bytes
        goal_bytes = min(most_bytes, self.size_bytes + spare_bytes) - wanted_bytes
        while self.size_bytes > goal_bytes and self._files:
            self._remove(*self._files.popitem(last=False))
        return self.size_bytes <= goal_bytes

    def _remove(self, name: str, folder: str) -> None:
        self.size_bytes -= _room_bytes(name)
        with suppress(OSError):
            os.unlink(f"{folder}/{name}")

    def _take_over(self, folder: str) -> None:
        for name in os.listdir(folder):
            if name.rpartition(".")[2].isdecimal() and name not in self._files:
                self._files[name] = folder
                self.size_bytes += _room_bytes(name)
            else:
                os.unlink(f"{folder}/{name}")
        with suppress(OSError):
            os.rmdir(folder)


def _name(chunk: Chunk) -> str:
    """With its size, so that a start need not look at each file. `layers.c` makes the same."""
    return f"{chunk.digest}.{chunk.size_bytes}"


def _room_bytes(name: str) -> int:
    size_bytes = int(name.rpartition(".")[2])
    return size_bytes + -size_bytes % _BLOCK_BYTES
