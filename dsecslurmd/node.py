"""The attempts on this node, and what each order of the controller does to them."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice

from dsec import link
from dsec.backends.gpus import Hardware
from dsec.backends.interface import Backend
from dsec.config import Config
from dsec.dsecslurmd.admission import Admission, Demand, count_gres
from dsec.dsecslurmd.attempt import Attempt, Facilities, remove_sandbox
from dsec.dsecslurmd.batch import BatchAttempt
from dsec.dsecslurmd.builds import Builds
from dsec.dsecslurmd.desk.ledger import Ledger
from dsec.dsecslurmd.fncall.batch import WarmAttempt
from dsec.dsecslurmd.fncall.member import PoolAttempt
from dsec.dsecslurmd.fncall.pools import Pools
from dsec.dsecslurmd.fncall.reserve import Reserve
from dsec.dsecslurmd.gpus import Gpus
from dsec.dsecslurmd.guard import Bounds
from dsec.dsecslurmd.harvest import Keeper
from dsec.dsecslurmd.health import Health
from dsec.dsecslurmd.interactive import InteractiveAttempt
from dsec.dsecslurmd.job import Job
from dsec.dsecslurmd.pressure import MEMORY_IS_SHORT, Pressure
from dsec.dsecslurmd.record import Record, load_record
from dsec.dsecslurmd.relief import relieve
from dsec.dsecslurmd.rest import ENDING, Room
from dsec.dsecslurmd.snapshots import Snapshots
from dsec.dsecslurmd.store_watch import StoreWatch
from dsec.home import NodeHome
from dsec.ids import AttemptId
from dsec.qos.watchdog import Watchdog
from dsec.services import known_services, mirror_variables
from dsec.store.interface import Store
from dsec.units import format_size

# Past this many sandboxes that have ended and are not yet gone, no more start.
_MAX_ENDED_SANDBOXES = 1024
# Making a sandbox is mostly waiting for the kernel, so that is done while others have the CPUs.
_PREPARED_PER_CPU, _MAX_PREPARED = 8, 32
# More would only queue for the swap device.
_MAX_RECLAIMING = 2
_RECOVERY_PATIENCE_S = 5

log = logging.getLogger(__name__)


class Node:
    def __init__(
        self,
        home: NodeHome,
        settings: Config,
        capacity: Demand,
        pressure: Pressure,
        *,
        backend: Backend,
        hardware: Hardware,
        store: Store,
        ledger: Ledger,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.name, config = home.path.name, settings.node
        # Those that have a sandbox, or are getting one.
        self.attempts: dict[AttemptId, Attempt] = {}
        self._waiting: dict[AttemptId, Attempt] = {}
        # The last sandbox of each name that is not yet gone, and those of `_waiting` among them.
        self._lives: dict[str, asyncio.Task[None]] = {}
        self._prepared: set[AttemptId] = set()
        self._cpus = math.ceil(capacity.cpu_millis / 1000)
        self._most_prepared = min(_PREPARED_PER_CPU * self._cpus, _MAX_PREPARED)
        self._jobs: dict[int, Job] = {}
        self._admission = Admission(
            capacity._replace(
                shared_cpu_millis=int(capacity.cpu_millis * config.cpu_overcommit),
                shared_memory_bytes=int(capacity.memory_bytes * config.memory_overcommit),
                gres=count_gres(settings.traits_of(self.name).gres),
            )
        )
        self._pressure = pressure
        self._mirrors = mirror_variables(known_services(settings.services))
        self.watchdog = Watchdog(str(home.sandboxes))
        self._told: link.Heartbeat | None = None
        self._told_layers: frozenset[str] | None = None
        self._min_free_disk_bytes = config.min_free_disk_bytes
        self._disk_was_full_at = 0.0
        self._send: Callable[[link.Report], None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._builds = Builds(settings, str(home.cluster), str(home.path), tasks, self._report)
        self._snapshots = Snapshots(tasks, self._report)
        self.store_watch = StoreWatch(store)
        self.health = Health(home, settings.monitoring, backend, self.beat)
        self._facilities = Facilities(
            backend=backend,
            keeper=Keeper(store, settings.node.store_timeout_s),
            store_watch=self.store_watch,
            health=self.health,
            ledger=ledger,
            snapshots=self._snapshots,
            room=Room(
                tasks=tasks,
                report=self._report,
                give_up_cpus=self._give_up_cpus,
                claim_cpus=self._admission.wake,
                reclaim_turns=asyncio.Semaphore(_MAX_RECLAIMING),
            ),
            bounds=Bounds(watchdog=self.watchdog, default_disk_bytes=settings.defaults.disk_bytes),
            gpus=Gpus(hardware),
            pools=Pools(),
            reserve=Reserve(tasks, partial(remove_sandbox, backend)),
            languages=settings.languages,
            tasks=tasks,
            sandboxes_folder=str(home.sandboxes),
            report=self._report,
            release=self._release,
            disk_problem=self.disk_problem,
        )

    async def recover(self) -> None:
        """Carry on with the sandboxes of the last daemon, and remove those that never ran."""
        folder = self._facilities.sandboxes_folder
        records = {name: load_record(f"{folder}/{name}") for name in os.listdir(folder)}
        lent = {record.loan.name for record in records.values() if record and record.loan}
        for name, record in records.items():
            if record:
                job = Job(record.job, self.name, self._mirrors, record.start.stack)
                attempt = self._new_attempt(job, record.start)
                self._admission.hold(attempt.id, _demand(attempt))
                self._begin(attempt, record)
            elif name not in lent:
                self._lives[name] = self._facilities.tasks.create_task(self._clear_away(name))
        self._facilities.ledger.keep_only(set(map(str, self.attempts)))
        # So that the controller does not take those that are paused for running.
        with suppress(TimeoutError):
            async with asyncio.timeout(_RECOVERY_PATIENCE_S):
                for attempt in list(self.attempts.values()):
                    await attempt.settled.wait()
        if self.attempts:
            log.info("recovered %d sandboxes", len(self.attempts))

    async def watch_pressure(self) -> None:
        def on_round() -> None:
            self.disk_problem()
            if self._told and self._told.pressure != self._pressure_reason():
                self.beat()

        def on_kills() -> None:
            for attempt in self.attempts.values():
                attempt.check_memory()

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(relieve(self.attempts, self._pressure.is_tight))
            await self._pressure.watch(lambda: len(self.attempts), on_round, on_kills)

    def beat(self) -> None:
        layers = self._facilities.backend.stacker.warm_layers
        marks = map(link.mark_of, islice(layers, link.MAX_WARM_LAYERS))
        self._told = self.heartbeat(None if layers == self._told_layers else tuple(marks))
        self._told_layers = layers
        self._report(self._told)

    def heartbeat(self, warm_layers: tuple[int, ...] | None = None) -> link.Heartbeat:
        counters = self._facilities.backend.stacker.counters
        return link.Heartbeat(
            load=os.getloadavg()[0],
            problem=self.problem(),
            pressure=self._pressure_reason(),
            shared_memory_bytes=self._pressure.shared_memory_bytes(self._admission.shared_count),
            fetched_bytes=counters.fetched_bytes,
            cached_bytes=counters.cached_bytes,
            cache_bound_bytes=counters.cache_bound_bytes,
            store_outage=self.store_watch.outage,
            warm_layers=warm_layers,
        )

    def problem(self) -> str:
        """Why it starts no task for now, if anything keeps it."""
        return self.disk_problem() or self.health.problem

    @property
    def is_linked(self) -> bool:
        return self._send is not None

    @property
    def backlog(self) -> float:
        """How many attempts wait here for each CPU."""
        return len(self._waiting) / self._cpus

    def held(self) -> tuple[AttemptId, ...]:
        return tuple(
            key for key, attempt in self.attempts.items() if not attempt.forgotten.is_set()
        )

    def connected(self, send: Callable[[link.Report], None]) -> None:
        self._send, self._told_layers = send, None
        for attempt in self.attempts.values():
            attempt.report()
        self.beat()
        self._snapshots.ask_again()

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
                    self._jobs[order.job_id] = Job(order, self.name, self._mirrors)
                case link.UndefineJob():
                    self._jobs.pop(order.job_id, None)
                case link.Stop():
                    self._stop(order)
                case link.Pause() | link.Resume():
                    self._change_rest(order)
                case link.Signal() if order.attempt in self.attempts:
                    self.attempts[order.attempt].signal(order.number, order.recipients)
                case link.Build():
                    self._builds.obey(order)
                case link.Snapshot():
                    attempt = self.attempts.get(order.attempt)
                    self._snapshots.obey(order, attempt)
                case link.SnapshotAnswer():
                    self._snapshots.answered(order)
                case link.Recall():
                    self._admit()
                    for key in list(self._waiting):
                        self._refuse(key)
        self._admit()

    def disk_problem(self, since: float = math.inf) -> str:
        """Empty unless the disk is full, or was seen to be after the time `since`."""
        disk = os.statvfs(self._facilities.sandboxes_folder)
        free_bytes = disk.f_bavail * disk.f_frsize
        if free_bytes < self._min_free_disk_bytes or (disk.f_files and not disk.f_favail):
            self._disk_was_full_at = time.time()
            return f"the node's disk is full ({format_size(free_bytes)} free)"
        return "the node's disk was full meanwhile" if self._disk_was_full_at > since else ""

    def _pressure_reason(self) -> str:
        admission = self._admission
        return self._pressure.reason(admission.shared_count, admission.held_memory_bytes)

    def _new_attempt(self, job: Job, start: link.Start) -> Attempt:
        if start.interactive:
            kind = PoolAttempt if job.for_calls else InteractiveAttempt
            return kind(self._facilities, job, start, start.interactive)
        return (WarmAttempt if job.for_calls else BatchAttempt)(self._facilities, job, start)

    def _start(self, order: link.Start) -> None:
        if order.attempt not in self.attempts and order.attempt not in self._waiting:
            attempt = self._new_attempt(self._jobs[order.attempt.job_id].on(order.stack), order)
            self._waiting[attempt.id] = attempt
            deadline = time.monotonic() + link.HOLD_S
            self._admission.enqueue(attempt.id, _demand(attempt), deadline)
            # Those that wait in line for CPUs are not held back by pressure, so this is asked now.
            needs_spare_memory = attempt.job.reserves_cpus and not attempt.job.reserves_memory
            if needs_spare_memory and self._pressure_reason() == MEMORY_IS_SHORT:
                self.beat()
                self._refuse(attempt.id)

    def _stop(self, order: link.Stop) -> None:
        if attempt := self.attempts.get(order.attempt):
            attempt.stop(order.grace_s)
        elif order.attempt in self._waiting:
            self._refuse(order.attempt)

    def _change_rest(self, order: link.Pause | link.Resume) -> None:
        attempt = self.attempts.get(order.attempt)

        async def once_settled(attempt: Attempt) -> None:
            await attempt.settled.wait()
            self._change_rest(order)

        if attempt and not attempt.settled.is_set():
            self._facilities.tasks.create_task(once_settled(attempt))
        elif not (attempt and attempt.is_live):
            error = "it has not started" if order.attempt in self._waiting else ENDING
            self._report(link.Rest(attempt=order.attempt, state="running", error=error))
        elif isinstance(order, link.Pause):
            attempt.rest().pause(order.cause)
        else:
            attempt.rest().resume()

    def _give_up_cpus(self, key: AttemptId, preempted: bool) -> None:
        self._admission.pause(key, preempted)
        self._admit()

    def _forget(self, key: AttemptId) -> None:
        if attempt := self.attempts.get(key):
            attempt.forget()
        elif key in self._waiting:
            self._withdraw(key)

    def _withdraw(self, key: AttemptId) -> None:
        attempt = self._waiting.pop(key)
        attempt.decide(admitted=False)
        self._admission.withdraw(key)
        self._prepared.discard(key)

    def _refuse(self, key: AttemptId) -> None:
        self._withdraw(key)
        self._report(link.Refused(attempt=key))

    def _admit(self) -> None:
        admission = self._admission
        while key := admission.wake_next():
            self.attempts[key].rest().cpus_are_free()
        if not self._waiting:
            return
        now = time.monotonic()
        for late in admission.overdue(now):
            self._refuse(late)
        ended_count = len(self._lives) - admission.holding_count
        if ended_count < _MAX_ENDED_SANDBOXES and not self.problem():
            taken_bytes = self._pressure.shared_memory_bytes(admission.shared_count)
            while key := admission.admit_next(taken_bytes):
                self._begin(self._waiting.pop(key), None)
            if admission.has_shared_waiting:
                self._admit_shared()
            # Several in a row cost this thread less than one for each start.
            if len(self._prepared) <= self._most_prepared * 3 // 4:
                self._prepare()
        if self._timer is None and (deadline := admission.next_deadline):
            self._timer = asyncio.get_running_loop().call_later(deadline - now, self._on_timer)

    def _prepare(self) -> None:
        for attempt in islice(self._waiting.values(), self._most_prepared):
            if attempt.job.can_prepare and attempt.id not in self._prepared:
                self._prepared.add(attempt.id)
                self._bring_to_life(attempt, None)

    def _admit_shared(self) -> None:
        if not (reason := self._pressure_reason()):
            while key := self._admission.admit_next_shared():
                self._begin(self._waiting.pop(key), None)
        elif self._told and self._told.pressure != reason:
            self.beat()

    def _on_timer(self) -> None:
        self._timer = None
        self._admit()

    def _begin(self, attempt: Attempt, record: Record | None) -> None:
        self.attempts[attempt.id] = attempt
        attempt.decide(admitted=True)
        if attempt.id in self._prepared:
            self._prepared.remove(attempt.id)
        else:
            self._bring_to_life(attempt, record)

    def _bring_to_life(self, attempt: Attempt, record: Record | None) -> None:
        life = self._see_through(attempt, record, self._lives.get(str(attempt.id)))
        self._lives[str(attempt.id)] = self._facilities.tasks.create_task(life)

    async def _see_through(
        self, attempt: Attempt, record: Record | None, namesake: asyncio.Task[None] | None
    ) -> None:
        # An attempt that was handed back may come again before its first sandbox has gone.
        if namesake:
            await namesake
        await attempt.live(record)
        if self.attempts.get(attempt.id) is attempt:
            del self.attempts[attempt.id]
        self._end_life(str(attempt.id))

    async def _clear_away(self, name: str) -> None:
        await remove_sandbox(self._facilities.backend, name)
        self._end_life(name)

    def _end_life(self, name: str) -> None:
        if self._lives[name] is asyncio.current_task():
            del self._lives[name]

    def _release(self, key: AttemptId) -> None:
        if self._admission.release(key):
            self._admit()

    def _report(self, report: link.Report) -> None:
        if self._send:
            self._send(report)


def _demand(attempt: Attempt) -> Demand:
    job, cpu_millis, memory_bytes = (
        attempt.job,
        attempt.start.cpu_millis,
        attempt.start.memory_bytes,
    )
    if job.reserves_memory:
        return Demand(cpu_millis, memory_bytes, 0, 0, job.gres)
    if job.reserves_cpus:
        return Demand(cpu_millis, 0, 0, memory_bytes, job.gres)
    return Demand(0, 0, cpu_millis, memory_bytes, job.gres)
