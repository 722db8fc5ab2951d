"""The tree of projects, with users as its leaves: what each has placed, and has used of late."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dsec.scheduler.model import Attempt, Job
from dsec.scheduler.policy import Project

Resource = Literal["sandboxes", "cpu_millis", "memory_bytes"]
# In the order of these three.
Amounts = tuple[int, int, int]
_RESOURCES: tuple[Resource, ...] = ("sandboxes", "cpu_millis", "memory_bytes")
NOTHING: Amounts = (0, 0, 0)
_NO_TERMS = Project()


class Excess(NamedTuple):
    """A quota that is in the way."""

    project: str
    resource: Resource
    limit: int


class Standing(NamedTuple):
    sandboxes: int
    cpu_millis: int
    memory_bytes: int
    usage_cpu_s: float


class Used(NamedTuple):
    project: str
    user: str
    cpu_s: float


@dataclass(slots=True, eq=False)
class Account:
    """A project, or one user in it. Every figure includes all that is below it."""

    project: str
    user: str | None
    parent: "Account | None" = field(repr=False)
    terms: Project = _NO_TERMS
    # Itself and all above it but the root, and those of them that have a quota.
    line: tuple["Account", ...] = field(default=(), repr=False)
    limited: tuple["Account", ...] = field(default=(), repr=False)
    # How many unfinished jobs it has, and the children that have any.
    jobs: int = 0
    active: dict["Account", None] = field(default_factory=dict, repr=False)

    sandboxes: int = 0
    cpu_millis: int = 0
    memory_bytes: int = 0
    # The charges of its attempts, in thousandths of a CPU.
    charge: int = 0

    # Events bring no time, so a change in the charge counts from the pass that follows it.
    settled_at: float = 0
    settled_charge: int = 0
    usage_cpu_s: float = 0
    unsettled_cpu_s: float = 0
    # A user's points for fair share, as of the last ranking.
    fair_share: int = 0

    def excess(self, wanted: Amounts, taken: Amounts) -> Excess | None:
        for resource, limit, more, used in zip(
            _RESOURCES, self.terms[1:], wanted, taken, strict=True
        ):
            if limit is not None and used + more > limit:
                return Excess(self.project, resource, limit)
        return None

    def beyond_quota(self, wanted: Amounts) -> Excess | None:
        """The quota that this would pass even if nothing else ran."""
        return next(filter(None, (above.excess(wanted, NOTHING) for above in self.limited)), None)


class Accounts:
    def __init__(self, half_life_s: float) -> None:
        self._mean_life_s = half_life_s / math.log(2)
        self.root = Account("", None, None)
        self._all: dict[tuple[str, str | None], Account] = {("", None): self.root}
        self._unsettled: set[Account] = set()

    def __iter__(self) -> Iterator[Account]:
        """Parents come before their children."""
        return iter(self._all.values())

    def _find(self, project: str, user: str | None = None) -> Account:
        account = self._all.get((project, user))
        if account is None:
            parent = self._find(project.rpartition("/")[0] if user is None else project)
            account = self._all[project, user] = Account(project, user, parent)
            account.line, account.limited = (account, *parent.line), parent.limited
        return account

    def set_projects(self, projects: Mapping[str, Project]) -> bool:
        """Returns whether a quota has changed."""
        kept = {above.project for path in projects for above in self._find(path).line}
        kept |= {account.project for account in self if account.jobs} | {""}
        self._all = {key: account for key, account in self._all.items() if key[0] in kept}
        changed = False
        for account in self:
            if account.user is None:
                terms = projects.get(account.project, _NO_TERMS)
                changed |= terms[1:] != account.terms[1:]
                account.terms = terms
            account.limited = tuple(a for a in account.line if a.terms[1:] != _NO_TERMS[1:])
        return changed

    def enter(self, job: Job) -> None:
        job.account = self._find(job.project, job.user)
        for account in job.account.line:
            account.jobs += 1
            (account.parent or self.root).active[account] = None

    def leave(self, job: Job) -> None:
        for account in job.account.line:
            account.jobs -= 1
            if not account.jobs:
                del (account.parent or self.root).active[account]

    def count(self, attempt: Attempt, times: int) -> None:
        needs = attempt.needs
        # One that was placed ahead mostly waits, so it pays at its end.
        charge = attempt.charge if attempt.holds_cpus and not attempt.ahead else 0
        for account in attempt.job.account.line:
            account.sandboxes += times
            account.cpu_millis += times * needs.cpu_millis
            account.memory_bytes += times * needs.memory_bytes
            account.charge += times * charge
        self._unsettled.add(attempt.job.account)

    def charge_once(self, attempt: Attempt, took_s: float) -> None:
        for account in attempt.job.account.line:
            account.unsettled_cpu_s += attempt.charge / 1000 * max(took_s, 0)
        self._unsettled.add(attempt.job.account)

    def settle(self, now: float) -> None:
        for user in self._unsettled:
            for account in user.line:
                account.usage_cpu_s = self.usage_cpu_s(account, now)
                account.settled_at, account.settled_charge = now, account.charge
                account.unsettled_cpu_s = 0
        self._unsettled.clear()

    def usage_cpu_s(self, account: Account, now: float) -> float:
        faded = -math.expm1(min(account.settled_at - now, 0) / self._mean_life_s)
        steady_cpu_s = account.settled_charge / 1000 * self._mean_life_s
        usage_cpu_s = account.usage_cpu_s + faded * (steady_cpu_s - account.usage_cpu_s)
        return usage_cpu_s + account.unsettled_cpu_s

    def standing(self, project: str, now: float) -> Standing:
        found = self._find(project)
        usage_cpu_s = self.usage_cpu_s(found, now)
        return Standing(found.sandboxes, found.cpu_millis, found.memory_bytes, usage_cpu_s)

    def saved(self, now: float) -> list[Used]:
        """Less than a millisecond is not worth a row."""
        return [
            Used(account.project, account.user, cpu_s)
            for account in self
            if account.user is not None and (cpu_s := self.usage_cpu_s(account, now)) >= 0.001
        ]

    def restore(self, rows: Iterable[Used], saved_at: float) -> None:
        for project, user, cpu_s in rows:
            for account in self._find(project, user).line:
                account.usage_cpu_s += cpu_s
                account.settled_at = saved_at
