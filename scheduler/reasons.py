"""Why a task waits, in Slurm's words. Nothing is kept up to date for this: it is worked out."""

from dsec.scheduler.cluster import Cluster
from dsec.scheduler.model import Job, Lane

HELD = "JobHeldUser"
IMPORTING = "Importing"
THROTTLED = "JobArrayTaskLimit"
NO_NODE = "ReqNodeNotAvail"
PRESSURE = "NodePressure"
RESOURCES = "Resources"
PRIORITY = "Priority"


class Reasons:
    """Holds until the next event."""

    def __init__(self, cluster: Cluster) -> None:
        self._quiesced = cluster.quiesced
        self._next_in_line: set[int] = set()
        self._under_pressure: set[Lane] = set()
        closed: dict[bool, set[str]] = {False: set(), True: set()}
        heads = [(ranks[0], lane) for lane, ranks in cluster.lanes.current().items()]
        for (_, job_id), lane in sorted(heads):
            if lane.nodes - closed[lane.shared]:
                self._next_in_line.add(job_id)
            closed[lane.shared] |= lane.nodes
            if lane.shared and all(cluster.nodes[name].pressure for name in lane.nodes):
                self._under_pressure.add(lane)

    def of_waiting(self, job: Job, index: int) -> str:
        if index in job.held:
            return HELD
        return IMPORTING if index in job.importing else self.of_ready(job)

    def of_ready(self, job: Job) -> str:
        """Why the job's tasks wait that could be placed."""
        if job.throttled:
            return THROTTLED
        if self._quiesced or not (job.lane and job.lane.nodes):
            return NO_NODE
        if job.lane in self._under_pressure:
            return PRESSURE
        return RESOURCES if job.id in self._next_in_line else PRIORITY
