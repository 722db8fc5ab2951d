"""Whether the node has room for another sandbox that reserves nothing, judged by real use."""

import asyncio
import time
from collections.abc import Callable

from dsec.dsecslurmd.admission import Demand
from dsec.qos import machine
from dsec.qos.pool import Pool
from dsec.units import MIB

_INTERVAL_S = 1
# During a burst, measurements are at most this old.
_FRESH_S = 0.05
# An idle sandbox's agent, namespaces and mounts, which its own cgroup does not count.
_SANDBOX_OVERHEAD_BYTES = MIB
# Of the machine's memory, what sandboxes never get. It is the daemons' and the host's.
_HEADROOM_SHARE = 0.05
# Past this share of the node's memory, what is there needs the rest to grow.
_FULL_SHARE = 0.9
# So that a task as large as the node meets its own limit before the pool's.
_POOL_SLACK_BYTES = 64 * MIB
# The CPUs are overrun when sandboxes keep them this busy, with this many threads ready for each.
_BUSY_SHARE = 0.9
_OVERRUN_THREADS = 4


class Pressure:
    def __init__(self, pool: Pool, capacity: Demand) -> None:
        self._pool = pool
        self._capacity = capacity
        self._machine_bytes = machine.usable_memory_bytes()
        self._cpus = min(capacity.cpu_millis, machine.usable_cpu_millis()) / 1000
        self._measured_at = 0.0
        self._host_is_short = self._is_overrun = False
        self._shared_bytes = 0
        self._limit_bytes = 0

    def shared_memory_bytes(self, shared_count: int) -> int:
        if not shared_count:
            return 0
        self._measure()
        return self._shared_bytes + shared_count * _SANDBOX_OVERHEAD_BYTES

    def reason(self, shared_count: int, reserved_bytes: int) -> str:
        """Empty if there is room."""
        self._measure()
        used_bytes = self.shared_memory_bytes(shared_count) + reserved_bytes
        if self._host_is_short or used_bytes > _FULL_SHARE * self._capacity.memory_bytes:
            return "memory is short"
        return "the CPUs are overrun" if self._is_overrun else ""

    def _measure(self) -> None:
        if (now := time.monotonic()) - self._measured_at > _FRESH_S:
            self._measured_at = now
            self._shared_bytes = self._pool.shared_memory_bytes()
            headroom_bytes = _HEADROOM_SHARE * self._machine_bytes
            self._host_is_short = machine.available_memory_bytes() < headroom_bytes

    async def limit_pool(self, sandbox_count: int) -> None:
        """If sandboxes grow past this together, the kernel kills in one and spares the host."""
        # In steps, so that the limit is seldom rewritten.
        overhead_bytes = (sandbox_count // 64 + 1) * 64 * _SANDBOX_OVERHEAD_BYTES
        spare_bytes = int((1 - _HEADROOM_SHARE) * self._machine_bytes) - overhead_bytes
        limit_bytes = min(self._capacity.memory_bytes + _POOL_SLACK_BYTES, spare_bytes)
        if limit_bytes != self._limit_bytes:
            self._limit_bytes = limit_bytes
            await asyncio.to_thread(self._pool.limit_memory, limit_bytes)

    async def watch(
        self,
        sandbox_count: Callable[[], int],
        on_round: Callable[[], None],
        on_shortage: Callable[[], None],
    ) -> None:
        shortages, cpu_s, since = self._pool.shortages(), self._pool.cpu_seconds(), time.monotonic()
        while True:
            await self.limit_pool(sandbox_count())
            await asyncio.sleep(_INTERVAL_S)
            before = shortages, cpu_s, since
            shortages, cpu_s, since = (
                self._pool.shortages(),
                self._pool.cpu_seconds(),
                time.monotonic(),
            )
            is_busy = cpu_s - before[1] > _BUSY_SHARE * self._cpus * (since - before[2])
            self._is_overrun = is_busy and machine.ready_threads() > _OVERRUN_THREADS * self._cpus
            if shortages != before[0]:
                on_shortage()
            on_round()
