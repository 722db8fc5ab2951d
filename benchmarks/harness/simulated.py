"""A SIMULATED node. It speaks the real link to a real controller, and runs no sandbox.

Whatever it is told to start has started at once, and whatever it is told to stop has ended.
"""

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import aiohttp
import msgspec

from dsec import __version__, link
from dsec.ids import AttemptId
from dsec.states import State
from dsec.units import GIB

# As a real node cuts its frames.
_REPORTS_PER_FRAME = 48
_REDIAL_S = 0.5
_OFFER = link.Offer(
    cpu_millis=192_000,
    memory_bytes=1536 * GIB,
    backends=("container",),
    features=("simulated",),
    cpu_overcommit=64,
    memory_overcommit=8,
)

_decode = msgspec.msgpack.Decoder(link.Orders).decode


class SimulatedNode:
    def __init__(self, name: str) -> None:
        self.name = name
        # The latest word on each attempt that it has not been told to forget.
        self.attempts: dict[AttemptId, link.Started | link.Ended] = {}
        self.start_count = 0
        # The epoch of the latest controller to have heard all that it has.
        self.caught_up_in = 0
        self._cluster_id = ""

    async def run(self, sockets: Sequence[Path]) -> None:
        """Stay linked to whichever of these controllers serves."""
        for path in cycle(sockets):
            with suppress(aiohttp.ClientError, OSError):
                async with (
                    aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(path))) as session,
                    session.ws_connect(f"http://controller{link.PATH}", max_msg_size=0) as socket,
                ):
                    await self._converse(socket)
            await asyncio.sleep(_REDIAL_S)

    async def _converse(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        hello = link.Hello(
            version=link.VERSION,
            release=f"{__version__}+simulated",
            name=self.name,
            pid=os.getpid(),
            cluster_id=self._cluster_id,
            incarnation="simulated",
            offer=_OFFER,
            unix_url="unix:///simulated",
            attempts=tuple(self.attempts),
        )
        await socket.send_bytes(msgspec.msgpack.encode(hello))
        beating = None
        try:
            async for message in socket:
                if message.type is not aiohttp.WSMsgType.BINARY:
                    return
                frame = _decode(message.data)
                reports: list[link.Report] = []
                for order in frame.orders:
                    reports += self._obey(order, frame.epoch)
                await _send(socket, reports)
                if isinstance(welcome := frame.orders[0], link.Welcome):
                    beating = asyncio.create_task(_beat(socket, welcome.heartbeat_s))
        finally:
            if beating:
                beating.cancel()

    def _obey(self, order: link.Order, epoch: int) -> list[link.Report]:
        match order:
            case link.Start(attempt=attempt) if attempt not in self.attempts:
                self.start_count += 1
                self.attempts[attempt] = link.Started(attempt=attempt, at=time.time())
                return [self.attempts[attempt]]
            case link.Stop(attempt=attempt):
                if isinstance(started := self.attempts.get(attempt), link.Started):
                    outcome = link.Outcome(
                        state=State.CANCELLED,
                        started_at=started.at,
                        ended_at=time.time(),
                        cpu_seconds=0,
                        max_memory_bytes=0,
                    )
                    self.attempts[attempt] = link.Ended(attempt=attempt, outcome=outcome)
                    return [self.attempts[attempt]]
            case link.Forget(attempt=attempt):
                self.attempts.pop(attempt, None)
            case link.Welcome(cluster_id=cluster_id):
                self._cluster_id = cluster_id
                return [*self.attempts.values(), link.Heartbeat(load=0)]
            case link.Pong():
                self.caught_up_in = epoch
            case link.Rejected(reason=reason):
                raise RuntimeError(f"the controller rejects {self.name}: {reason}")
        return []


async def _send(socket: aiohttp.ClientWebSocketResponse, reports: list[link.Report]) -> None:
    for start in range(0, len(reports), _REPORTS_PER_FRAME):
        await socket.send_bytes(msgspec.msgpack.encode(reports[start : start + _REPORTS_PER_FRAME]))


async def _beat(socket: aiohttp.ClientWebSocketResponse, interval_s: float) -> None:
    with suppress(ConnectionError):
        while True:
            await asyncio.sleep(interval_s)
            await _send(socket, [link.Heartbeat(load=0)])
