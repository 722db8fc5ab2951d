"""What a job still waits for. `verdicts.py`, `gates.py` and `watches.py` work that out."""

from dsec.scheduler.cluster import Cluster
from dsec.scheduler.model import Job
from dsec.scheduler.verdicts import Verdict
from dsec.spec import Dependencies


def remaining(cluster: Cluster, job: Job) -> Dependencies:
    if job.id not in cluster.jobs or job.gate is None or not job.gate.unmet:
        return Dependencies()
    watches = job.gate.watches
    unmet = tuple(each for each, watch in watches.items() if watch.verdict is not Verdict.MET)
    return Dependencies(on=unmet, any_one=job.dependencies.any_one)
