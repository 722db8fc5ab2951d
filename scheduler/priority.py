"""The order of jobs: by QoS, and within one by age plus fair share, less nice.

All jobs age at one rate and a user's jobs have one fair share, so the order among a user's jobs
never changes. That is what lets them stay sorted.
"""

from typing import TYPE_CHECKING

from dsec.api import PriorityParts
from dsec.scheduler.fairshare import rank_users
from dsec.scheduler.model import Job
from dsec.scheduler.policy import Policy

if TYPE_CHECKING:
    from dsec.scheduler.cluster import Cluster

# The lowest goes first.
Order = tuple[int, float, int]

_DAY_S = 24 * 3600


def rank_of(job: Job, policy: Policy) -> tuple[float, int]:
    return job.nice + _waits_since(job) * policy.age_per_day / _DAY_S, job.id


def _waits_since(job: Job) -> float:
    return max(job.submitted_at, job.begin_at)


class Priorities:
    """Holds until the next event."""

    def __init__(self, cluster: "Cluster", now: float) -> None:
        self._policy = cluster.policy
        self._now = now
        self.user_count = rank_users(cluster.accounts, self._policy.fair_share_weight, now)

    def order(self, job: Job) -> Order:
        qos = self._policy.qos_named(job.qos)
        return -qos.priority, job.rank[0] - job.account.fair_share, job.id

    def parts(self, job: Job) -> PriorityParts:
        policy = self._policy
        qos = policy.qos_named(job.qos).priority * max(policy.fair_share_weight, 1)
        age = int(max(self._now - _waits_since(job), 0) * policy.age_per_day / _DAY_S)
        fair_share = job.account.fair_share
        total = qos + age + fair_share - job.nice
        return PriorityParts(qos=qos, age=age, fair_share=fair_share, nice=job.nice, total=total)
