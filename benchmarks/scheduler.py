"""Whether a scheduling pass costs more when more waits. It runs the scheduler alone."""

import gc
import time
from collections import deque
from dataclasses import dataclass
from functools import partial

import click

from benchmarks.harness.report import Report, ratios
from benchmarks.harness.timing import interleave
from dsec.config import Config
from dsec.indices import IndexSet
from dsec.link import VERSION, Hello, Offer, Outcome
from dsec.scheduler.attempts import on_ended
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.decisions import Place
from dsec.scheduler.jobs import on_submitted
from dsec.scheduler.model import Attempt, Job, Needs
from dsec.scheduler.nodes import on_joined
from dsec.scheduler.placement import place
from dsec.scheduler.policy import Policy
from dsec.states import State
from dsec.units import GIB

MAX_COST_RATIO = 2
NODE_CPUS = 16
USERS = 10
PASSES_PER_SAMPLE = 200
SWEEP_TASKS = 32_000
TIME_LIMIT_S = 3600


@dataclass(frozen=True)
class Shape:
    # None is one array for each user.
    job_tasks: int | None
    # Three leaves a CPU free on every node, so each pass searches in vain for a task to backfill.
    cpus: int = 1


SHAPES = {
    "arrays": Shape(None),
    "jobs of 10": Shape(10),
    "jobs of 10, with backfill": Shape(10, cpus=3),
}


class FullCluster:
    """Every node is full, and at least `waiting` tasks wait."""

    def __init__(self, node_count: int, waiting: int, shape: Shape) -> None:
        self.cluster = Cluster(0, Policy(qos=Config().qos))
        self.now = 0.0
        self.running: deque[Attempt] = deque()
        self._last_id = 0
        self._waiting = waiting
        self._job_tasks = shape.job_tasks or max(waiting // USERS, 1)
        self._needs = Needs(shape.cpus * 1000, GIB)
        offer = Offer(cpu_millis=NODE_CPUS * 1000, memory_bytes=64 * GIB, backends=("container",))
        for number in range(node_count):
            hello = Hello(
                version=VERSION,
                release="",
                name=f"node{number}",
                pid=0,
                cluster_id="",
                incarnation="",
                offer=offer,
                unix_url="",
            )
            on_joined(self.cluster, hello, 0)
        self._top_up()
        while placed := self.place():
            self.running += placed
            self._top_up()

    def submit(self, task_count: int, qos: str) -> Job:
        self._last_id += 1
        job = Job(
            id=self._last_id,
            indices=IndexSet(range(task_count)),
            ready=IndexSet(range(task_count)),
            user=f"user{self._last_id % USERS}",
            project=f"team{self._last_id % 2}",
            qos=qos,
            submitted_at=self.now,
            needs=self._needs,
            time_limit_s=TIME_LIMIT_S,
        )
        on_submitted(self.cluster, job)
        return job

    def _top_up(self) -> None:
        while self.cluster.unfinished - len(self.running) < self._waiting:
            self.submit(self._job_tasks, "normal")

    def place(self) -> list[Attempt]:
        return [d.attempt for d in place(self.cluster, self.now) if isinstance(d, Place)]

    def free_a_slot(self) -> None:
        attempt = self.running.popleft()
        self.now += 1
        outcome = Outcome(state=State.COMPLETED, started_at=attempt.placed_at, ended_at=self.now)
        on_ended(self.cluster, attempt.node.name, attempt.id, outcome)

    def time_passes(self) -> float:
        """CPU seconds for passes that each follow a task's end, and start one."""
        seconds = 0.0
        for _ in range(PASSES_PER_SAMPLE):
            self.free_a_slot()
            start = time.process_time()
            placed = self.place()
            seconds += time.process_time() - start
            if len(placed) != 1:
                raise click.ClickException(f"a pass started {len(placed)} tasks in one free slot")
            self.running += placed
            self._top_up()
        return seconds


def measure_passes(
    report: Report, label: str, node_count: int, few: int, many: int, rounds: int
) -> None:
    clusters = {size: FullCluster(node_count, size, SHAPES[label]) for size in (few, many)}
    gc.collect()
    names = {size: f"A pass, {size:,} waiting in {label}" for size in clusters}
    seconds = interleave(
        {names[size]: partial(FullCluster.time_passes, clusters[size]) for size in clusters}, rounds
    )
    for name, samples in seconds.items():
        report.add(name, "µs", (1e6 * value / PASSES_PER_SAMPLE for value in samples))
    cost = ratios(seconds[names[many]], seconds[names[few]])
    report.add(f"The long queue over the short, {label}", "times", cost, at_most=MAX_COST_RATIO)


def slots_until_high_starts(node_count: int) -> int:
    full = FullCluster(node_count, SWEEP_TASKS, SHAPES["arrays"])
    urgent = full.submit(1, "high")
    slots = 0
    while not urgent.placed:
        full.free_a_slot()
        full.running += full.place()
        slots += 1
    return slots


@click.command(context_settings={"show_default": True})
@click.option("--short", type=click.IntRange(10, 10**6), default=1000, help="The short queue.")
@click.option("--long", type=click.IntRange(10, 2 * 10**6), default=10**6, help="The long one.")
@click.option("--nodes", type=click.IntRange(1, 1000), default=160, help="The cluster's size.")
@click.option("--rounds", type=click.IntRange(1, 100), default=7, help="Samples of each figure.")
def benchmark(short: int, long: int, nodes: int, rounds: int) -> Report:
    """The cost of a scheduling pass, with a thousand tasks waiting and with a million."""
    if long <= short:
        raise click.BadParameter("it must be more than --short", param_hint="--long")
    report = Report()
    for label in SHAPES:
        measure_passes(report, label, nodes, short, long, rounds)
    name = f"Free slots until a high job starts, behind {SWEEP_TASKS:,} tasks"
    report.add(name, "slots", [slots_until_high_starts(nodes)], at_most=1)
    report.notes.append(
        f"{nodes} simulated nodes of {NODE_CPUS} CPUs, all full, and {USERS} users in 2 projects."
    )
    return report
