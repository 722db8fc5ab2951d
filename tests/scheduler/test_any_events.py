"""Whatever happens in whatever order, the invariants hold and each task ends exactly once."""

from contextlib import suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from dsec.errors import InvalidRequest
from dsec.indices import IndexSet
from dsec.scheduler import attempts, cycles, invariants, jobs, nodes, projects, sharing
from dsec.scheduler.decisions import (
    CancelWaiting,
    Conclude,
    FailWaiting,
    JobEnded,
    Place,
    RecordStart,
)
from dsec.scheduler.groups import could_ever_fit
from dsec.scheduler.model import Job
from dsec.scheduler.policy import Project
from dsec.spec import Dependencies, Dependency
from dsec.states import UNFINISHED, State
from dsec.units import GIB
from tests.scheduler.world import World

NAMES = st.sampled_from("ab")
PICK = st.integers(0, 1000)
INDICES = st.just(IndexSet(range(50))) | st.sets(st.integers(0, 8)).map(IndexSet)
CPUS = {"a": 2, "b": 3}
OVERCOMMIT = {"cpu_overcommit": 20, "memory_overcommit": 5}
KINDS = {
    "batch": {},
    "oversubscribed": {},
    "foreground": {"runs_once": True},
    "interactive": {"runs_once": True, "interactive": True},
    "groups": {"runs_once": True, "interactive": True},
}
QOS = st.sampled_from(["low", "normal", "high"])
LINKS = st.lists(
    st.tuples(
        st.sampled_from(["after", "afterok", "afternotok", "afterany", "aftercorr", "singleton"]),
        PICK,
        st.sampled_from([None, 0]),
    ),
    max_size=2,
)


class Events(RuleBasedStateMachine):
    """Beside the scheduler it keeps the books that a database would, from the decisions alone."""

    def __init__(self):
        super().__init__()
        self.world = World()
        self.cluster = self.world.cluster
        self.jobs, self.sizes = [], {}
        self.ended, self.concluded = set(), {}
        # Tasks that a client may have talked to, and starts that are not yet committed.
        self.seen, self.unrecorded = set(), []
        self.unbuilt = set()

    def book(self, decisions):
        for decision in decisions:
            match decision:
                case Place(attempt):
                    assert attempt.id[:2] not in self.ended | self.seen | self.unbuilt
                    assert attempt.id.number == self.concluded.get(attempt.id[:2], 0) + 1
                case RecordStart(attempt):
                    assert (attempt.state is State.RUNNING) == attempt.job.shows_starts_early
                    self.seen.add(attempt.id[:2])
                    self.unrecorded.append(attempt)
                case Conclude(attempt, outcome, state, _):
                    if attempt[:2] in self.seen:
                        assert state.is_final
                        assert outcome.started_at is not None
                    assert attempt.number == self.concluded.get(attempt[:2], 0) + 1
                    self.concluded[attempt[:2]] = attempt.number
                    if state.is_final:
                        self.end_task(attempt[:2])
                case CancelWaiting(job_id, indices) | FailWaiting(job_id, indices):
                    for index in indices:
                        self.end_task((job_id, index))
                case JobEnded(job_id):
                    assert all((job_id, i) in self.ended for i in range(self.sizes[job_id]))

    def end_task(self, task):
        assert task not in self.ended
        self.ended.add(task)
        self.unbuilt.discard(task)

    def placed(self):
        return [a for node in self.cluster.nodes.values() for a in node.attempts.values()]

    @initialize()
    def start(self):
        for name, cpus in CPUS.items():
            self.world.join(name, cpus, **OVERCOMMIT)

    @rule(
        count=st.sampled_from([1, 3, 40]),
        cpus=st.sampled_from([1, 1, 2, 3]),
        kind=st.sampled_from(["batch", "interactive", *KINDS]),
        by_row=st.booleans(),
        unbuilt=st.just(IndexSet()) | INDICES,
        nodelist=st.frozensets(NAMES),
        ls=st.booleans(),
        qos=QOS,
        links=st.just([]) | LINKS,
        fields=st.fixed_dictionaries(
            {},
            optional={
                "nice": st.integers(-1, 1),
                "throttle": st.integers(1, 4),
                "retries": st.just(1),
                "requeue": st.just(False),
                "hold": st.just(True),
                "project": st.sampled_from(["p", "p/q"]),
                "time_limit_s": st.sampled_from([5, 50]),
                "begin_at": st.just(20),
            },
        ),
    )
    def submit(self, count, cpus, kind, by_row, unbuilt, nodelist, ls, qos, links, fields):
        row_gib = [1 + 3 * index % 8 for index in range(count)] if by_row else None
        needs = {"nodelist": nodelist, "shared": kind not in ("batch", "foreground")}
        needs["latency_sensitive"] = ls
        fields |= {"qos": qos, "dependencies": self.dependencies(links), "ended": self.jobs}
        if kind == "groups":
            fields |= {"group_size": {40: 2}.get(count, count), "throttle": 0}
        job = self.world.submit(count, cpus, 1, row_gib, needs=needs, **fields | KINDS[kind])
        jobs.on_importing(self.cluster, job, unbuilt)
        self.unbuilt |= {(job.id, index) for index in unbuilt if index < count}
        self.jobs.append(job)
        self.sizes[job.id] = count
        self.schedule()

    def dependencies(self, links):
        on = [
            Dependency(kind=kind, job_id=1 + pick % len(self.jobs), index=index)
            if self.jobs and kind != "singleton"
            else Dependency(kind="singleton")
            for kind, pick, index in links
        ]
        return Dependencies(on=tuple(on), any_one=bool(links and links[0][1] % 2))

    @precondition(lambda self: self.cluster.jobs)
    @rule(pick=PICK, qos=QOS, links=LINKS, name=st.sampled_from(["", "other"]))
    def update(self, pick, qos, links, name):
        job = list(self.cluster.jobs.values())[pick % len(self.cluster.jobs)]
        on = self.dependencies(links)
        wanted = Job(id=job.id, needs=job.needs, qos=qos, name=name, dependencies=on)
        with suppress(InvalidRequest):
            cycles.check(self.cluster, job, wanted)
            self.book(jobs.on_updated(self.cluster, job, wanted, self.jobs))

    @rule(path=st.sampled_from(["p", "p/q"]), sandboxes=st.sampled_from([None, 0, 2, 5]))
    def set_quota(self, path, sandboxes):
        projects.on_projects(self.cluster, {path: Project(sandboxes=sandboxes)})

    @precondition(placed)
    @rule(pick=PICK, state=st.sampled_from(["paused", "waking", "running"]))
    def rest(self, pick, state):
        attempt = self.placed()[pick % len(self.placed())]
        if attempt.started_at is not None and not attempt.preempted:
            self.book(self.world.rest(attempt, state, "user"))

    @rule()
    def obey(self):
        for attempt in self.placed():
            if attempt.ordered:
                self.world.rest(attempt, "paused" if attempt.ordered == "pause" else "running")

    @rule()
    def schedule(self):
        self.world.now += 1
        had_backlog = {node for node in self.cluster.nodes.values() if node.has_backlog}
        placed = self.world.place()
        self.book(self.world.decisions)
        for attempt in placed:
            assert attempt.node.usable
            assert attempt.needs.allows(attempt.node.name, attempt.node.offer)
            assert attempt.needs.fits(attempt.node.offer)
            node = attempt.node
            if attempt.needs.shared:
                assert not node.pressure
                assert not node.refusing
                most = sharing.most_starting(node.offer)
                assert node.shared_starting <= most or any(a.forming for a in placed)
                assert node.shared.cpu_millis <= 20 * node.offer.cpu_millis
                assert node.shared.memory_bytes <= 5 * node.offer.memory_bytes
        had_backlog |= {attempt.node for attempt in placed if attempt.ahead}
        assert {node for node in self.cluster.nodes.values() if node.has_backlog} <= had_backlog

    @precondition(placed)
    @rule(pick=PICK, event=st.sampled_from(["start", "refuse", *sorted(set(State) - UNFINISHED)]))
    def report(self, pick, event):
        attempt = self.placed()[pick % len(self.placed())]
        if event == "start":
            self.book(attempts.on_started(self.cluster, attempt.node.name, attempt.id, 0))
        elif event == "refuse":
            self.book(attempts.on_refused(self.cluster, attempt.node.name, attempt.id))
        else:
            self.book(self.world.end(attempt, event))

    @precondition(placed)
    @rule()
    def start_all(self):
        for attempt in self.placed():
            self.book(attempts.on_started(self.cluster, attempt.node.name, attempt.id, 0))

    @precondition(lambda self: self.unrecorded)
    @rule()
    def commit(self):
        while self.unrecorded:
            attempts.on_start_recorded(self.unrecorded.pop())

    @rule(name=NAMES, pressure=st.sampled_from(["", "short of memory"]), gib=st.integers(0, 8))
    def beat(self, name, pressure, gib):
        self.world.beat(name, pressure=pressure, shared_memory_bytes=gib * GIB)

    @precondition(lambda self: any(job.interactive for job in self.cluster.jobs.values()))
    @rule(pick=PICK, indices=INDICES)
    def finish(self, pick, indices):
        found = [job for job in self.cluster.jobs.values() if job.interactive]
        self.book(jobs.on_finish(self.cluster, found[pick % len(found)], indices))

    @precondition(placed)
    @rule()
    def run_short_tasks(self):
        for _ in range(3):
            for attempt in self.placed()[:3]:
                self.book(self.world.end(attempt, took_s=0.02))
            self.schedule()

    @precondition(lambda self: self.cluster.jobs)
    @rule(
        pick=PICK, indices=INDICES, verb=st.sampled_from(["cancel", "hold", "release", "requeue"])
    )
    def steer(self, pick, indices, verb):
        job = list(self.cluster.jobs.values())[pick % len(self.cluster.jobs)]
        arguments = (job, indices) if verb == "requeue" else (self.cluster, job, indices)
        self.book(getattr(jobs, f"on_{verb}")(*arguments))

    @precondition(lambda self: self.unbuilt)
    @rule(pick=PICK, indices=INDICES, fails=st.booleans())
    def end_build(self, pick, indices, fails):
        job = self.cluster.jobs[sorted(self.unbuilt)[pick % len(self.unbuilt)][0]]
        if fails:
            self.book(jobs.on_unbuildable(self.cluster, job, indices, "a bad archive"))
        else:
            jobs.on_built(self.cluster, job, indices)
            self.unbuilt -= {(job.id, index) for index in indices}

    @precondition(lambda self: self.ended)
    @rule(pick=PICK)
    def revive(self, pick):
        task = sorted(self.ended)[pick % len(self.ended)]
        if self.jobs[task[0] - 1].runs_once:
            return
        self.ended.remove(task)
        had = {task[1]: self.concluded.get(task, 0)}
        self.book(jobs.on_revive(self.cluster, self.jobs[task[0] - 1], had, self.jobs))

    @rule(name=NAMES, incarnation=st.sampled_from(["first", "second"]), keeps=st.integers(0, 5))
    def rejoin(self, name, incarnation, keeps):
        has = list(self.cluster.nodes[name].attempts)[:keeps]
        self.book(self.world.join(name, CPUS[name], incarnation=incarnation, has=has, **OVERCOMMIT))

    @rule(name=NAMES, event=st.sampled_from(["drop", "lose", "drain", "undrain", "problem"]))
    def disturb(self, name, event):
        if event == "drop":
            nodes.on_disconnected(self.cluster, name)
        elif event == "lose":
            self.book(nodes.on_lost(self.cluster, name, 0))
        elif event == "problem":
            nodes.on_problem(self.cluster, name, "the disk is full")
        else:
            self.book(nodes.on_drain(self.cluster, name, event == "drain"))

    @invariant()
    def the_books_agree(self):
        invariants.check(self.cluster)
        assert self.cluster.unfinished == sum(self.sizes.values()) - len(self.ended)

    def teardown(self):
        """Once the nodes are well and nothing is held, all that could ever run does."""
        for name in CPUS:
            has = list(self.cluster.nodes[name].attempts) if name in self.cluster.nodes else []
            self.book(self.world.join(name, 3, has=has, **OVERCOMMIT))
            nodes.on_drain(self.cluster, name, False)
        for job in list(self.cluster.jobs.values()):
            jobs.on_release(self.cluster, job, IndexSet(range(50)))
            jobs.on_built(self.cluster, job, IndexSet(range(50)))
            jobs.on_updated(self.cluster, job, Job(id=job.id, needs=job.needs, qos=job.qos))
        projects.on_projects(self.cluster, {})
        self.unbuilt.clear()
        self.schedule()
        while self.placed():
            for attempt in self.placed():
                self.book(self.world.end(attempt, took_s=0.02))
            self.schedule()
        for job in list(self.cluster.jobs.values()):
            assert not could_ever_fit(job.next_group.members, self.cluster.nodes.values())
            self.book(jobs.on_cancel(self.cluster, job, job.indices))
        assert len(self.ended) == sum(self.sizes.values())


TestEvents = Events.TestCase
TestEvents.settings = settings(
    derandomize=True, max_examples=100, stateful_step_count=40, deadline=None
)
