"""The versions of the image `host` that are shown to guests."""

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from dsec.errors import StorageFailed
from dsec.fsmount import host_layer
from dsec.fsmount.host_layer import HostLayer
from dsec.fsmount.server.fuse import CACHED
from dsec.fsmount.server.messages import device_bytes

# Far past every table, so that the fast half finds none, and passes all their reads on.
_FIRST_FILE = 2**62


@dataclass
class _Version:
    index_path: str
    name: str
    layer: HostLayer
    wanted_at: float = 0
    open_count: int = 0


class Hosts:
    def __init__(self) -> None:
        self._versions: dict[int, _Version] = {}
        self._files = count(_FIRST_FILE | CACHED, 2)
        self._loading = asyncio.Lock()

    async def show(self, index_path: str) -> tuple[str, int]:
        """Its name and size as a device."""
        async with self._loading:
            found = next((v for v in self._versions.values() if v.index_path == index_path), None)
            if found is None:
                try:
                    layer = await asyncio.to_thread(host_layer.load, index_path)
                except OSError as error:
                    raise StorageFailed(f"can't read {index_path}: {error.strerror}") from None
                found = _Version(index_path, os.urandom(16).hex(), layer)
                self._versions[next(self._files)] = found
        found.wanted_at = time.monotonic()
        return found.name, device_bytes(found.layer.size_bytes)

    def find(self, name: str) -> int:
        return {version.name: file for file, version in self._versions.items()}[name]

    def get(self, file: int) -> HostLayer | None:
        return self._versions[file].layer if file in self._versions else None

    def opened(self, file: int, change: int) -> bool:
        """Whether it is one of these."""
        if version := self._versions.get(file):
            version.open_count += change
            version.wanted_at = time.monotonic()
        return version is not None

    def distrust(self, file: int) -> None:
        """A file may have been changed in place, which the times of folders don't tell."""
        with suppress(KeyError, FileNotFoundError):
            os.unlink(self._versions[file].index_path + host_layer.MARKS_SUFFIX)

    def drop_idle(self, before: float) -> None:
        """The newest stays, and with it the pages that the kernel has cached."""
        for file, version in list(self._versions.items())[:-1]:
            if not version.open_count and version.wanted_at < before:
                del self._versions[file]
