"""A job as the controller holds it: what its row says, and what is in memory while it runs."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

from msgspec import msgpack

from dsec.config import Config
from dsec.dsecctld import standing
from dsec.dsecctld.db.changes import Changes
from dsec.dsecctld.db.database import AnyRow
from dsec.dsecctld.images.pins import Pin
from dsec.ids import AttemptId, task_id
from dsec.indices import IndexSet
from dsec.scheduler.layers import StackLayers
from dsec.scheduler.model import WHOLE_GPU, Attempt, Job, Needs, PerTask
from dsec.spec import Account, Dependencies, GpuMode, JobSpec, LatencyClass, Record
from dsec.states import State

# How many tasks have ended in each state with each exit code.
Tally = Counter[tuple[State, int | None]]


class Variant(Record, frozen=True, kw_only=True):
    """What listings and scheduling need of an `InteractiveSpec`."""

    name: str
    # Each is KEY=VALUE.
    labels: tuple[str, ...] = ()
    cpu_millis: int
    memory_bytes: int
    time_limit_s: int
    stack_number: int = 0
    allow_snapshot: bool = False


class Terms(Record, frozen=True, kw_only=True):
    """The part of a spec that scheduling and listings need. The rest stays on disk."""

    is_array: bool
    cpu_millis: int
    memory_bytes: int
    time_limit_s: int
    backend: str
    nodelist: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    host_uid: int | None = None
    qos: str = "normal"
    latency_class: LatencyClass = "be"
    partitions: tuple[str, ...] = ()
    constraint: str = ""
    gres: dict[str, int] = {}
    gpu_mode: GpuMode = "shared"
    begin_at: float | None = None
    dependencies: Dependencies = Dependencies()
    # Each run of this many tasks starts whole or not at all.
    group_size: int = 1
    nice: int = 0
    throttle: int = 0
    retries: int = 0
    requeue: bool = True
    comment: str = ""
    # Each is KEY=VALUE.
    labels: tuple[str, ...] = ()
    # Of a manifest row or an `InteractiveSpec`. Zero where tasks have neither.
    largest_row_bytes: int = 0
    oversubscribe: bool = False
    foreground: bool = False
    sealed: bool = True
    # Its rows in `job_stacks`. Zero for a host job, and where every task has the host image alone.
    stack_count: int = 0
    # Each task is packed if it completes.
    snapshot: bool = False
    allow_snapshot: bool = False
    allow_sandboxes: bool = False
    # The attempt that made these sandboxes, and with which they end.
    worker_task: AttemptId | None = None
    # An interactive job's different specs, which override the job's name, labels and limits.
    variants: tuple[Variant, ...] = ()
    # By index, the place of each task's among them. Empty unless there are several.
    task_variants: tuple[int, ...] = ()

    @property
    def interactive(self) -> bool:
        return bool(self.variants)

    @property
    def runs_once(self) -> bool:
        return self.interactive or self.foreground

    def variant_of(self, index: int) -> int:
        return self.task_variants[index] if self.task_variants else 0

    def allows_snapshot(self, index: int) -> bool:
        return (self.variants[self.variant_of(index)] if self.variants else self).allow_snapshot

    def longest_time_s(self, limits: "RowLimits | None") -> int:
        """Of its tasks' time limits. Zero is none."""
        own = limits.time_limit_s if limits else []
        return standing.longest(own or [v.time_limit_s for v in self.variants or [self]])

    def needs(self, limits: "RowLimits | None", config: Config) -> Needs:
        partitions = standing.allowing(self.longest_time_s(limits), self.partitions, config)
        return _interned(
            Needs(
                self.cpu_millis,
                self.memory_bytes,
                self.backend,
                frozenset(self.nodelist),
                frozenset(self.exclude),
                self.host_uid,
                shared=self.interactive or self.oversubscribe,
                latency_sensitive=self.latency_class == "ls",
                partition_nodes=standing.nodes_in(partitions, config),
                constraint=self.constraint,
                gres=tuple(sorted(self.gres.items())),
                gpu_millis=WHOLE_GPU // (config.gpus.shares if self.gpu_mode == "shared" else 1),
            )
        )


class RowLimits(Record, frozen=True, kw_only=True):
    """A value for each task in order, or none where no row sets its own."""

    memory_bytes: list[int] = []
    time_limit_s: list[int] = []
    stack_numbers: list[int] = []


_decode_terms = msgpack.Decoder(Terms).decode


@lru_cache(maxsize=1024)
def _interned(needs: Needs) -> Needs:
    """Most jobs ask for the same, and 100,000 copies of that would be 50 MB."""
    return needs


@dataclass(slots=True, frozen=True)
class Header:
    """What a job's row says. An update replaces it."""

    id: int
    user: str
    project: str
    # None where its tasks differ in name.
    name: str | None
    submitted_at: float
    indices: IndexSet
    terms: Terms

    @classmethod
    def from_row(cls, row: AnyRow) -> Self:
        return cls(
            row.id,
            sys.intern(row.user_name),
            sys.intern(row.project),
            row.name,
            row.submitted_at,
            IndexSet.parse(row.indices),
            _decode_terms(row.terms),
        )

    def name_of(self, index: int) -> str:
        terms = self.terms
        return terms.variants[terms.variant_of(index)].name if self.name is None else self.name

    def labels_of(self, index: int) -> tuple[str, ...]:
        terms = self.terms
        return terms.variants[terms.variant_of(index)].labels if terms.variants else terms.labels

    def id_of(self, index: int) -> str:
        return task_id(self.id, index if self.terms.is_array else None)

    def rows(self, spec: JobSpec, account: Account | None, pins: list[Pin]) -> Changes:
        """The rows of a new job, as far as every job has them."""
        indices = str(self.indices)
        job = {
            "id": self.id,
            "user_name": self.user,
            "project": self.project,
            "name": self.name,
            "submitted_at": self.submitted_at,
            "indices": indices,
            "held": indices if spec.hold else "",
            "terms": msgpack.encode(self.terms),
        }
        definition = {
            "job_id": self.id,
            "row_limits": None,
            "manifest_columns": msgpack.encode([]),
            "account": msgpack.encode(account),
            "spec": msgpack.encode(spec),
        }
        pin_rows = [pins[number].row(self.id, number) for number in range(self.terms.stack_count)]
        return Changes(jobs=[job], definitions=[definition], pins=pin_rows)


@dataclass(slots=True, eq=False)
class LiveJob:
    """Kept until the end of the job's last task has been committed."""

    header: Header
    tasks: Job
    # Counts only what has been committed.
    ended: Tally = field(default_factory=Counter)
    # The last number that was given to the end of a task, and the last one that was committed.
    sequence: int = 0
    committed_sequence: int = 0

    @classmethod
    def without_tasks(cls, header: Header, limits: RowLimits | None, config: Config) -> Self:
        def per_task(values: list[int]) -> PerTask | None:
            return PerTask(header.indices, values) if values else None

        terms, limits = header.terms, limits or RowLimits()
        variants = [terms.variants[place] for place in terms.task_variants]
        stack_numbers = limits.stack_numbers or [variant.stack_number for variant in variants]
        tasks = Job(
            id=header.id,
            indices=header.indices,
            is_array=terms.is_array,
            user=header.user,
            project=header.project,
            name=header.name or "",
            qos=terms.qos,
            submitted_at=header.submitted_at,
            begin_at=terms.begin_at or 0,
            dependencies=terms.dependencies,
            group_size=terms.group_size,
            obstacle=standing.why_barred(terms.longest_time_s(limits), terms.partitions, config),
            needs=terms.needs(limits, config),
            time_limit_s=terms.time_limit_s,
            task_time_limit_s=per_task(limits.time_limit_s or [v.time_limit_s for v in variants]),
            task_cpu_millis=per_task([variant.cpu_millis for variant in variants]),
            task_memory_bytes=per_task(limits.memory_bytes or [v.memory_bytes for v in variants]),
            task_stack_number=per_task(stack_numbers),
            nice=terms.nice,
            throttle=terms.throttle,
            retries=terms.retries,
            requeue=terms.requeue,
            runs_once=terms.runs_once,
            interactive=terms.interactive,
        )
        return cls(header, tasks)

    def stack_number(self, index: int) -> int:
        return self.tasks.stack_number(index)

    def note_layers(self, stack_number: int, layers: Sequence[str]) -> None:
        """Its tasks with that stack then prefer the nodes that hold them."""
        if layers:
            self.tasks.layers = self.tasks.layers or StackLayers(self.header.terms.stack_count)
            self.tasks.layers.note(stack_number, layers)

    def note_pins(self, pins: Mapping[int, Pin]) -> None:
        for number, pin in pins.items():
            if pin.is_ready:
                self.note_layers(number, pin.layers)

    def partition_of(self, attempt: Attempt, config: Config) -> str:
        partitions = self.header.terms.partitions
        return standing.partition_on(attempt.node.name, partitions, attempt.time_limit_s, config)
