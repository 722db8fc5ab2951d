"""Commits what the scheduler decided, in batches, and only then tells nodes and clients.

Memory runs ahead of the database by the batches that are not yet committed. One that fails is
tried again until it works. Meanwhile nothing is placed, and results stay on their nodes.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial

from msgspec import msgpack
from sqlalchemy import Connection

from dsec import link
from dsec.config import Config
from dsec.dsecctld.batch import Batch
from dsec.dsecctld.db.changes import Changes
from dsec.dsecctld.db.database import Database, Values
from dsec.dsecctld.jobs import Header, LiveJob, RowLimits
from dsec.dsecctld.peers import Peer
from dsec.dsecctld.watchers import Watchers
from dsec.errors import StorageFailed
from dsec.indices import IndexSet
from dsec.metrics import Timing
from dsec.scheduler.attempts import on_start_recorded
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.decisions import Decision
from dsec.scheduler.placement import next_due, place
from dsec.states import State

# How long a commit that nobody waits for gathers more. Well below what a half backlog lasts.
_GATHER_S = 0.02
_RETRY_S = 0.5
# Passes are due by the wall clock, which may be set, or jump after the host has slept.
_MAX_SLEEP_S = 60

log = logging.getLogger(__name__)


class Journal:
    def __init__(
        self,
        database: Database,
        config: Config,
        cluster: Cluster,
        jobs: dict[int, LiveJob],
        peers: dict[str, Peer],
        watchers: Watchers,
    ) -> None:
        self._database = database
        self._cluster = cluster
        self._jobs = jobs
        self._peers = peers
        self._watchers = watchers
        self._new_batch = partial(Batch, jobs, peers, config, cluster.policy)
        self._open = self._new_batch()
        self._closed: list[Batch] = []
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._alarm: asyncio.TimerHandle | None = None
        # Why the last commit failed, until one works.
        self.failure = ""
        # For the metrics.
        self.ended: Counter[State] = Counter()
        self.commits, self.passes = Timing(), Timing()

    def record(self, decisions: Iterable[Decision] = (), *, hurry: bool = True) -> None:
        """Call after every event. A scheduling pass and a commit follow."""
        for decision in decisions:
            self._open.add(decision)
        if hurry:
            self._due.set()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_GATHER_S, self._due.set)

    def record_job(self, rows: Changes) -> None:
        """A new job that is in memory already, so that one commit holds it and its placement."""
        changes = self._open.changes
        changes.jobs += rows.jobs
        changes.definitions += rows.definitions
        changes.specs += rows.specs
        changes.pins += rows.pins
        changes.keys += rows.keys
        self.record()

    def record_update(self, job: Header, spec: bytes, limits: RowLimits | None) -> None:
        changes, terms = self._open.changes, msgpack.encode(job.terms)
        changes.updated_jobs.append({"job": job.id, "name": job.name, "terms": terms})
        changes.updated_definitions.append(
            {"job": job.id, "spec": spec, "row_limits": limits and msgpack.encode(limits)}
        )
        self.record()

    def record_node(self, name: str) -> None:
        node, peer = self._cluster.nodes[name], self._peers[name]
        self._open.changes.nodes[name] = {
            "name": name,
            "offer": msgpack.encode(node.offer),
            "unix_url": peer.unix_url,
            "tcp_url": peer.tcp_url,
            "drain_reason": peer.drain_reason if node.drained else None,
        }
        self.record()

    def send(self, node: str, order: link.Order) -> None:
        """Send it once all that has been recorded so far is committed."""
        self._open.send(node, order)
        self.record()

    def catch_up(self) -> None:
        """Make now any pass that is due, so that what still waits has found no room."""
        if (self._due.is_set() or self._timer) and not self.failure:
            self._pass()

    def check_writable(self) -> None:
        if self.failure:
            raise StorageFailed(f"{self.failure}; nothing was changed")

    async def commit(self, receipts: list[Values]) -> None:
        """Commit a request's decisions. Call it before any `await` has come between."""
        self._open.changes.receipts += receipts
        if not await self.settle():
            raise StorageFailed(
                f"{self.failure}; the request takes effect once that is mended,"
                " unless the controller restarts first"
            )

    async def settle(self) -> bool:
        """Wait for all that has been recorded so far. False if it can't be committed for now."""
        if self.failure:
            return False
        if self._open:
            batch = self._open
            self._due.set()
        elif self._closed:
            batch = self._closed[-1]
        else:
            return True
        await batch.tried.wait()
        return batch.committed

    def uncommitted_ends(self) -> dict[int, IndexSet]:
        """For each job, the tasks that have ended in memory alone."""
        ends: dict[int, IndexSet] = defaultdict(IndexSet)
        for batch in (*self._closed, self._open):
            for end in batch.changes.waiting_ends:
                ends[end.job_id] |= end.indices
            for task in batch.changes.tasks:
                if task["final_attempt"]:
                    ends[task["job_id"]].add(task["task_index"])
        return dict(ends)

    async def run(self) -> None:
        while True:
            await self._due.wait()
            if self._timer:
                self._timer.cancel()
                self._timer = None
            if not self.failure:
                self._pass()
            self._due.clear()
            if self._open:
                self._closed.append(self._open)
                self._open = self._new_batch()
            if not await self._commit_closed():
                await asyncio.sleep(_RETRY_S)
                self._due.set()

    def _pass(self) -> None:
        """Schedule, and arrange for the next pass that no event would bring."""
        now = time.time()
        with self.passes:
            self.record(place(self._cluster, now))
        if self._alarm:
            self._alarm.cancel()
            self._alarm = None
        if (due_at := next_due(self._cluster)) is not None:
            delay_s = min(max(due_at - now, _GATHER_S), _MAX_SLEEP_S)
            self._alarm = asyncio.get_running_loop().call_later(delay_s, self._due.set)

    async def _commit_closed(self) -> bool:
        try:
            if any(batch.changes for batch in self._closed):
                with self.commits:
                    await self._database.write(self._write_closed)
        except StorageFailed as error:
            if not self.failure:
                log.error("%s; nothing is placed until it can be written", error)
            self.failure = str(error)
            for batch in (*self._closed, self._open):
                batch.tried.set()
            return False
        if self.failure:
            log.info("the database can be written again")
            self.failure = ""
            self._open.tried.clear()
            self._due.set()
        for batch in self._closed:
            self._announce(batch)
        self._closed.clear()
        return True

    def _write_closed(self, connection: Connection) -> None:
        for batch in self._closed:
            batch.changes.write(connection)

    def _announce(self, batch: Batch) -> None:
        for outbox, order, row_bytes in batch.orders:
            outbox.put(order, row_bytes)
        for attempt in batch.started:
            on_start_recorded(attempt)
        for job, state, exit_code, count, sequence in batch.endings:
            job.ended[state, exit_code] += count
            job.committed_sequence = sequence
            self.ended[state] += count
        for job_id, ended_at in batch.changes.job_ends.items():
            if ended_at is not None:
                del self._jobs[job_id]
                for peer in self._peers.values():
                    if peer.outbox and job_id in peer.outbox.defined:
                        peer.outbox.put(link.UndefineJob(job_id=job_id))
        for job_id in batch.touched:
            self._watchers.changed(job_id)
        batch.committed = True
        batch.tried.set()
