"""Which attempts may start now. It does no I/O and reads no clock."""

from typing import NamedTuple

from dsec.ids import AttemptId


class Demand(NamedTuple):
    cpu_millis: int
    memory_bytes: int


class Admission:
    """Attempts start in the order that they came, as room frees."""

    def __init__(self, capacity: Demand) -> None:
        self._capacity = capacity
        self._free_cpu_millis, self._free_memory_bytes = capacity
        self._holding: dict[AttemptId, Demand] = {}
        self._waiting: dict[AttemptId, tuple[Demand, float]] = {}

    @property
    def holding_count(self) -> int:
        return len(self._holding)

    @property
    def held_memory_bytes(self) -> int:
        return self._capacity.memory_bytes - self._free_memory_bytes

    @property
    def next_deadline(self) -> float | None:
        return next(iter(self._waiting.values()))[1] if self._waiting else None

    def enqueue(self, attempt: AttemptId, demand: Demand, deadline: float) -> None:
        self._waiting[attempt] = (demand, deadline)

    def withdraw(self, attempt: AttemptId) -> None:
        del self._waiting[attempt]

    def overdue(self, now: float) -> list[AttemptId]:
        late = []
        for attempt, (_, deadline) in self._waiting.items():
            if deadline > now:
                break
            late.append(attempt)
        return late

    def admit_next(self, taken_memory_bytes: int = 0) -> AttemptId | None:
        """`taken_memory_bytes` is in use by sandboxes that are not counted here."""
        for attempt, (demand, _) in self._waiting.items():
            if (
                demand.cpu_millis > self._free_cpu_millis
                or demand.memory_bytes > self._free_memory_bytes - taken_memory_bytes
            ):
                break
            self.withdraw(attempt)
            self.hold(attempt, demand)
            return attempt
        return None

    def hold(self, attempt: AttemptId, demand: Demand) -> None:
        """Count a sandbox that runs, whether or not there is room for it."""
        self._holding[attempt] = demand
        self._free_cpu_millis -= demand.cpu_millis
        self._free_memory_bytes -= demand.memory_bytes

    def release(self, attempt: AttemptId) -> None:
        if demand := self._holding.pop(attempt, None):
            self._free_cpu_millis += demand.cpu_millis
            self._free_memory_bytes += demand.memory_bytes
