"""Whether the node has room for another sandbox that reserves nothing, judged by real use."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from dsec import machine
from dsec.dsecslurmd.admission import Demand
from dsec.qos.pool import Pool
from dsec.units import MIB

MEMORY_IS_SHORT = "memory is short"

_INTERVAL_S = 0.5
# During a burst, measurements are at most this old.
_FRESH_S = 0.05
_CALM_STARTS = 4
# What the kernel holds for a sandbox: its namespaces, mounts and cgroups.
_SANDBOX_OVERHEAD_BYTES = MIB
# Of the machine's memory, what sandboxes never get. It is the daemons' and the host's.
_HEADROOM_SHARE = 0.05
# Past this share of the node's memory, what is there needs the rest to grow.
_FULL_SHARE = 0.9
# Past this one, idle sandboxes give theirs back.
_TIGHT_SHARE = 0.8
# So that a task as large as the node meets its own limit before the pool's.
_POOL_SLACK_BYTES = 64 * MIB
# The CPUs are overrun when sandboxes keep them this busy, with this many threads ready for each.
_BUSY_SHARE = 0.9
_OVERRUN_THREADS = 4

log = logging.getLogger(__name__)


class _Counters(NamedTuple):
    at: float
    cpu_s: float
    shortages: int
    oom_kills: int

    @classmethod
    def of(cls, pool: Pool) -> "_Counters":
        return cls(time.monotonic(), pool.cpu_seconds(), pool.shortages(), machine.oom_kill_count())


class Pressure:
    def __init__(self, pool: Pool, capacity: Demand) -> None:
        self._pool = pool
        self._capacity = capacity
        self._machine_bytes = machine.usable_memory_bytes()
        self._cpus = min(capacity.cpu_millis, machine.usable_cpu_millis()) / 1000
        self._measured_at, self._measured_count = 0.0, 0
        self._host_is_short = self._is_overrun = False
        self._shared_bytes = 0
        self._limit_bytes = 0
        self._counters = _Counters.of(pool)

    def shared_memory_bytes(self, shared_count: int) -> int:
        if not shared_count:
            return 0
        self._measure(shared_count)
        return self._shared_bytes + shared_count * _SANDBOX_OVERHEAD_BYTES

    def reason(self, shared_count: int, reserved_bytes: int) -> str:
        """Empty if there is room."""
        self._measure(shared_count)
        used_bytes = self.shared_memory_bytes(shared_count) + reserved_bytes
        if self._host_is_short or used_bytes > _FULL_SHARE * self._capacity.memory_bytes:
            return MEMORY_IS_SHORT
        return "the CPUs are overrun" if self._is_overrun else ""

    def is_tight(self) -> bool:
        """Whether the kernel may soon have to kill."""
        return (
            self._pool.held_memory_bytes() > _TIGHT_SHARE * self._capacity.memory_bytes
            or machine.available_memory_bytes() < 2 * _HEADROOM_SHARE * self._machine_bytes
        )

    def _measure(self, shared_count: int) -> None:
        # A lone start on a node that has much room need not wait for a measurement.
        is_calm = (
            shared_count < self._measured_count + _CALM_STARTS
            and self._shared_bytes < self._capacity.memory_bytes / 2
            and not self._host_is_short
        )
        if (now := time.monotonic()) - self._measured_at > (_INTERVAL_S if is_calm else _FRESH_S):
            self._measured_at, self._measured_count = now, shared_count
            with suppress(OSError):  # Out of descriptors, the last figures are the best there are.
                self._shared_bytes = self._pool.shared_memory_bytes()
                headroom_bytes = _HEADROOM_SHARE * self._machine_bytes
                self._host_is_short = machine.available_memory_bytes() < headroom_bytes

    async def watch(
        self,
        sandbox_count: Callable[[], int],
        on_round: Callable[[], None],
        on_kills: Callable[[], None],
    ) -> None:
        while True:
            await self._limit_pool(sandbox_count())
            try:
                before = self._counters
                now = self._counters = _Counters.of(self._pool)
                is_busy = now.cpu_s - before.cpu_s > _BUSY_SHARE * self._cpus * (now.at - before.at)
                self._is_overrun = (
                    is_busy and machine.ready_threads() > _OVERRUN_THREADS * self._cpus
                )
                if now.shortages != before.shortages:
                    log.warning("the sandboxes together ran out of memory")
                # Whose limit a kill was for can be told only while it is fresh.
                if (now.shortages, now.oom_kills) != (before.shortages, before.oom_kills):
                    on_kills()
                on_round()
            except OSError as error:
                log.warning("can't measure the node: %s", error)
            await asyncio.sleep(_INTERVAL_S)

    async def _limit_pool(self, sandbox_count: int) -> None:
        """If sandboxes grow past this together, the kernel kills in one and spares the host."""
        # In steps, so that the limit is seldom rewritten.
        overhead_bytes = sandbox_count // 32 * 32 * _SANDBOX_OVERHEAD_BYTES + _POOL_SLACK_BYTES
        most_bytes = int((1 - _HEADROOM_SHARE) * self._machine_bytes)
        limit_bytes = min(self._capacity.memory_bytes + overhead_bytes, most_bytes)
        if limit_bytes != self._limit_bytes:
            self._limit_bytes = limit_bytes
            await asyncio.to_thread(self._pool.limit_memory, limit_bytes)
