"""What is in memory of builds and snapshots. Names, uploads and ended builds are only on disk.

Whoever comes to need a layer or an upload holds `Catalog.lock`, from reading its name until the
need is recorded. So gc, which takes the lock to find what is needed, misses nothing, and can then
sweep without it: all that can be named from then on was either found, or is newer than the sweep.
"""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dsec import link
from dsec.dsecctld.images.pins import Pin
from dsec.dsecctld.watchers import Watchers
from dsec.indices import IndexSet
from dsec.stacks import Credentials, FromRegistry, Work

# A job's id, and the number of one of its stacks.
StackId = tuple[int, int]

# Of all requests together. Each is a connection to a registry.
_RESOLVING_AT_ONCE = 64


@dataclass(slots=True, eq=False, kw_only=True)
class Build:
    """One that has not ended, as far as the database knows."""

    id: int
    key: str
    work: Work
    credentials: Credentials | None = None
    # It was ordered with credentials, which a restart loses.
    had_login: bool = False
    # A user asked for the build itself. Any other is dropped once no task waits for it.
    asked: bool = False
    waiters: set[StackId] = field(default_factory=set)
    node: str | None = None
    # When it was first given to a node.
    started_at: float | None = None
    # How often the platform has failed it, and whether it now pauses for that.
    losses: int = 0
    pausing: bool = False
    progress: link.BuildProgress | None = None
    # How it ended, until that is committed.
    result: link.Built | None = None

    @property
    def may_start(self) -> bool:
        return not (self.node or self.pausing or self.result)

    def order(self) -> link.Build:
        return link.Build(build_id=self.id, work=self.work, credentials=self.credentials)


@dataclass(slots=True)
class Waiter:
    """The tasks of a job that wait for one of its stacks."""

    pin: Pin
    indices: IndexSet


@dataclass(slots=True, eq=False, kw_only=True)
class Hold:
    """What gc has to leave for a request under way."""

    # All that is written to the store from then on.
    since: float | None = None
    # Its stacks.
    job_id: int | None = None
    upload: str | None = None
    # The upload's, which count against that project's quota.
    project: str = ""
    size_bytes: int = 0


@dataclass(slots=True)
class OrderedSnapshot:
    node: str
    order: link.Snapshot
    answer: asyncio.Future[link.Snapshotted]


@dataclass(kw_only=True)
class Catalog:
    # Take it before `Controller.ending`, never after.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    holds: set[Hold] = field(default_factory=set)
    sweeping: asyncio.Lock = field(default_factory=asyncio.Lock)
    sweep_failed: asyncio.Event = field(default_factory=asyncio.Event)
    # By digest, for those that `storage.py` has counted.
    layer_sizes: dict[str, int] = field(default_factory=dict)

    last_build_id: int = 0
    builds: dict[str, Build] = field(default_factory=dict)
    # By id: those with a node, and those with a result.
    running: dict[int, Build] = field(default_factory=dict)
    ending: dict[int, Build] = field(default_factory=dict)
    # One queue for each request. They take turns, so a large manifest holds up nobody else.
    queues: deque[deque[Build]] = field(default_factory=deque)
    waiters: dict[StackId, Waiter] = field(default_factory=dict)
    # Those whose pin has an error, and whose tasks have yet to end.
    doomed: set[StackId] = field(default_factory=set)
    # Set when `building.py` has something to do.
    due: asyncio.Event = field(default_factory=asyncio.Event)
    # By the build's id.
    watchers: Watchers = field(default_factory=Watchers)

    resolving: dict[tuple[str, Credentials | None], asyncio.Future[FromRegistry | Exception]] = (
        field(default_factory=dict)
    )
    resolvers: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_RESOLVING_AT_ONCE)
    )

    snapshots: dict[str, OrderedSnapshot] = field(default_factory=dict)
    # What sandboxes have asked for, each with its node.
    asks: asyncio.Queue[tuple[str, link.AskSnapshot]] = field(default_factory=asyncio.Queue)

    def enqueue(self, builds: list[Build]) -> None:
        if builds:
            self.queues.append(deque(builds))
            self.due.set()

    @contextmanager
    def holding(self, hold: Hold) -> Iterator[None]:
        self.holds.add(hold)
        try:
            yield
        finally:
            self.holds.remove(hold)
