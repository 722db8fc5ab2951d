"""Short ways to say what happens to a scheduler."""

from dsec.indices import IndexSet
from dsec.link import VERSION, Heartbeat, Hello, Offer, Outcome
from dsec.scheduler import attempts, invariants, jobs, nodes
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.decisions import Place, RecordStart
from dsec.scheduler.model import Job, Needs, PerTask
from dsec.scheduler.placement import place
from dsec.scheduler.reasons import Reasons
from dsec.states import State
from dsec.units import GIB


class World:
    def __init__(self, max_requeues=2):
        self.cluster = Cluster(max_requeues)
        self.last_id = 0

    def join(self, name="a", cpus=2, gib=8, incarnation="first", has=(), **offer):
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

    def submit(self, count=1, cpus=1, gib=1, row_gib=None, hold=False, needs=None, **fields):
        self.last_id += 1
        indices = IndexSet(range(count))
        job = Job(
            id=self.last_id,
            needs=Needs(cpus * 1000, gib * GIB, **needs or {}),
            task_memory_bytes=row_gib and PerTask(indices, [size * GIB for size in row_gib]),
            **{"held" if hold else "ready": indices},
            **fields,
        )
        jobs.on_submitted(self.cluster, job)
        return job

    def create(self, count=1, cpus=1, gib=1, **fields):
        """An interactive job."""
        fields |= {"interactive": True, "runs_once": True}
        return self.submit(count, cpus, gib, needs={"shared": True}, **fields)

    def start(self, *placed):
        for attempt in placed:
            for decision in attempts.on_started(self.cluster, attempt.node.name, attempt.id, 0):
                assert isinstance(decision, RecordStart)
                attempts.on_start_recorded(attempt)

    def beat(self, name="a", **fields):
        return nodes.on_heartbeat(self.cluster, name, Heartbeat(load=0, **fields))

    def place(self):
        """The attempts that a pass placed. `decisions` then holds all that it decided."""
        self.decisions = place(self.cluster)
        invariants.check(self.cluster)
        return [decision.attempt for decision in self.decisions if isinstance(decision, Place)]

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
        return Reasons(self.cluster).of_ready(job)
