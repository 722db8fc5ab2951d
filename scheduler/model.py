"""Jobs, nodes and attempts, as far as scheduling needs to know them."""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Literal, NamedTuple

from dsec import constraints
from dsec.ids import AttemptId
from dsec.indices import IndexSet
from dsec.link import Offer, PauseCause
from dsec.scheduler.layers import NO_MARKS, Marks, StackLayers
from dsec.spec import Dependencies
from dsec.states import State

if TYPE_CHECKING:
    from dsec.scheduler.accounts import Account
    from dsec.scheduler.backfill import Plan
    from dsec.scheduler.gates import Gate
    from dsec.scheduler.lanes import Queue
    from dsec.scheduler.room import Room

_NO_DEPENDENCIES = Dependencies()
WHOLE_GPU = 1000


class Needs(NamedTuple):
    """What one task asks of a node."""

    cpu_millis: int
    memory_bytes: int
    backend: str = "container"
    nodelist: frozenset[str] = frozenset()
    exclude: frozenset[str] = frozenset()
    # The user as whom it touches the host's files, if it does.
    host_uid: int | None = None
    # Its memory is a limit, not a reservation. So are its CPUs, unless it is latency sensitive.
    shared: bool = False
    latency_sensitive: bool = False
    # Those of all its partitions. None is every node.
    partition_nodes: frozenset[str] | None = None
    constraint: str = ""
    # How many, by NAME or NAME:TYPE.
    gres: tuple[tuple[str, int], ...] = ()
    # How much it takes of each of its GPUs.
    gpu_millis: int = WHOLE_GPU

    @property
    def reserves_cpus(self) -> bool:
        return self.latency_sensitive or not self.shared

    def allows(self, name: str, offer: Offer) -> bool:
        """Whether the node would do, were it large enough."""
        return (
            self.backend in offer.backends
            and (not self.nodelist or name in self.nodelist)
            and name not in self.exclude
            and (self.host_uid is None or offer.has_host_files)
            and (self.host_uid is None or offer.only_uid in (None, self.host_uid))
            and (self.partition_nodes is None or name in self.partition_nodes)
            and (not self.latency_sensitive or bool(offer.latency_classes))
            and constraints.matches(self.constraint, offer.features)
        )

    def capacity(self, offer: Offer) -> tuple[int, int]:
        """What the CPUs and the memory of tasks of this kind may add up to on the node."""
        return (
            int(offer.cpu_millis * (1 if self.reserves_cpus else offer.cpu_overcommit)),
            int(offer.memory_bytes * (offer.memory_overcommit if self.shared else 1)),
        )

    def fits(self, offer: Offer) -> bool:
        cpu_millis, memory_bytes = self.capacity(offer)
        if self.cpu_millis > cpu_millis or self.memory_bytes > memory_bytes:
            return False
        return not self.gres or count_gres(self.gres) <= count_gres(offer.gres.items())


def count_gres(gres: Iterable[tuple[str, int]]) -> Counter[str]:
    """One of a type counts for its plain name too, so a request for that takes any type."""
    counts: Counter[str] = Counter()
    for name, count in gres:
        counts.update(dict.fromkeys((name, name.partition(":")[0]), count))
    return counts


class PerTask:
    """A number for each task of a job, in 12 bytes a task."""

    __slots__ = ("_indices", "_values")

    def __init__(self, indices: IndexSet, values: Iterable[int]) -> None:
        self._indices = array("I", indices)
        self._values = array("q", values)

    def __getitem__(self, index: int) -> int:
        return self._values[bisect_left(self._indices, index)]


class Group(NamedTuple):
    indices: range
    # How many of its members need what.
    members: Counter[Needs]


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
    # A higher QoS wants it, with the same outcome.
    PREEMPT = "preempt"
    # Its group could not start as a whole: it tries again, or it has failed.
    REGROUP = "regroup"
    DISBAND = "disband"


@dataclass(slots=True, eq=False, kw_only=True)
class Job:
    """Each unfinished task is in just one of `placed`, `held`, `importing`, `blocked`, `ready`."""

    id: int
    # All its tasks, ended or not.
    indices: IndexSet = field(default_factory=IndexSet)
    is_array: bool = False
    user: str = ""
    project: str = "default"
    name: str = ""
    qos: str = ""
    submitted_at: float = 0
    begin_at: float = 0
    dependencies: Dependencies = _NO_DEPENDENCIES
    needs: Needs
    # Zero is none.
    time_limit_s: int = 0
    # These override the two above.
    task_time_limit_s: PerTask | None = None
    task_cpu_millis: PerTask | None = None
    task_memory_bytes: PerTask | None = None
    # None where all have the stack 0.
    task_stack_number: PerTask | None = None
    # None until one of its stacks is known to have any.
    layers: StackLayers | None = None
    nice: int = 0
    throttle: int = 0
    retries: int = 0
    requeue: bool = True
    # A client talks to its tasks, so one that has started never runs again.
    runs_once: bool = False
    # Its tasks do nothing until a client sees them RUNNING. Implies `runs_once`.
    interactive: bool = False
    # Each run of so many indices, from zero, starts whole or not at all. Only if interactive.
    group_size: int = 1
    # The controller's reason why it can't run as it stands, such as a partition that is gone.
    obstacle: str = ""

    ready: IndexSet = field(default_factory=IndexSet)
    held: IndexSet = field(default_factory=IndexSet)
    # Those whose hold their user can't release, placed ones too. It may name ended tasks.
    admin_held: IndexSet = field(default_factory=IndexSet)
    importing: IndexSet = field(default_factory=IndexSet)
    # By a dependency.
    blocked: IndexSet = field(default_factory=IndexSet)
    # Those whose stack is not built: all that are importing, and some that are held.
    unbuilt: IndexSet = field(default_factory=IndexSet)
    placed: dict[int, "Attempt"] = field(default_factory=dict)
    # Only for unfinished tasks that have had an attempt.
    tries: dict[int, Tries] = field(default_factory=dict)

    # Those that have ended other than COMPLETED.
    failed: IndexSet = field(default_factory=IndexSet)
    # When a task last started, or ended without a start. Infinity stands for the next pass's time.
    begun_at: float = 0

    account: "Account" = field(init=False, repr=False)
    # Its place among its user's jobs of one QoS. The lowest goes first.
    rank: tuple[float, int] = (0, 0)
    # None while it has nothing that may start.
    queue: "Queue | None" = None
    # Its begin time is yet to come.
    early: bool = False
    # Only for a job with dependencies.
    gate: "Gate | None" = None
    # The first group that is ready whole, and how many members of each placed one are up.
    next_group: Group | None = None
    members_up: Counter[int] | None = None
    # How many of its latest tasks in a row were short, and about how long those took.
    short_streak: int = 0
    task_s: float = 0.0

    @property
    def unfinished(self) -> int:
        aside = len(self.held) + len(self.importing) + len(self.blocked)
        return len(self.ready) + aside + len(self.placed)

    @property
    def waiting(self) -> IndexSet:
        return self.ready | self.held | self.importing | self.blocked

    def waits(self, index: int) -> bool:
        return any(index in tasks for tasks in self.waiting_places)

    @property
    def waiting_places(self) -> tuple[IndexSet, ...]:
        return self.ready, self.held, self.importing, self.blocked

    def take(self, indices: IndexSet) -> IndexSet:
        """Take out those of the tasks that wait, and return them."""
        taken = self.waiting & indices
        self.ready, self.held, self.importing, self.blocked = (
            tasks - indices for tasks in self.waiting_places
        )
        return taken

    def put(self, indices: IndexSet) -> None:
        """Have these tasks wait, and not be held."""
        self.importing |= indices & self.unbuilt
        indices -= self.unbuilt
        if self.gate:
            self.blocked |= indices & self.gate.unmet
            indices -= self.gate.unmet
        self.ready |= indices

    @property
    def startable(self) -> int:
        """How many tasks it would start now, given room."""
        return min(len(self.ready), self.throttle - len(self.placed) if self.throttle else 2**62)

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

    @property
    def shows_starts_early(self) -> bool:
        """A client that waits for a sandbox need not wait for a commit too."""
        return self.interactive and self.group_size == 1

    def stack_number(self, index: int) -> int:
        return self.task_stack_number[index] if self.task_stack_number else 0

    def layers_of(self, index: int) -> Marks:
        return self.layers.of(self.stack_number(index)) if self.layers else NO_MARKS

    def time_limit_of(self, index: int) -> int:
        return self.task_time_limit_s[index] if self.task_time_limit_s else self.time_limit_s


@dataclass(slots=True, eq=False, kw_only=True)
class Attempt:
    """The current attempt at a task, from its placement to its end."""

    id: AttemptId
    job: Job
    node: "Node"
    # The node's, at the time of placement.
    incarnation: str
    needs: Needs
    time_limit_s: int = 0
    placed_at: float = 0
    # It is expected to end soon, so others may be placed behind it.
    short: bool = False
    # It was placed beyond the node's free room.
    ahead: bool = False
    # If the task has to wait again, it is held.
    held: bool = False
    started_at: float | None = None
    # Its start is not yet on disk. A crash now could run the task again, so nobody may see it.
    start_unrecorded: bool = False
    # An earlier controller may have shown it running, and died before that was on disk.
    maybe_seen: bool = False
    # When it started on its node, if it is a member that waits for the rest of its group.
    up_at: float | None = None
    stopping: Purpose | None = None

    # As its node last said.
    rest: Literal["running", "waking", "paused"] = "running"
    pause_cause: PauseCause | None = None
    paused_s: float = 0
    paused_since: float = 0
    # The scheduler's order, until the node answers it.
    ordered: Literal["pause", "resume"] | None = None
    # Its node failed to pause it, so it is not chosen again.
    unpausable: bool = False
    # What it costs its user while it holds CPUs, in thousandths of a CPU.
    charge: int = 0

    @property
    def forming(self) -> bool:
        """It is a member of a group that has yet to start."""
        return self.job.group_size > 1 and self.started_at is None

    @property
    def preempted(self) -> bool:
        return self.ordered is not None or self.pause_cause == "preempted"

    @property
    def displaced(self) -> bool:
        """It has given up its room, and waits for the scheduler to give it back."""
        return self.pause_cause == "preempted" and self.rest == "paused" and not self.ordered

    @property
    def holds_cpus(self) -> bool:
        """One that is waking counts, so that nothing new starts before it."""
        return self.rest != "paused" or self.ordered == "resume"

    @property
    def state(self) -> State:
        if self.started_at is not None and not self.start_unrecorded:
            return State.RUNNING if self.rest == "running" else State.PAUSED
        return State.PENDING if self.ahead else State.CONFIGURING


@dataclass(slots=True)
class Usage:
    cpu_millis: int = 0
    memory_bytes: int = 0


@dataclass(slots=True)
class Relief:
    """An effort to end a node's pressure by preempting."""

    until: float
    rounds: int = 0
    # The node has spoken since the last round.
    heard: bool = True


@dataclass(slots=True, eq=False, kw_only=True)
class Node:
    name: str
    offer: Offer
    incarnation: str = ""
    connected: bool = False
    drained: bool = False
    # It is borrowed, and is to be given back once it is empty.
    retiring: bool = False
    # The node's own word on why it takes no task.
    problem: str = ""
    # Its word on why it takes no task that reserves nothing, and on what such tasks use.
    pressure: str = ""
    shared_memory_bytes: int = 0
    # It has refused such a task since its last heartbeat.
    refusing: bool = False
    # It has just joined, and may not yet have said which of its attempts are paused.
    catching_up: bool = False
    relief: Relief | None = None
    # Those that it holds, as it last said.
    layers: Marks = NO_MARKS

    attempts: dict[AttemptId, Attempt] = field(default_factory=dict)
    # What is reserved, and how much of that by short attempts.
    used: Usage = field(default_factory=Usage)
    used_short: Usage = field(default_factory=Usage)
    # The limits that count against its ratios.
    shared: Usage = field(default_factory=Usage)
    # How many attempts reserve no memory, and how many of those have yet to start.
    shared_count: int = 0
    shared_starting: int = 0
    gres_used: Counter[str] = field(default_factory=Counter)
    # The attempts that are being stopped or preempted.
    leaving: dict[AttemptId, Attempt] = field(default_factory=dict)
    # The attempts of a QoS that another preempts, under each pool that they draw on.
    preemptable: dict[str, dict[AttemptId, Attempt]] = field(default_factory=dict)
    # The jobs that were placed ahead here since the last recall.
    ahead_jobs: set[Job] = field(default_factory=set)
    # Worked out from this offer, and kept while it stands.
    size: "tuple[Offer, Room] | None" = None
    # Kept until its room changes.
    plan: "Plan | None" = None

    @property
    def usable(self) -> bool:
        return self.connected and not (self.drained or self.retiring or self.problem)

    @property
    def reservable_memory_bytes(self) -> int:
        """The last heartbeat no longer counts once the tasks that it spoke of have all ended."""
        taken_bytes = self.shared_memory_bytes if self.shared_count else 0
        return self.offer.memory_bytes - taken_bytes

    @property
    def has_backlog(self) -> bool:
        """Some of its attempts wait there for room."""
        return (
            self.used.cpu_millis > self.offer.cpu_millis
            or self.used.memory_bytes > self.offer.memory_bytes
        )
