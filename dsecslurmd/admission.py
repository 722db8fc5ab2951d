"""Which attempts may start or wake now. It does no I/O and reads no clock."""

from collections import Counter
from typing import NamedTuple

from dsec.ids import AttemptId

GresCounts = tuple[tuple[str, int], ...]


class Demand(NamedTuple):
    """What is reserved, then the limits that may be overcommitted."""

    cpu_millis: int
    memory_bytes: int
    shared_cpu_millis: int = 0
    shared_memory_bytes: int = 0
    gres: GresCounts = ()


def count_gres(gres: dict[str, int]) -> GresCounts:
    """Each NAME:TYPE also counts under its NAME, since a request for that takes any type."""
    counts: Counter[str] = Counter()
    for key, count in gres.items():
        counts.update(dict.fromkeys({key, key.partition(":")[0]}, count))
    return tuple(counts.items())


class Admission:
    """Attempts start in the order that they came, as room frees.

    Those that reserve CPUs wait in one line and the rest in another. Any that wake go first.
    """

    def __init__(self, capacity: Demand) -> None:
        self._capacity = capacity
        self._cpu_millis, self._memory_bytes = capacity.cpu_millis, capacity.memory_bytes
        self._shared_cpu_millis = capacity.shared_cpu_millis
        self._shared_memory_bytes = capacity.shared_memory_bytes
        self._gres = Counter(dict(capacity.gres))
        self._holding: dict[AttemptId, Demand] = {}
        # How many of those reserve no memory.
        self.shared_count = 0
        self._reserving: dict[AttemptId, tuple[Demand, float]] = {}
        self._sharing: dict[AttemptId, tuple[Demand, float]] = {}
        # What each needs to run again.
        self._paused: dict[AttemptId, Demand] = {}
        self._waking: dict[AttemptId, None] = {}

    @property
    def holding_count(self) -> int:
        return len(self._holding)

    @property
    def held_memory_bytes(self) -> int:
        return self._capacity.memory_bytes - self._memory_bytes

    @property
    def has_shared_waiting(self) -> bool:
        return bool(self._sharing)

    @property
    def next_deadline(self) -> float | None:
        lines = (self._reserving, self._sharing)
        return min((next(iter(line.values()))[1] for line in lines if line), default=None)

    def enqueue(self, attempt: AttemptId, demand: Demand, deadline: float) -> None:
        (self._reserving if demand.cpu_millis else self._sharing)[attempt] = (demand, deadline)

    def withdraw(self, attempt: AttemptId) -> None:
        del (self._reserving if attempt in self._reserving else self._sharing)[attempt]

    def overdue(self, now: float) -> list[AttemptId]:
        late = []
        for line in (self._reserving, self._sharing):
            for attempt, (_, deadline) in line.items():
                if deadline > now:
                    break
                late.append(attempt)
        return late

    def admit_next(self, taken_memory_bytes: int = 0) -> AttemptId | None:
        """Of those that reserve CPUs. `taken_memory_bytes` is in use without a reservation."""
        return None if self._waking else self._admit_from(self._reserving, taken_memory_bytes)

    def admit_next_shared(self) -> AttemptId | None:
        return self._admit_from(self._sharing, 0)

    def _admit_from(
        self, line: dict[AttemptId, tuple[Demand, float]], taken_memory_bytes: int
    ) -> AttemptId | None:
        for attempt, (demand, _) in line.items():
            if not self._fits(demand, taken_memory_bytes):
                break
            del line[attempt]
            self.hold(attempt, demand)
            return attempt
        return None

    def _fits(self, demand: Demand, taken_memory_bytes: int) -> bool:
        """Room may be below zero, which holds up only those that need some."""
        return (
            demand.cpu_millis <= max(self._cpu_millis, 0)
            and demand.memory_bytes <= max(self._memory_bytes - taken_memory_bytes, 0)
            and demand.shared_cpu_millis <= max(self._shared_cpu_millis, 0)
            and demand.shared_memory_bytes <= max(self._shared_memory_bytes, 0)
            and all(count <= self._gres[name] for name, count in demand.gres)
        )

    def hold(self, attempt: AttemptId, demand: Demand) -> None:
        """Count a sandbox that runs, whether or not there is room for it."""
        if before := self._holding.get(attempt):
            self._take(before, -1)
        self._holding[attempt] = demand
        self._take(demand, 1)

    def release(self, attempt: AttemptId) -> bool:
        """Whether it still held anything."""
        if demand := self._holding.pop(attempt, None):
            self._take(demand, -1)
            self._paused.pop(attempt, None)
            self._waking.pop(attempt, None)
        return demand is not None

    def _take(self, demand: Demand, times: int) -> None:
        self._cpu_millis -= times * demand.cpu_millis
        self._memory_bytes -= times * demand.memory_bytes
        self._shared_cpu_millis -= times * demand.shared_cpu_millis
        self._shared_memory_bytes -= times * demand.shared_memory_bytes
        self.shared_count += 0 if demand.memory_bytes else times
        for name, count in demand.gres:
            self._gres[name] -= times * count

    def pause(self, attempt: AttemptId, preempted: bool) -> None:
        """It gives up its CPUs, and if preempted its part of the overcommitted memory."""
        if attempt in self._holding:
            demand = self._paused.setdefault(attempt, self._holding[attempt])
            self._waking.pop(attempt, None)
            memory_bytes = 0 if preempted else demand.shared_memory_bytes
            self.hold(attempt, Demand(0, demand.memory_bytes, 0, memory_bytes, demand.gres))

    def wake(self, attempt: AttemptId) -> bool:
        """Whether it has its CPUs. If not, it waits for `wake_next`."""
        demand = self._paused.get(attempt)
        if demand and demand.cpu_millis:
            self._waking[attempt] = None
            if next(iter(self._waking)) != attempt or demand.cpu_millis > self._cpu_millis:
                return False
            del self._waking[attempt]
        if demand:
            self.hold(attempt, self._paused.pop(attempt))
        return True

    def wake_next(self) -> AttemptId | None:
        first = next(iter(self._waking), None)
        return first if first and self.wake(first) else None
