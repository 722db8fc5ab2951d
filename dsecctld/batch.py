"""Turns the scheduler's decisions into rows to write, and orders to send once they are written."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import NamedTuple, assert_never

from msgspec import msgpack

from dsec import link
from dsec.config import Config
from dsec.dsecctld.db.changes import Changes, TaskSnapshot, WaitingEnd
from dsec.dsecctld.images.spaces import Space
from dsec.dsecctld.jobs import LiveJob
from dsec.dsecctld.peers import Outbox, Peer
from dsec.dsecctld.task_log import log_end
from dsec.indices import IndexSet
from dsec.scheduler import decisions as decided
from dsec.scheduler.model import Attempt, Purpose
from dsec.scheduler.policy import Policy
from dsec.spec import NO_DENIALS
from dsec.states import PLATFORM_FAILURES, State


class Ending(NamedTuple):
    job: LiveJob
    state: State
    exit_code: int | None
    task_count: int
    last_sequence: int


@dataclass(slots=True, eq=False)
class Batch:
    jobs: dict[int, LiveJob]
    peers: dict[str, Peer]
    config: Config
    policy: Policy

    changes: Changes = field(default_factory=Changes)
    orders: list[tuple[Outbox, link.Order, int]] = field(default_factory=list)
    endings: list[Ending] = field(default_factory=list)
    started: list[Attempt] = field(default_factory=list)
    # The jobs whose watchers should look again.
    touched: set[int] = field(default_factory=set)
    # Set once the first try at committing it is over, whether or not that worked.
    tried: asyncio.Event = field(default_factory=asyncio.Event)
    committed: bool = False

    def __bool__(self) -> bool:
        return bool(self.orders or self.changes)

    def send(self, node: str, order: link.Order, row_bytes: int = 0) -> None:
        if outbox := self.peers[node].outbox:
            self.orders.append((outbox, order, row_bytes))

    def add(self, decision: decided.Decision) -> None:
        # Every task passes the first five, and a pattern with arguments is slow to match.
        match decision:
            case decided.Place():
                self._place(decision.attempt)
            case decided.RecordStart():
                self._note_progress(decision.attempt)
                self.started.append(decision.attempt)
                self.touched.add(decision.attempt.id.job_id)
            case decided.Conclude():
                self._conclude(decision)
            case decided.Forget():
                self.send(decision.node, link.Forget(attempt=decision.attempt))
            case decided.Stop():
                self._note_progress(attempt := decision.attempt)
                stop = link.Stop(attempt=attempt.id, grace_s=self._grace_s(attempt))
                self.send(attempt.node.name, stop)
            case decided.Withdraw(attempt_id):
                self.changes.attempts[attempt_id] = None
                self.touched.add(attempt_id.job_id)
            case decided.Pause(attempt):
                self.send(attempt.node.name, link.Pause(attempt=attempt.id, cause="preempted"))
            case decided.Resume(attempt):
                self.send(attempt.node.name, link.Resume(attempt=attempt.id))
            case decided.Recall(node):
                self.send(node, link.Recall())
            case decided.CancelWaiting(job_id, indices):
                self._end_waiting(job_id, indices, State.CANCELLED, None)
            case decided.FailWaiting(job_id, indices, reason):
                self._end_waiting(job_id, indices, State.BOOT_FAIL, reason)
            case decided.Revive(job_id, indices):
                self.changes.revived.append((job_id, indices))
                self.changes.job_ends[job_id] = None
            case decided.SetHolds(job_id, indices, by_admin):
                self.changes.holds[job_id] = {"held": str(indices), "admin_held": str(by_admin)}
            case decided.JobEnded(job_id):
                self.changes.job_ends[job_id] = time.time()
            case _:
                assert_never(decision)

    def _grace_s(self, attempt: Attempt) -> float:
        if attempt.stopping is Purpose.PREEMPT:
            return self.policy.qos_named(attempt.job.qos).grace_s
        return self.config.controller.kill_wait_s

    def _place(self, attempt: Attempt) -> None:
        job = self.jobs[attempt.id.job_id]
        self._write_attempt(attempt)
        start = link.Start(
            attempt=attempt.id,
            cpu_millis=attempt.needs.cpu_millis,
            memory_bytes=attempt.needs.memory_bytes,
            time_limit_s=attempt.time_limit_s,
            snapshot=job.header.terms.snapshot,
            allow_snapshot=job.header.terms.allows_snapshot(attempt.id.task_index),
        )
        self.send(attempt.node.name, start, job.header.terms.largest_row_bytes)

    def _write_attempt(self, attempt: Attempt) -> None:
        job_id, index, number = attempt.id
        self.changes.attempts[attempt.id] = {
            "job_id": job_id,
            "task_index": index,
            "number": number,
            "node": attempt.node.name,
            "incarnation": attempt.incarnation,
            "partition_name": self.jobs[job_id].partition_of(attempt, self.config),
            "time_limit_s": attempt.time_limit_s,
            "stopping": attempt.stopping.value if attempt.stopping else None,
            "started_at": attempt.started_at if attempt.job.runs_once else None,
        }

    def _note_progress(self, attempt: Attempt) -> None:
        if attempt.id in self.changes.attempts:
            self._write_attempt(attempt)
            return
        job_id, index, number = attempt.id
        self.changes.progress[attempt.id] = {
            "job_id": job_id,
            "task_index": index,
            "number": number,
            "stopping": attempt.stopping,
            "started_at": attempt.started_at if attempt.job.runs_once else None,
        }

    def _conclude(self, conclusion: decided.Conclude) -> None:
        job_id, index, number = conclusion.attempt
        job, outcome, final = self.jobs[job_id], conclusion.outcome, conclusion.state.is_final
        self.touched.add(job_id)
        if outcome.state in PLATFORM_FAILURES or self.config.monitoring.log_tasks:
            log_end(conclusion, job.header.user)
        if final:
            self._count_ends(job, conclusion.state, outcome.exit_code, 1)
        if conclusion.state is State.COMPLETED and job.header.terms.snapshot and outcome.snapshot:
            space, task = Space(job.header.project, job.header.user), job.header.id_of(index)
            snapshot = TaskSnapshot(conclusion.attempt, space, task, outcome.snapshot)
            self.changes.snapshots.append(snapshot)
        denials, tries = outcome.denials, conclusion.tries
        self.changes.outcomes.append(
            {
                "job_id": job_id,
                "task_index": index,
                "number": number,
                "state": outcome.state.value,
                "reason": outcome.reason,
                "exit_code": outcome.exit_code,
                "started_at": outcome.started_at,
                "ended_at": outcome.ended_at,
                "cpu_seconds": outcome.cpu_seconds,
                "max_memory_bytes": outcome.max_memory_bytes,
                "collected_files": outcome.collected_files,
                "result": outcome.result,
                "stdout": msgpack.encode(outcome.stdout),
                "stderr": msgpack.encode(outcome.stderr),
                "denials": None if denials == NO_DENIALS else msgpack.encode(denials),
            }
        )
        self.changes.tasks.append(
            {
                "job_id": job_id,
                "task_index": index,
                "state": conclusion.state.value,
                "sequence": job.sequence,
                "final_attempt": number if final else None,
                "exit_code": outcome.exit_code if final else None,
                "ended_at": outcome.ended_at if final else None,
                "attempts": tries.attempts,
                "failures": tries.failures,
                "losses": tries.losses,
            }
        )

    def _end_waiting(
        self, job_id: int, indices: IndexSet, state: State, reason: str | None
    ) -> None:
        job = self.jobs[job_id]
        end = WaitingEnd(job_id, indices, state, reason, job.sequence + 1, time.time())
        self.changes.waiting_ends.append(end)
        self._count_ends(job, state, None, len(indices))

    def _count_ends(self, job: LiveJob, state: State, exit_code: int | None, count: int) -> None:
        job.sequence += count
        self.endings.append(Ending(job, state, exit_code, count, job.sequence))
        self.touched.add(job.header.id)
