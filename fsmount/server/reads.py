"""The reads that wait for the store, and the record of whom they failed."""

import asyncio
import errno
import logging
import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dsec.errors import DSecError
from dsec.fsmount.server import readers
from dsec.fsmount.server.fetcher import Fetcher, patiently
from dsec.fsmount.server.fuse import Read, Session
from dsec.fsmount.server.layer import Layer
from dsec.fsmount.server.messages import Failure

# How often a read that waits looks whether anybody still wants it.
_LOOK_S = 0.1

log = logging.getLogger(__name__)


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
        getting = asyncio.ensure_future(patiently(partial(self._get, read, layer), timeout_s))
        try:
            with layer.waits.waiting():
                while not (await asyncio.wait([getting], timeout=_LOOK_S))[0]:
                    if layer.is_on_loop_device:
                        continue
                    if readers.has_left(read.thread):
                        # Others who wait for the same pages will ask for themselves.
                        return self.session.refuse(read.id, errno.EINTR)
                    if self.leaving and readers.agent_of(read.thread) in self.leaving:
                        raise DSecError("it was stopped while it waited for the store")
            self.session.answer(read.id, getting.result())
        except DSecError as error:
            self._record(read, layer, f"can't read layer {layer.digest}: {error}")
            self.session.refuse(read.id, errno.EIO)
        finally:
            getting.cancel()

    def forget_the_dead(self) -> None:
        for agent in [pid for pid in self.failed_agents if not os.path.exists(f"/proc/{pid}")]:
            del self.failed_agents[agent]

    async def _get(self, read: Read, layer: Layer) -> list[memoryview]:
        pieces = dict(layer.pieces(read.offset, read.size_bytes))
        contents = await asyncio.gather(*(self.fetcher.get(layer.chunks[i]) for i in pieces))
        return [memoryview(c)[part] for c, part in zip(contents, pieces.values(), strict=True)]

    def _record(self, read: Read, layer: Layer, reason: str) -> None:
        failure = Failure(time.monotonic(), reason)
        log.warning("%s", reason)
        if layer.is_on_loop_device:
            layer.failure = failure
        elif agent := readers.agent_of(read.thread):
            # Only the thread that asked can get the error: any other tries again in its own name.
            self.failed_agents[agent] = failure
        self.failure_count += 1
        # By its path, since closing any descriptor of it would drop the lock. It takes no room.
        os.truncate(self.pid_file, self.failure_count)
