"""One round: the same mix of work each time, maybe with a restart in it, and then rest."""

import asyncio
import math
import os
import shutil
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from random import Random

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.timing import STEP_TIMEOUT_S
from benchmarks.soak import batch, calls, interactive, snapshots
from benchmarks.soak.piece import PASSING, Piece
from benchmarks.soak.restarts import DAEMONS, NODE, Restart, live_pid, restart
from benchmarks.soak.tally import Tally
from dsec import api
from dsec.errors import DSecError, Unavailable
from libdsec import DSecClient
from libdsec.sandbox.channel import TICKET_WAIT_S
from libdsec.transport.asynchronous import AsyncConnection

Work = Callable[[Piece], Awaitable[object]]
UNCHECKED = "nothing, since a restart outlasted the client's patience"
# For the last sandbox to go, and then for the spare that the node keeps a few seconds.
_REST_PATIENCE_S, _SPARE_PATIENCE_S = 120, 10
_POLL_S = 0.1


class Rounds:
    def __init__(
        self,
        cluster: Cluster,
        client: DSecClient,
        controller: AsyncConnection,
        tally: Tally,
        seed: int,
    ) -> None:
        self._cluster = cluster
        self._client = client
        self._controller = controller
        self._tally = tally
        self._seed = seed
        self._mix: list[Work] = []
        # The sandboxes that are there at rest.
        self._staying: set[str] = set()
        self._outage_began = math.inf
        self._outage_s = 0.0
        self._was_cut_off = False

    async def prepare(self, load: int) -> None:
        base = await snapshots.pack_base(self._piece("base"))
        residents = await interactive.settle_residents(self._piece("residents"), snapshots.BASE)
        kinds = [batch.sealed_array, batch.warm_array, batch.witnessed_array, batch.host_chain]
        kinds += [batch.cut_short, interactive.episodes, interactive.episodes, calls.calls]
        self._mix = [*kinds, partial(snapshots.lineage, base)] * load
        self._mix += [resident.visit for resident in residents]
        ids = {resident.sandbox.id for resident in residents}
        self._staying = {name for name in self._sandboxes() if name.partition("_")[0] in ids}

    async def work(self, number: int, spread_s: float, restarts: list[Restart]) -> None:
        """The pieces begin within `spread_s`, and the restart comes just after one of them has."""
        random = Random(f"{self._seed} {number}")
        delays_s = [random.uniform(0, spread_s) for _ in self._mix]
        self._outage_s = 0
        async with asyncio.TaskGroup() as tasks:
            for place, (work, delay_s) in enumerate(zip(self._mix, delays_s, strict=True)):
                tasks.create_task(self._perform(work, f"round{number}-{place}", delay_s))
            if restarts:
                await asyncio.sleep(random.choice(delays_s) + random.uniform(0, 0.5))
                self._outage_began = time.monotonic()
                await asyncio.to_thread(restart, self._cluster, restarts)
                self._outage_s, self._outage_began = self._longest_outage_s(), math.inf

    async def rest(self) -> None:
        """Wait until only the residents are left, so that all samples are of the same state."""
        for daemon in DAEMONS:
            live_pid(self._cluster, daemon)
        if self._was_cut_off:  # Then a piece has not stopped what it started.
            self._was_cut_off = False
            await self._controller.call(api.STEER, api.Steering(action="cancel", names=(PASSING,)))
        await _wait(lambda: self._sandboxes() <= self._staying, _REST_PATIENCE_S)
        for name in self._sandboxes() - self._staying:
            self._tally.fault("wrong", f"sandbox {name} has not gone in {_REST_PATIENCE_S} s")
            self._staying.add(name)
        await _wait(lambda: not self._cluster.home.node(NODE).spare.exists(), _SPARE_PATIENCE_S)
        queue = await self._controller.call(api.QUEUE, api.TaskFilter(names=(PASSING,)))
        self._tally.check("listings", "the queue at rest", [], queue)

    async def _perform(self, work: Work, name: str, delay_s: float) -> None:
        await asyncio.sleep(delay_s)
        piece = self._piece(name)
        try:
            async with asyncio.timeout(STEP_TIMEOUT_S):
                await work(piece)
        except* (DSecError, OSError) as errors:
            if errors.split(Unavailable)[1] is None and self._longest_outage_s() > TICKET_WAIT_S:
                self._tally.checked[UNCHECKED] += 1
            else:
                title = getattr(work, "func", work).__name__
                self._tally.fault("lost", f"{name}, {title}: {errors.exceptions[0]!r}")
            self._was_cut_off = True
        finally:
            shutil.rmtree(piece.folder)

    def _longest_outage_s(self) -> float:
        return max(self._outage_s, time.monotonic() - self._outage_began)

    def _piece(self, name: str) -> Piece:
        (folder := self._cluster.workdir / name).mkdir()
        return Piece(
            name=name,
            random=Random(f"{self._seed} {name}"),
            client=self._client,
            controller=self._controller,
            tally=self._tally,
            folder=folder,
        )

    def _sandboxes(self) -> set[str]:
        return set(os.listdir(self._cluster.home.node(NODE).sandboxes))


async def _wait(condition: Callable[[], bool], patience_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(patience_s):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)
