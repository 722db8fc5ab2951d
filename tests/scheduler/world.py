"""Short ways to say what happens to a scheduler."""

from dsec.config import Config
from dsec.indices import IndexSet
from dsec.link import VERSION, Heartbeat, Hello, Offer, Outcome, Rest
from dsec.scheduler import attempts, invariants, jobs, nodes, pauses
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.decisions import Place, RecordStart
from dsec.scheduler.model import Job, Needs, PerTask
from dsec.scheduler.placement import place
from dsec.scheduler.policy import Policy
from dsec.scheduler.reasons import Reasons
from dsec.states import State
from dsec.units import GIB


class World:
    def __init__(self, max_requeues=2, **policy):
        self.cluster = Cluster(max_requeues, Policy(**{"qos": Config().qos} | policy))
        self.now = 0
        self.jobs = {}
        self.last_id = 0

    def join(self, name="a", cpus=2, gib=8, incarnation="first", has=(), **offer):
        offer = {"latency_classes": "idle"} | offer
        hello = Hello(
            version=VERSION,
            release="test",
            name=name,
            pid=1,
            cluster_id="",
            incarnation=incarnation,
            offer=Offer(
                cpu_millis=cpus * 1000, memory_bytes=gib * GIB, backends=("container",), **offer
            ),
            unix_url="",
            attempts=tuple(has),
        )
        return nodes.on_joined(self.cluster, hello, 0)

    def submit(
        self, count=1, cpus=1, gib=1, row_gib=None, hold=False, needs=None, ended=(), **fields
    ):
        self.last_id += 1
        indices = IndexSet(range(count))
        fields = {"qos": "normal", "submitted_at": self.now, "is_array": count > 1} | fields
        job = Job(
            id=self.last_id,
            indices=IndexSet(range(count)),
            needs=Needs(cpus * 1000, gib * GIB, **needs or {}),
            task_memory_bytes=row_gib and PerTask(indices, [size * GIB for size in row_gib]),
            **{"held" if hold else "ready": indices},
            **fields,
        )
        self.jobs[job.id] = job
        jobs.on_submitted(self.cluster, job, ended=ended)
        return job

    def create(self, count=1, cpus=1, gib=1, needs=None, **fields):
        """An interactive job."""
        fields |= {"interactive": True, "runs_once": True}
        return self.submit(count, cpus, gib, needs={"shared": True, **(needs or {})}, **fields)

    def start(self, *placed):
        for attempt in placed:
            node = attempt.node.name
            for decision in attempts.on_started(self.cluster, node, attempt.id, self.now):
                assert isinstance(decision, RecordStart)
                attempts.on_start_recorded(decision.attempt)

    def run(self):
        """Place and start."""
        placed = self.place()
        self.start(*placed)
        return placed

    def rest(self, attempt, state="paused", cause="preempted", **fields):
        cause = None if state == "running" else cause
        rest = Rest(attempt=attempt.id, state=state, cause=cause, **fields)
        return pauses.on_rest(self.cluster, attempt.node.name, rest)

    def decided(self, kind):
        """The attempts of the last pass's decisions of this kind."""
        return [decision.attempt for decision in self.decisions if isinstance(decision, kind)]

    def beat(self, name="a", **fields):
        return nodes.on_heartbeat(self.cluster, name, Heartbeat(load=0, **fields))

    def place(self):
        """The attempts that a pass placed. `decisions` then holds all that it decided."""
        self.decisions = place(self.cluster, self.now)
        invariants.check(self.cluster)
        return self.decided(Place)

    def end(self, attempt, state=State.COMPLETED, took_s=10):
        outcome = Outcome(state=state, started_at=0, ended_at=took_s)
        return attempts.on_ended(self.cluster, attempt.node.name, attempt.id, outcome)

    def prove_short(self, job):
        """Returns the attempts of the first pass that places ahead."""
        while not any(attempt.ahead for attempt in self.place()):
            for attempt in list(job.placed.values()):
                self.end(attempt, took_s=0.01)
        return list(job.placed.values())

    def reason(self, job):
        return ",".join(self.reasons(job))

    def reasons(self, job):
        found = Reasons(self.cluster, self.now).of_job(job)
        return {reason: str(indices) for reason, indices in found.items()}
