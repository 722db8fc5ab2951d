"""Books on a simulated cluster, kept from decisions and reports, not from the scheduler."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from dsec.spec import Dependencies
from dsec.states import State


@dataclass
class Request:
    """A job as it was submitted."""

    count: int
    cpus: int
    gib: int
    project: str
    user: str
    qos: str
    takes_s: float
    nodes: frozenset[str]
    time_limit_s: int = 0
    gpus: int = 0
    interactive: bool = False
    latency_sensitive: bool = False
    group_size: int = 1
    nice: int = 0
    name: str = ""
    begin_at: float = 0
    dependencies: Dependencies = field(default_factory=Dependencies)

    submitted_at: float = 0
    # By index.
    placed: set = field(default_factory=set)
    started: dict = field(default_factory=dict)
    ended: dict = field(default_factory=dict)
    first_placed_at: float | None = None

    @property
    def done(self):
        return len(self.ended) == self.count

    def holding(self, paused=False):
        cpus = "cpus" if self.latency_sensitive or not self.interactive else "shared cpus"
        room = {cpus: self.cpus, "shared gib" if self.interactive else "gib": self.gib}
        return {"gpus": self.gpus} | ({} if paused else room)


class Audit:
    def __init__(self, size, projects):
        self.size, self.projects = size, projects
        self.requests = {}
        self.unfinished = {}
        self.on_node = defaultdict(Counter)
        self.in_project = defaultdict(Counter)
        self.attempts = {}
        self.cpu_s = Counter()
        # How often each limit was reached, to show that it was put to the test.
        self.reached = Counter()

    def submitted(self, job_id, request):
        self.requests[job_id] = self.unfinished[job_id] = request

    def placed(self, attempt, node, now):
        request = self.requests[attempt.job_id]
        assert attempt.task_index not in request.placed | request.ended.keys()
        assert node in request.nodes
        assert now >= request.begin_at
        if on := request.dependencies.on:
            met = [self._is_met(dependency, attempt, now) for dependency in on]
            assert any(met) if request.dependencies.any_one else all(met), (attempt, on)
            self.reached.update(dependency.kind for dependency in on)
        request.placed.add(attempt.task_index)
        request.first_placed_at = request.first_placed_at or now
        self.attempts[attempt] = node, now, {}
        self.hold(attempt, paused=False)
        self._count_quota(request, 1)

    def hold(self, attempt, paused):
        node, since, before = self.attempts[attempt]
        holding = self.requests[attempt.job_id].holding(paused)
        self.attempts[attempt] = node, since, holding
        self.on_node[node].subtract(before)
        self.on_node[node].update(holding)
        for pool in holding:
            assert self.on_node[node][pool] <= self.size[pool], f"{node} has too few {pool}"
            self.reached[pool] += self.on_node[node][pool] == self.size[pool]

    def started(self, attempt, now):
        self.requests[attempt.job_id].started[attempt.task_index] = now

    def left(self, attempt, state, now):
        request = self.requests[attempt.job_id]
        node, since, holding = self.attempts.pop(attempt)
        self.on_node[node].subtract(holding)
        self._count_quota(request, -1)
        self.cpu_s[request.project] += request.cpus * (now - since)
        request.placed.remove(attempt.task_index)
        if state.is_final:
            self.ended(attempt.job_id, attempt.task_index, state, now)
        else:
            request.started.pop(attempt.task_index, None)

    def ended(self, job_id, index, state, now):
        request = self.requests[job_id]
        assert index not in request.ended
        request.ended[index] = state
        request.started.setdefault(index, now)
        if request.done:
            del self.unfinished[job_id]

    def _count_quota(self, request, times):
        amounts = {"sandboxes": 1, "cpu_millis": request.cpus * 1000}
        amounts["memory_bytes"] = request.gib * 2**30
        for path, project in self.projects.items():
            if f"{request.project}/".startswith(f"{path}/"):
                for resource, amount in amounts.items():
                    self.in_project[path][resource] += times * amount
                    if (limit := getattr(project, resource)) is not None:
                        assert self.in_project[path][resource] <= limit, f"{path} is over quota"
                        self.reached[resource] += self.in_project[path][resource] == limit

    def _is_met(self, dependency, attempt, now):
        kind, mine = dependency.kind, self.requests[attempt.job_id]
        if kind == "singleton":
            return not any(
                (other.user, other.project, other.name) == (mine.user, mine.project, mine.name)
                for job_id, other in self.unfinished.items()
                if job_id < attempt.job_id
            )
        target = self.requests[dependency.job_id]
        indices = range(target.count) if dependency.index is None else [dependency.index]
        if kind == "aftercorr" and min(mine.count, target.count) > 1:
            indices = [attempt.task_index] if attempt.task_index in indices else indices
        if kind == "after":
            return all(
                index in target.started and target.started[index] + dependency.delay_s <= now
                for index in indices
            )
        if not all(index in target.ended for index in indices):
            return False
        is_ok = all(target.ended[index] is State.COMPLETED for index in indices)
        return kind == "afterany" or is_ok != (kind == "afternotok")
