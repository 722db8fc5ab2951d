"""100,000 events on a shared cluster whose nodes come and go.

`audit.py` asserts at every decision that no node or quota is exceeded and no dependency is broken.
"""

import pytest

from dsec.scheduler import invariants
from dsec.scheduler.model import Purpose
from dsec.scheduler.policy import Project
from dsec.spec import Dependencies, Dependency
from dsec.units import GIB
from tests.scheduler.audit import Request
from tests.scheduler.simulation import SIZE, Simulation

EVENTS = 100_000
# The busy projects keep the first full. On the second there is room for a low QoS to be preempted.
MAIN = frozenset(f"main{number}" for number in range(9))
SPARE = frozenset({"spare0", "spare1"})
TREE = {
    "big": Project(shares=3),
    "small": Project(shares=1),
    "lab": Project(shares=4, cpu_millis=12_000),
    "lab/evals": Project(sandboxes=4),
    "lab/agents": Project(memory_bytes=16 * GIB),
    "guests": Project(),
}
USERS = {"big": ["ada", "ben", "cleo"], "small": ["dev"]}
KINDS = ["after", "afterok", "afternotok", "afterany", "aftercorr", "singleton"]
# By then its owner gives up on a job, most often since a dependency can never be met.
PATIENCE_S = 1500


class Workload:
    def __init__(self, seed):
        self.sim = sim = Simulation(seed, sorted(MAIN | SPARE), TREE)
        self.choice = sim.random.choice
        self.lab_jobs = []
        self.repeat(20, self.keep_busy)
        self.repeat(90, self.submit_to_lab)
        self.repeat(45, self.submit_as_guest)
        self.repeat(400, lambda: sim.lose(self.choice(sorted(MAIN | SPARE))))

    def repeat(self, mean_s, action):
        def act():
            if self.sim.events < EVENTS:
                action()
                self.sim.after(self.sim.random.expovariate(1 / mean_s), act)

        self.sim.after(0, act)

    def keep_busy(self):
        """Now and then with a task for a whole node, or a nice one, which could starve."""
        for project, users in USERS.items():
            mine = [r for r in self.sim.audit.unfinished.values() if r.project == project]
            waiting = sum(r.count - len(r.ended) - len(r.placed) for r in mine)
            for _ in range((150 - waiting) // 30):
                count, cpus, nice = self.choice(
                    [(1, 8, 0), (1, 1, 2), *[(40, 1, 0)] * 4, (20, 2, 0)]
                )
                request = Request(
                    count, cpus, cpus, project, self.choice(users), "normal", 40, MAIN
                )
                request.nice, request.time_limit_s = nice, self.choice([0, 55, 120])
                self.sim.submit(request)

    def submit_to_lab(self):
        choice = self.choice
        project = choice(["lab", "lab/evals", "lab/agents"])
        size = choice([1, 4, 8]), choice([1, 2, 4]), choice([1, 4, 8])
        request = Request(*size, project, "eve", "normal", 20, MAIN, name=choice("xyz"))
        request.gpus = choice([0, 0, 1, 2])
        request.begin_at = self.sim.now + choice([0, 0, 60])
        on = [self.dependency() for _ in range(choice([0, 1, 1, 2]) if self.lab_jobs else 0)]
        request.dependencies = Dependencies(on=tuple(on), any_one=choice([False, True]))
        self.lab_jobs.append(job := self.sim.submit(request))
        if on:
            self.sim.after(self.sim.random.uniform(0, PATIENCE_S), self.sim.cancel, job)

    def dependency(self):
        kind, target = self.choice(KINDS), self.choice(self.lab_jobs[-3:])
        if kind == "singleton":
            return Dependency(kind=kind)
        index = None if kind == "aftercorr" else self.choice([None, target.indices.last])
        delay_s = self.choice([0, 60]) if kind == "after" else 0
        return Dependency(kind=kind, job_id=target.id, index=index, delay_s=delay_s)

    def submit_as_guest(self):
        choice = self.choice
        qos = choice(["low", "low", "high"])
        size = choice([4, 8]), choice([1, 2]), choice([2, 8])
        request = Request(*size, "guests", "gus", qos, 45 if qos == "low" else 15, SPARE)
        if choice([False, True]):
            request.interactive, request.group_size = True, choice([1, 4])
            request.latency_sensitive = choice([False, False, True])
        self.sim.submit(request)


@pytest.fixture(scope="module")
def sim():
    sim = Workload(seed=1).sim
    while sim.events < EVENTS:
        for _ in range(100):
            sim.step()
        invariants.check(sim.cluster)
    sim.busy_cpu_s, sim.busy_until = sim.audit.cpu_s.copy(), sim.now
    while sim.step():
        pass
    return sim


def test_every_limit_and_every_mishap_came_into_play(sim):
    limits = *SIZE, "sandboxes", "cpu_millis", "memory_bytes"
    assert min(sim.audit.reached[each] for each in (*limits, *KINDS)) >= 10, sim.audit.reached
    mishaps = "lost node", "Withdraw", "Pause", "Resume", Purpose.PREEMPT, Purpose.REGROUP
    assert min(sim.seen[each] for each in (*mishaps, Purpose.DISBAND)) >= 5, sim.seen


def test_every_task_ends_and_nothing_is_left(sim):
    assert not sim.audit.unfinished
    assert not sim.cluster.jobs
    invariants.check(sim.cluster)


def test_nothing_starves_within_a_qos(sim):
    """One that starved would wait until the busy projects stop, which is for most of the run."""
    waits_s = [
        request.first_placed_at - request.submitted_at
        for request in sim.audit.requests.values()
        if request.qos == "normal" and not request.dependencies.on
    ]
    assert max(waits_s) < sim.busy_until / 10


def test_shares_of_3_to_1_get_that(sim):
    assert sim.busy_cpu_s["big"] / sim.busy_cpu_s["small"] == pytest.approx(3, rel=0.05)
