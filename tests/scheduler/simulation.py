"""Plays the controller and the nodes to the real scheduler, in simulated time."""

from collections import Counter
from heapq import heappop, heappush
from itertools import count
from random import Random

from dsec.indices import IndexSet
from dsec.link import Outcome
from dsec.scheduler import attempts, decisions, jobs, nodes, projects
from dsec.scheduler.placement import next_due, place
from dsec.states import State
from tests.scheduler.audit import Audit
from tests.scheduler.world import World

SIZE = {"cpus": 8, "gib": 32, "gpus": 2, "shared cpus": 8, "shared gib": 32}
GRACE_S = 10
# As in the controller, one pass follows the events that come close together.
GATHER_S = 1.5


class Simulation:
    def __init__(self, seed, node_names, tree):
        self.random = Random(seed)
        self.world = World(max_requeues=5, half_life_s=3600, seed=seed)
        self.cluster = self.world.cluster
        self.audit = Audit(SIZE, tree)
        self.events = 0
        self.seen = Counter()
        self._agenda, self._tiebreak = [], count()
        # What each attempt does next on its node. An earlier plan for it is void.
        self._plans = {}
        self._due = None
        projects.on_projects(self.cluster, tree)
        for name in node_names:
            self.join(name)

    @property
    def now(self):
        return self.world.now

    def after(self, delay_s, action, *arguments):
        entry = self.now + delay_s, next(self._tiebreak), action, arguments
        heappush(self._agenda, entry)

    def step(self):
        """The events of one moment, and a pass. Returns False once nothing more will happen."""
        if not self._agenda:
            return False
        until = self._agenda[0][0] + GATHER_S
        while self._agenda and self._agenda[0][0] <= until:
            self.world.now, _, action, arguments = heappop(self._agenda)
            self.events += action(*arguments) is not False
        self.carry_out(place(self.cluster, self.now))
        if (due := next_due(self.cluster)) not in (None, self._due):
            self._due = due
            heappush(self._agenda, (due, next(self._tiebreak), lambda: None, ()))
        return True

    def submit(self, request):
        request.submitted_at = self.now
        needs = {
            "partition_nodes": request.nodes,
            "latency_sensitive": request.latency_sensitive,
            "gres": (("gpu", request.gpus),) if request.gpus else (),
        }
        names = "project user qos time_limit_s group_size nice name begin_at dependencies"
        job = (self.world.create if request.interactive else self.world.submit)(
            request.count,
            request.cpus,
            request.gib,
            needs=needs,
            ended=[self.world.jobs[d.job_id] for d in request.dependencies.on if d.job_id],
            **{name: getattr(request, name) for name in names.split()},
        )
        self.audit.submitted(job.id, request)
        return job

    def cancel(self, job):
        if job.id in self.cluster.jobs:
            self.carry_out(jobs.on_cancel(self.cluster, job, IndexSet(range(len(job.indices)))))

    def join(self, name):
        offer = {"gres": {"gpu:a100": SIZE["gpus"]}, "cpu_overcommit": 1, "memory_overcommit": 1}
        self.carry_out(self.world.join(name, SIZE["cpus"], SIZE["gib"], str(self.now), **offer))

    def lose(self, name):
        if self.cluster.nodes[name].connected:
            self.seen["lost node"] += 1
            self.carry_out(nodes.on_lost(self.cluster, name, self.now))
            self.after(self.random.uniform(30, 300), self.join, name)

    def carry_out(self, decided):
        visible = Counter()
        for decision in decided:
            self.seen[type(decision).__name__] += 1
            match decision:
                case decisions.Place(attempt):
                    self.audit.placed(attempt.id, attempt.node.name, self.now)
                    self._plan(attempt, self.random.uniform(0.1, 1), self._boot)
                case decisions.RecordStart(attempt):
                    attempts.on_start_recorded(attempt)
                    self.audit.started(attempt.id, self.now)
                    size = self.audit.requests[attempt.id.job_id].group_size
                    visible[attempt.id.job_id, attempt.id.task_index // size, size] += 1
                case decisions.Stop(attempt):
                    self.seen[attempt.stopping] += 1
                    self._plan(attempt, self.random.uniform(0, GRACE_S), self._end, State.CANCELLED)
                case decisions.Pause(attempt):
                    self._plan(attempt, 0.5, self._paused)
                case decisions.Resume(attempt):
                    self.audit.hold(attempt.id, paused=False)
                    self._plan(attempt, 0.5, self._resumed)
                case decisions.Conclude(attempt_id, _, state, _):
                    self._left(attempt_id, state)
                case decisions.Withdraw(attempt_id):
                    self._left(attempt_id, State.PENDING)
                case decisions.CancelWaiting() | decisions.FailWaiting():
                    for index in decision.indices:
                        self.audit.ended(decision.job_id, index, State.CANCELLED, self.now)
        assert all(members == size for (*_, size), members in visible.items()), "groups are whole"

    def _left(self, attempt_id, state):
        del self._plans[attempt_id]
        self.audit.left(attempt_id, state, self.now)

    def _plan(self, attempt, delay_s, action, *arguments):
        def act():
            return self._plans.get(attempt.id) is act and action(attempt, *arguments)

        self._plans[attempt.id] = act
        self.after(delay_s, act)

    def _boot(self, attempt):
        node, luck = attempt.node.name, self.random.random()
        if luck < 0.01:
            self.carry_out(attempts.on_refused(self.cluster, node, attempt.id))
            self.after(5, self._beat, node)
        elif luck < 0.015:
            self._end(attempt, State.BOOT_FAIL)
        else:
            if not attempt.job.interactive:
                self.audit.started(attempt.id, self.now)
            self.carry_out(attempts.on_started(self.cluster, node, attempt.id, self.now))
            self._work(attempt)

    def _beat(self, node):
        self.world.beat(node)

    def _work(self, attempt):
        takes_s = self.audit.requests[attempt.id.job_id].takes_s * self.random.uniform(0.5, 1.5)
        state = State.FAILED if self.random.random() < 0.03 else State.COMPLETED
        if 0 < attempt.time_limit_s < takes_s:
            takes_s, state = attempt.time_limit_s, State.TIMEOUT
        self._plan(attempt, takes_s, self._end, state)

    def _paused(self, attempt):
        self.audit.hold(attempt.id, paused=True)
        self.carry_out(self.world.rest(attempt))

    def _resumed(self, attempt):
        self.carry_out(self.world.rest(attempt, "running"))
        self._work(attempt)

    def _end(self, attempt, state):
        outcome = Outcome(state=state, started_at=attempt.started_at, ended_at=self.now)
        self.carry_out(attempts.on_ended(self.cluster, attempt.node.name, attempt.id, outcome))
