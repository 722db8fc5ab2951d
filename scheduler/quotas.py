"""Quotas during one pass. What a job waits for is kept from the jobs behind it."""

from collections.abc import Mapping

from dsec.scheduler.accounts import NOTHING, Account, Amounts, Excess
from dsec.scheduler.model import Job, Needs


def amounts_of(tasks: Mapping[Needs, int]) -> Amounts:
    return (
        sum(tasks.values()),
        sum(needs.cpu_millis * count for needs, count in tasks.items()),
        sum(needs.memory_bytes * count for needs, count in tasks.items()),
    )


def wanted_by(job: Job) -> Amounts:
    """By its next task, or its next group."""
    if job.next_group:
        return amounts_of(job.next_group.members)
    needs = job.needs_of(job.ready.first)
    return 1, needs.cpu_millis, needs.memory_bytes


class Quotas:
    def __init__(self) -> None:
        self._kept: dict[Account, Amounts] = {}

    def excess(self, job: Job, wanted: Amounts | None = None) -> Excess | None:
        if not job.account.limited:
            return None
        wanted = wanted or wanted_by(job)
        for account in job.account.limited:
            placed = account.sandboxes, account.cpu_millis, account.memory_bytes
            if excess := account.excess(wanted, _sum(placed, self._kept.get(account, NOTHING))):
                return excess
        return None

    def keep(self, job: Job, wanted: Amounts | None = None) -> None:
        """A job that one quota holds up has no claim yet on the others."""
        excess = self.excess(job, wanted)
        for account in job.account.limited:
            if excess is None or excess.project == account.project:
                kept = self._kept.get(account, NOTHING)
                self._kept[account] = _sum(kept, wanted or wanted_by(job))


def _sum(one: Amounts, other: Amounts) -> Amounts:
    return one[0] + other[0], one[1] + other[1], one[2] + other[2]
