"""The node's side of the layer server: starts it, asks for layers, and learns of failed reads."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from dsec.config import NodeConfig, StoreConfig
from dsec.errors import DSecError, StorageFailed, from_code
from dsec.fsmount.once import Once
from dsec.fsmount.server import messages
from dsec.fsmount.server.messages import Counters, Shown, Status
from dsec.home import NodeHome
from dsec.sidecar import Reply, Sidecar
from dsec.store.credentials import aws_variables

SERVER_DIED = "the node's layer server died"
_ROUND_S = 0.5
# On top of the store's timeout. A server that is silent for longer is killed.
_SILENCE_S = 10

T = TypeVar("T")
log = logging.getLogger(__name__)


class Reader(NamedTuple):
    """A sandbox with layers from the server. It is saved in the sandbox's handle."""

    generation: str
    layers: tuple[str, ...]
    # On the monotonic clock, from before its first read.
    since: float
    agent_pid: int = 0


class OnDemand:
    def __init__(
        self,
        home: Path,
        node: NodeHome,
        program: Path,
        config: NodeConfig,
        store: StoreConfig | None,
    ) -> None:
        command = "dsec.fsmount.server", str(home), node.path.name, str(program)
        self._pid_file = node.layer_server_pid_file
        self._server = Sidecar(command, self._pid_file, messages.socket_path(node.layer_server))
        self._settings = messages.Settings(
            cache_bytes=config.layer_cache_bytes,
            min_free_disk_bytes=config.min_free_disk_bytes,
            store_timeout_s=config.store_timeout_s,
            store=messages.StoreAccess(store, aws_variables()) if store else None,
        )
        self._status: Status | None = None
        self._starting: Once[Status] = Once()
        self._readers: dict[str, Reader] = {}
        # From when on the reads of these sandboxes should not wait.
        self._leaving: dict[str, float] = {}
        # Both are at most a round old.
        self.counters = Counters(cache_bound_bytes=config.layer_cache_bytes)
        self.warm_layers: frozenset[str] = frozenset()

    async def live_status(self) -> Status:
        """Of a server that runs, started if need be. It may be a round old."""
        return self._status_if_alive() or await self._starting.run(None, self._start)

    async def show(self, layer: str, for_loop_device: bool) -> Shown:
        """Wait for the layer's metadata, and for nothing else."""
        await self.live_status()
        return await self._ask(messages.Show(layer, for_loop_device), Reply[Shown])

    async def show_host(self, index_path: str) -> messages.Device:
        await self.live_status()
        return await self._ask(messages.ShowHost(index_path), Reply[messages.Device])

    def track(self, name: str, reader: Reader | None) -> None:
        if reader:
            self._readers[name] = reader

    def forget(self, name: str) -> None:
        self._readers.pop(name, None)
        self._leaving.pop(name, None)

    def give_up_reads(self, name: str, after_s: float) -> None:
        """For a sandbox that is being stopped, which a read would hold until the timeout."""
        if name in self._readers:
            at = time.monotonic() + after_s
            self._leaving[name] = min(at, self._leaving.get(name, at))

    async def failure(self, name: str) -> str:
        """Why a read of the sandbox may have failed, up to now. Empty if none has.

        It asks the server only when some read on the node has failed since it last did.
        """
        if (reader := self._readers.get(name)) is None:
            return ""
        status = self._status_if_alive()
        if status is None or status.failure_count != self._failure_count():
            status = await self._refresh()
        return _failure(reader, status)

    async def waited_s(self, name: str, start: float, end: float) -> float:
        """For how long between these times anybody waited for one of the sandbox's layers."""
        if (reader := self._readers.get(name)) is None:
            return 0
        return await self._ask(messages.GetWait(reader.layers, start, end), Reply[float])

    async def watch(self, on_failures: Callable[[dict[str, str]], None]) -> None:
        """Tells of each sandbox that has a `failure`, again and again until it is forgotten."""
        while True:
            await asyncio.sleep(_ROUND_S)
            if self._status or self._readers:
                # One that starts meanwhile may have a newer server than the status is of.
                readers, status = dict(self._readers), await self._refresh()
                if failed := {n: why for n, e in readers.items() if (why := _failure(e, status))}:
                    on_failures(failed)

    async def stop(self) -> None:
        """Only when no sandbox is left."""
        self._starting.cancel()
        await self._server.stop()

    def _failure_count(self) -> int | None:
        with suppress(OSError):
            return self._pid_file.stat().st_size
        return None

    def _status_if_alive(self) -> Status | None:
        if self._status and self._server.pid != self._status.pid:
            log.warning("the layer server has died; its sandboxes end, and the next starts anew")
            self._status, self.warm_layers = None, frozenset()
        return self._status

    async def _refresh(self) -> Status | None:
        """None if no server runs. One that can't be asked is never taken for sound or for dead."""
        while self._server.pid:
            known, now = self._status_if_alive(), time.monotonic()
            leaving = (self._readers[name] for name, at in self._leaving.items() if at <= now)
            question = messages.GetStatus(
                settings=self._settings,
                leaving=tuple(reader.agent_pid for reader in leaving),
                known_warmth=known.warmth if known else -1,
            )
            try:
                status = await self._ask(question, Reply[Status])
            except StorageFailed:
                await asyncio.sleep(0.02)  # It is starting or dying.
                continue
            self._status, self.counters = status, status.counters
            if status.warm_layers is not None:
                self.warm_layers = status.warm_layers
            return status
        return self._status_if_alive()

    async def _start(self) -> Status:
        if status := await self._refresh():
            return status
        complaint = await asyncio.to_thread(self._server.spawn)
        if status := await self._refresh():
            return status
        raise StorageFailed(f"the layer server did not start: {complaint or 'it was killed'}")

    async def _ask(self, question: messages.Question, kind: type[Reply[T]]) -> T:
        try:
            async with asyncio.timeout(self._settings.store_timeout_s + _SILENCE_S):
                reply = await self._server.exchange(question, kind)
        except TimeoutError:
            # That fails the reads which it holds, as nothing else can.
            log.warning("the layer server does not answer, so it is killed")
            self._server.signal(signal.SIGKILL)
            raise StorageFailed(SERVER_DIED) from None
        except (OSError, msgspec.DecodeError):
            raise StorageFailed(SERVER_DIED) from None
        if reply.error:
            raise from_code(reply.error.code, reply.error.message)
        if reply.answer is None:
            raise DSecError("the layer server is of another release; restart it with `dsec down`")
        return reply.answer


def _failure(reader: Reader, status: Status | None) -> str:
    if status is None or status.generation != reader.generation:
        return SERVER_DIED
    failures = [status.failed_agents.get(reader.agent_pid)]
    failures += map(status.failed_layers.get, reader.layers if status.failed_layers else ())
    return next((each.reason for each in failures if each and each.at >= reader.since), "")
