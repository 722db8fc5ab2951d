"""Passes a process's output and its end to the clients that listen. Nothing is kept for others."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from dsec.contrib.e2b.wire import Message, Replies, connect_error, describe
from libdsec import DSecError, Process

# Well below the idle limits of clients and proxies.
_KEEPALIVE_S = 20


class ProcessConfig(Message, omit_defaults=True):
    cmd: str = ""
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


@dataclass(eq=False)
class Running:
    process: Process
    pid: int
    config: ProcessConfig
    tag: str | None
    has_terminal: bool
    listeners: set[Replies] = field(default_factory=set)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    # Once it has ended, one of these is set.
    last_event: dict[str, object] | None = None
    error: dict[str, str] | None = None

    async def relay(self, first: bytes) -> None:
        """`first` is what has been read of its standard output already."""
        name = "pty" if self.has_terminal else "stdout"
        try:
            await self._tell(name, first)
            streams = (
                self._pass(name, self.process.stdout),
                self._pass("stderr", self.process.stderr),
            )
            for failure in await asyncio.gather(*streams, return_exceptions=True):
                if failure:
                    raise failure
            result = await self.process.wait()
            if result.timed_out:
                self.error = connect_error(504, "the command timed out, and was killed")
            elif self.process.dropped_bytes:
                self.error = connect_error(500, "output was skipped, since it was read too slowly")
            else:
                status = "out of memory" if result.oom_killed else f"exit status {result.exit_code}"
                end = {"exitCode": result.exit_code, "exited": True, "status": status}
                self.last_event = {"end": end | ({"error": status} if result.exit_code else {})}
        except DSecError as error:
            self.error = connect_error(*describe(error, inside=True))
        finally:
            self.ended.set()

    async def listen(self, replies: Replies) -> None:
        """Until its end. The caller has sent the start, and added `replies` to the listeners."""
        while not self.ended.is_set():
            try:
                await asyncio.wait_for(self.ended.wait(), _KEEPALIVE_S)
            except TimeoutError:
                await replies.send({"event": {"keepalive": {}}})
        if self.last_event:
            await replies.send({"event": self.last_event})

    async def _pass(self, name: str, pieces: AsyncIterator[bytes]) -> None:
        async for piece in pieces:
            await self._tell(name, piece)

    async def _tell(self, name: str, piece: bytes) -> None:
        for replies in list(self.listeners) if piece else ():
            await replies.send({"event": {"data": {name: piece}}})
