"""What a running controller consists of. Every handler takes this first."""

import asyncio
from dataclasses import dataclass, field

from dsec.config import Config
from dsec.dsecctld.burst.launches import Bursts
from dsec.dsecctld.dashboard.state import Dashboard
from dsec.dsecctld.db.database import Database
from dsec.dsecctld.identity import Tokens
from dsec.dsecctld.images.catalog import Catalog
from dsec.dsecctld.jobs import LiveJob
from dsec.dsecctld.journal import Journal
from dsec.dsecctld.peers import Peer
from dsec.dsecctld.projects.tree import Projects
from dsec.dsecctld.recent import Recent
from dsec.dsecctld.timers.clock import Clock
from dsec.dsecctld.watchers import Watchers
from dsec.home import Home
from dsec.ids import AttemptId
from dsec.scheduler.cluster import Cluster
from dsec.store.interface import Store


@dataclass(kw_only=True)
class Controller:
    home: Home
    config: Config
    database: Database
    store: Store
    cluster_id: str
    epoch: int
    secret: bytes = field(repr=False)

    cluster: Cluster
    jobs: dict[int, LiveJob]
    last_job_id: int
    # One for each node of `cluster`.
    peers: dict[str, Peer]
    journal: Journal
    watchers: Watchers

    catalog: Catalog = field(default_factory=Catalog)
    bursts: Bursts = field(default_factory=Bursts)
    clock: Clock = field(default_factory=Clock)
    dashboard: Dashboard = field(default_factory=Dashboard, repr=False)

    # Held by whatever may end a task, so that a holder can read ended tasks and miss none.
    ending: asyncio.Lock = field(default_factory=asyncio.Lock)
    # The task counts of submissions that are being written. They count against the limits.
    arriving: list[int] = field(default_factory=list)
    tokens: Tokens = field(default_factory=Tokens, repr=False)
    projects: Projects = field(default_factory=Projects)
    # Where it serves callers by TCP, if it does.
    tcp_url: str = ""
    # The certificate of its CA, if that is by TLS.
    ca: str = ""
    # Each new job of a worker task's sandboxes, on its way to `end_with_their_workers`.
    workers_jobs: asyncio.Queue[tuple[AttemptId, int]] = field(default_factory=asyncio.Queue)
    recent: dict[int, Recent] = field(default_factory=dict)
    # Set when the request with that user and idempotency key has been answered.
    requests: dict[tuple[str, str], asyncio.Event] = field(default_factory=dict)
