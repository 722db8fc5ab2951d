"""The attempts on this node, and what each order of the controller does to them."""

import asyncio
import logging
import os
import time
from collections.abc import Callable

from dsec import link
from dsec.backends.interface import Backend
from dsec.config import NodeConfig
from dsec.dsecslurmd.admission import Admission, Demand
from dsec.dsecslurmd.attempt import Attempt, Facilities, remove_sandbox
from dsec.dsecslurmd.job import Job
from dsec.dsecslurmd.record import Record, load_record
from dsec.home import NodeHome
from dsec.ids import AttemptId
from dsec.store.folder import FolderStore
from dsec.units import format_size

# Past this many sandboxes that have ended and are not yet gone, no more start.
_MAX_ENDED_SANDBOXES = 1024

log = logging.getLogger(__name__)


class Node:
    def __init__(
        self,
        home: NodeHome,
        config: NodeConfig,
        capacity: Demand,
        backend: Backend,
        store: FolderStore,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.name = home.path.name
        # Those that have a sandbox, or are getting one.
        self.attempts: dict[AttemptId, Attempt] = {}
        self._waiting: dict[AttemptId, Attempt] = {}
        self._jobs: dict[int, Job] = {}
        self._admission = Admission(capacity)
        self._min_free_disk_bytes = config.min_free_disk_bytes
        self._tasks = tasks
        self._send: Callable[[link.Report], None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._facilities = Facilities(
            backend, store, str(home.sandboxes), self._report, self._release, self.disk_problem
        )

    async def recover(self) -> None:
        """Carry on with the sandboxes of the last daemon, and remove those that never ran."""
        folder, backend = self._facilities.sandboxes_folder, self._facilities.backend
        async with asyncio.TaskGroup() as removals:
            for name in os.listdir(folder):
                if record := load_record(f"{folder}/{name}"):
                    attempt = Attempt(self._facilities, Job(record.job, self.name), record.start)
                    self._admission.hold(attempt.id, _demand(attempt))
                    self._begin(attempt, record)
                else:
                    removals.create_task(remove_sandbox(backend, name))
        if self.attempts:
            log.info("recovered %d sandboxes", len(self.attempts))

    @property
    def has_work_ahead(self) -> bool:
        return bool(self._waiting)

    def held(self) -> tuple[AttemptId, ...]:
        return tuple(
            key for key, attempt in self.attempts.items() if not attempt.forgotten.is_set()
        )

    def connected(self, send: Callable[[link.Report], None]) -> None:
        self._send = send
        for attempt in self.attempts.values():
            attempt.report()

    def disconnected(self) -> None:
        """Nothing starts without a link. The controller sends again what it still wants here."""
        self._send = None
        self._jobs.clear()
        for key in list(self._waiting):
            self._refuse(key)

    def obey(self, orders: list[link.Order]) -> None:
        for order in orders:
            match order:
                case link.Start():
                    self._start(order)
                case link.Forget():
                    self._forget(order.attempt)
                case link.DefineJob():
                    self._jobs[order.job_id] = Job(order, self.name)
                case link.UndefineJob():
                    self._jobs.pop(order.job_id, None)
                case link.Stop():
                    self._stop(order)
                case link.Signal() if order.attempt in self.attempts:
                    self.attempts[order.attempt].signal(order.number)
                case link.Recall():
                    self._admit()
                    for key in list(self._waiting):
                        self._refuse(key)
        self._admit()

    def disk_problem(self) -> str:
        disk = os.statvfs(self._facilities.sandboxes_folder)
        free_bytes = disk.f_bavail * disk.f_frsize
        if free_bytes < self._min_free_disk_bytes or (disk.f_files and not disk.f_favail):
            return f"the node's disk is full ({format_size(free_bytes)} free)"
        return ""

    def _start(self, order: link.Start) -> None:
        if order.attempt not in self.attempts and order.attempt not in self._waiting:
            attempt = Attempt(self._facilities, self._jobs[order.attempt.job_id], order)
            self._waiting[attempt.id] = attempt
            self._admission.enqueue(attempt.id, _demand(attempt), time.monotonic() + link.HOLD_S)

    def _stop(self, order: link.Stop) -> None:
        if attempt := self.attempts.get(order.attempt):
            attempt.stop(order.grace_s)
        elif order.attempt in self._waiting:
            self._refuse(order.attempt)

    def _forget(self, key: AttemptId) -> None:
        if attempt := self.attempts.get(key):
            attempt.forget()
        elif self._waiting.pop(key, None):
            self._admission.withdraw(key)

    def _refuse(self, key: AttemptId) -> None:
        del self._waiting[key]
        self._admission.withdraw(key)
        self._report(link.Refused(attempt=key))

    def _admit(self) -> None:
        if not self._waiting:
            return
        now = time.monotonic()
        for late in self._admission.overdue(now):
            self._refuse(late)
        ended_count = len(self.attempts) - self._admission.holding_count
        if ended_count < _MAX_ENDED_SANDBOXES and not self.disk_problem():
            while key := self._admission.admit_next():
                self._begin(self._waiting.pop(key), None)
        if self._timer is None and (deadline := self._admission.next_deadline):
            self._timer = asyncio.get_running_loop().call_later(deadline - now, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._admit()

    def _begin(self, attempt: Attempt, record: Record | None) -> None:
        self.attempts[attempt.id] = attempt
        self._tasks.create_task(self._see_through(attempt, record))

    async def _see_through(self, attempt: Attempt, record: Record | None) -> None:
        await attempt.live(record)
        del self.attempts[attempt.id]

    def _release(self, key: AttemptId) -> None:
        self._admission.release(key)
        self._admit()

    def _report(self, report: link.Report) -> None:
        if self._send:
            self._send(report)


def _demand(attempt: Attempt) -> Demand:
    return Demand(attempt.job.cpu_millis, attempt.start.memory_bytes)
