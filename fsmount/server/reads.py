"""The reads that wait for the store, and the record of whom they failed."""

import asyncio
import errno
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dsec.errors import DSecError
from dsec.fsmount.host_layer import HostLayer
from dsec.fsmount.server import readers
from dsec.fsmount.server.fetcher import Fetcher, patiently
from dsec.fsmount.server.fuse import CACHED, Read, Session
from dsec.fsmount.server.layer import Layer
from dsec.fsmount.server.messages import Failure

# How often a read that waits looks whether anybody still wants it.
_LOOK_S = 0.1

log = logging.getLogger(__name__)


class _ReaderLeftError(Exception):
    pass


@dataclass(eq=False)
class Reads:
    session: Session
    fetcher: Fetcher
    pid_file: Path

    def __post_init__(self) -> None:
        self.leaving: tuple[int, ...] = ()
        self.failure_count = 0
        self.failed_agents: dict[int, Failure] = {}
        os.truncate(self.pid_file, 0)

    async def answer(self, read: Read, layer: Layer, timeout_s: float) -> None:
        """With all of its bytes or with an error, since EROFS may fill a short one with zeros."""
        get, pause = partial(self._get, read, layer), partial(self._pause, read, layer)
        try:
            with layer.waits.waiting():
                self.session.answer(read.id, await patiently(get, timeout_s, pause))
        except _ReaderLeftError:
            # Others who wait for the same pages will ask for themselves.
            self.session.refuse(read.id, errno.EINTR)
        except DSecError as error:
            self._record(read, layer, f"can't read layer {layer.digest}: {error}")
            self.session.refuse(read.id, errno.EIO)

    async def answer_from_host(
        self, read: Read, layer: HostLayer, on_change: Callable[[], None]
    ) -> None:
        try:
            data = await self.fetcher.in_thread(partial(layer.read, read.offset, read.size_bytes))
            self.session.answer(read.id, [data])
        except DSecError as error:
            on_change()
            self._record(read, None, f"can't read the image host: {error}")
            self.session.refuse(read.id, errno.EIO)

    def forget_the_dead(self) -> None:
        for agent in [pid for pid in self.failed_agents if not os.path.exists(f"/proc/{pid}")]:
            del self.failed_agents[agent]

    async def _get(self, read: Read, layer: Layer) -> list[memoryview]:
        pieces, parts = layer.pieces(read.offset, read.size_bytes), []
        for (content, _), part in [(self.fetcher.load(layer.chunks[i]), p) for i, p in pieces]:
            while not content.done() and (await asyncio.wait([content], timeout=_LOOK_S))[1]:
                self._check_wanted(read, layer)
            parts.append(memoryview(content.result())[part])
        if read.file & CACHED:
            parts.append(memoryview(bytes(read.size_bytes - sum(map(len, parts)))))
        return parts

    async def _pause(self, read: Read, layer: Layer, pause_s: float) -> None:
        until = time.monotonic() + pause_s
        while (left_s := until - time.monotonic()) > 0:
            await asyncio.sleep(min(left_s, _LOOK_S))
            self._check_wanted(read, layer)

    def _check_wanted(self, read: Read, layer: Layer) -> None:
        if layer.is_on_loop_device:
            return
        if readers.has_left(read.thread):
            raise _ReaderLeftError
        if self.leaving and readers.agent_of(read.thread) in self.leaving:
            raise DSecError("it was stopped while it waited for the store")

    def _record(self, read: Read, layer: Layer | None, reason: str) -> None:
        failure = Failure(time.monotonic(), reason)
        log.warning("%s", reason)
        if layer and layer.is_on_loop_device and not read.file & CACHED:
            layer.failure = failure
        elif agent := readers.agent_of(read.thread):
            # Only the thread that asked can get the error: any other tries again in its own name.
            self.failed_agents[agent] = failure
        self.failure_count += 1
        # By its path, since closing any descriptor of it would drop the lock. It takes no room.
        os.truncate(self.pid_file, self.failure_count)
