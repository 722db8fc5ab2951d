"""Why a task waits, in Slurm's words. Nothing is kept up to date for this: it is worked out."""

from collections import defaultdict

from dsec.indices import IndexSet
from dsec.scheduler import room
from dsec.scheduler.accounts import Excess
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.groups import group_of, with_their_groups
from dsec.scheduler.lanes import Lane
from dsec.scheduler.model import Job, Node
from dsec.scheduler.priority import Priorities
from dsec.scheduler.quotas import Quotas, wanted_by

ADMIN_HELD = "JobHeldAdmin"
HELD = "JobHeldUser"
IMPORTING = "Importing"
DEPENDENCY = "Dependency"
NEVER = "DependencyNeverSatisfied"
BEGIN_TIME = "BeginTime"
THROTTLED = "JobArrayTaskLimit"
QUOTA = {
    "sandboxes": "AssocGrpJobsLimit",
    "cpu_millis": "AssocGrpCpuLimit",
    "memory_bytes": "AssocGrpMemLimit",
}
NO_NODE = "ReqNodeNotAvail"
PRESSURE = "NodePressure"
RESOURCES = "Resources"
PRIORITY = "Priority"


def _set_aside(job: Job) -> dict[str, IndexSet]:
    by_admin = job.held & job.admin_held
    return {ADMIN_HELD: by_admin, HELD: job.held - by_admin, IMPORTING: job.importing}


class Reasons:
    """Holds until the next event. It goes through the heads of the queues as a pass would."""

    def __init__(self, cluster: Cluster, now: float) -> None:
        self._quiesced = cluster.quiesced
        self._now = now
        self._next_in_line: set[Job] = set()
        self._under_pressure: dict[Lane, bool] = {}
        # The quota that holds up each queue, by the job at its head.
        self._excesses: dict[Job, Excess] = {}
        heads = {queue.jobs[0]: queue.lane for queue in cluster.lanes.current() if queue.lane.nodes}
        quotas = Quotas()
        claimed: dict[str, set[Node]] = defaultdict(set)
        for job in sorted(heads, key=Priorities(cluster, now).order):
            lane = heads[job]
            if excess := quotas.excess(job):
                self._excesses[job] = excess
            elif lane not in self._under_pressure:
                self._under_pressure[lane] = job.needs.shared and all(
                    n.pressure for n in lane.nodes
                )
                pools = [claimed[pool] for pool in room.demand_of(job.needs)]
                if set(lane.nodes).difference(*pools):
                    self._next_in_line.add(job)
                for nodes in pools:
                    nodes.update(lane.nodes)
            quotas.keep(job)

    def of_job(self, job: Job) -> dict[str, IndexSet]:
        """All its tasks that wait, by their reason."""
        never = job.blocked & job.gate.never if job.gate else IndexSet()
        found = _set_aside(job)
        if job.blocked:
            found |= {NEVER: never, DEPENDENCY: job.blocked - never}
        ready = job.ready
        for reason in (ADMIN_HELD, HELD, IMPORTING) if job.group_size > 1 else ():
            found[reason] |= ready & with_their_groups(job, found[reason])
            ready -= found[reason]
        if ready:
            found[self.of_ready(job)] = ready
        return {reason: indices for reason, indices in found.items() if indices}

    def of_waiting(self, job: Job, index: int) -> str:
        if index in job.held:
            return ADMIN_HELD if index in job.admin_held else HELD
        if job.gate and index in job.blocked:
            return NEVER if index in job.gate.never else DEPENDENCY
        if index in job.importing:
            return IMPORTING
        for reason, tasks in _set_aside(job).items() if job.group_size > 1 else ():
            if tasks and any(member in tasks for member in group_of(job, index)):
                return reason
        return self.of_ready(job)

    def of_ready(self, job: Job) -> str:
        """Why the job's tasks wait that nothing holds up but the job's turn."""
        if job.obstacle:
            return job.obstacle
        if job.begin_at > self._now:
            return BEGIN_TIME
        if job.throttled:
            return THROTTLED
        if job.queue is None:  # The rest of its group is on its way back, or a pass is due.
            return RESOURCES
        if excess := self.quota_of(job):
            return QUOTA[excess.resource]
        if self._quiesced or not job.queue.lane.nodes:
            return NO_NODE
        if self._under_pressure.get(job.queue.lane):
            return PRESSURE
        return RESOURCES if job in self._next_in_line else PRIORITY

    def quota_of(self, job: Job) -> Excess | None:
        if job.queue is None or not job.account.limited:
            return None
        if not job.queue.lane.nodes:
            return job.account.beyond_quota(wanted_by(job))
        return Quotas().excess(job) or self._excesses.get(job.queue.jobs[0])
