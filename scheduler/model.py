"""Jobs, nodes and attempts, as far as scheduling needs to know them."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from dsec.ids import AttemptId
from dsec.indices import IndexSet
from dsec.link import Offer
from dsec.states import State

# The lowest goes first: the nice value, then the job's id, which is its age.
Rank = tuple[int, int]


class Lane(NamedTuple):
    """The room for which a job queues."""

    nodes: frozenset[str]
    shared: bool


class Needs(NamedTuple):
    """What one task asks of a node."""

    cpu_millis: int
    memory_bytes: int
    backend: str = "container"
    nodelist: frozenset[str] = frozenset()
    exclude: frozenset[str] = frozenset()
    # The user as whom it touches the host's files, if it does.
    host_uid: int | None = None
    # It reserves nothing: its CPUs and memory are limits.
    shared: bool = False

    def allows(self, name: str, offer: Offer) -> bool:
        """Whether the node would do, were it large enough."""
        return (
            self.backend in offer.backends
            and (not self.nodelist or name in self.nodelist)
            and name not in self.exclude
            and (self.host_uid is None or offer.only_uid in (None, self.host_uid))
        )

    def capacity(self, offer: Offer) -> tuple[int, int]:
        """What the CPUs and the memory of tasks of this kind may add up to on the node."""
        if not self.shared:
            return offer.cpu_millis, offer.memory_bytes
        return (
            int(offer.cpu_millis * offer.cpu_overcommit),
            int(offer.memory_bytes * offer.memory_overcommit),
        )

    def fits(self, offer: Offer) -> bool:
        cpu_millis, memory_bytes = self.capacity(offer)
        return self.cpu_millis <= cpu_millis and self.memory_bytes <= memory_bytes


class PerTask:
    """A number for each task of a job, in 12 bytes a task."""

    __slots__ = ("_indices", "_values")

    def __init__(self, indices: IndexSet, values: Iterable[int]) -> None:
        self._indices = array("I", indices)
        self._values = array("q", values)

    def __getitem__(self, index: int) -> int:
        return self._values[bisect_left(self._indices, index)]


class Tries(NamedTuple):
    """A task's attempts that are over, and how many count against each of its allowances."""

    attempts: int = 0
    failures: int = 0
    losses: int = 0


NO_TRIES = Tries()


class Purpose(StrEnum):
    """Why an attempt is being stopped."""

    CANCEL = "cancel"
    # Its owner is done with an interactive task, which is how such a task completes.
    FINISH = "finish"
    REQUEUE = "requeue"
    # The platform wants the room. The task runs again if its job allows that.
    EVICT = "evict"


@dataclass(slots=True, eq=False, kw_only=True)
class Job:
    """Each unfinished task is in exactly one of `ready`, `held`, `importing` and `placed`."""

    id: int
    needs: Needs
    # These override `needs`.
    task_cpu_millis: PerTask | None = None
    task_memory_bytes: PerTask | None = None
    nice: int = 0
    throttle: int = 0
    retries: int = 0
    requeue: bool = True
    # A client talks to its tasks, so one that has started never runs again.
    runs_once: bool = False
    # Its tasks do nothing until a client sees them RUNNING. Implies `runs_once`.
    interactive: bool = False

    ready: IndexSet = field(default_factory=IndexSet)
    held: IndexSet = field(default_factory=IndexSet)
    importing: IndexSet = field(default_factory=IndexSet)
    # Those whose stack is not built: all that are importing, and some that are held.
    unbuilt: IndexSet = field(default_factory=IndexSet)
    placed: dict[int, "Attempt"] = field(default_factory=dict)
    # Only for unfinished tasks that have had an attempt.
    tries: dict[int, Tries] = field(default_factory=dict)

    # None while it has nothing that may start.
    lane: Lane | None = None
    # How many of its latest tasks in a row were short, and about how long those took.
    short_streak: int = 0
    task_s: float = 0.0

    @property
    def rank(self) -> Rank:
        return self.nice, self.id

    @property
    def unfinished(self) -> int:
        return len(self.ready) + len(self.held) + len(self.importing) + len(self.placed)

    @property
    def waiting(self) -> IndexSet:
        return self.ready | self.held | self.importing

    def waits(self, index: int) -> bool:
        return index in self.ready or index in self.held or index in self.importing

    @property
    def throttled(self) -> bool:
        return 0 < self.throttle <= len(self.placed)

    def needs_of(self, index: int) -> Needs:
        needs = self.needs
        if self.task_cpu_millis:
            needs = needs._replace(cpu_millis=self.task_cpu_millis[index])
        if self.task_memory_bytes:
            needs = needs._replace(memory_bytes=self.task_memory_bytes[index])
        return needs


@dataclass(slots=True, eq=False, kw_only=True)
class Attempt:
    """The current attempt at a task, from its placement to its end."""

    id: AttemptId
    job: Job
    node: "Node"
    # The node's, at the time of placement.
    incarnation: str
    needs: Needs
    # It is expected to end soon, so others may be placed behind it.
    short: bool = False
    # It was placed beyond the node's free room.
    ahead: bool = False
    # If the task has to wait again, it is held.
    held: bool = False
    started_at: float | None = None
    # Its start is not yet on disk. A crash now could run the task again, so nobody may see it.
    start_unrecorded: bool = False
    stopping: Purpose | None = None

    @property
    def state(self) -> State:
        if self.started_at is not None and not self.start_unrecorded:
            return State.RUNNING
        return State.PENDING if self.ahead else State.CONFIGURING


@dataclass(slots=True)
class Usage:
    cpu_millis: int = 0
    memory_bytes: int = 0

    def add(self, needs: Needs, times: int = 1) -> None:
        self.cpu_millis += times * needs.cpu_millis
        self.memory_bytes += times * needs.memory_bytes


@dataclass(slots=True, eq=False, kw_only=True)
class Node:
    name: str
    offer: Offer
    incarnation: str = ""
    connected: bool = False
    drained: bool = False
    # The node's own word on why it takes no task.
    problem: str = ""
    # Its word on why it takes no task that reserves nothing, and on what such tasks use.
    pressure: str = ""
    shared_memory_bytes: int = 0
    # It has refused such a task since its last heartbeat.
    refusing: bool = False

    attempts: dict[AttemptId, Attempt] = field(default_factory=dict)
    # By the attempts that reserve, and by the short ones among them.
    used: Usage = field(default_factory=Usage)
    used_short: Usage = field(default_factory=Usage)
    # The limits of the other attempts, and how many of those have yet to start.
    shared: Usage = field(default_factory=Usage)
    shared_starting: int = 0
    # The worst rank placed ahead here since the last recall.
    ahead_rank: Rank | None = None

    @property
    def usable(self) -> bool:
        return self.connected and not self.drained and not self.problem

    @property
    def reservable_memory_bytes(self) -> int:
        """The last heartbeat no longer counts once the tasks that it spoke of have all ended."""
        taken_bytes = self.shared_memory_bytes if self.shared.memory_bytes else 0
        return self.offer.memory_bytes - taken_bytes

    @property
    def has_backlog(self) -> bool:
        """Some of its attempts wait there for room."""
        return (
            self.used.cpu_millis > self.offer.cpu_millis
            or self.used.memory_bytes > self.offer.memory_bytes
        )
