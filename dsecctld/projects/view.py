"""Whose jobs a caller may see, steer and enter."""

from dataclasses import dataclass
from typing import Self

from dsec.dsecctld.identity import Principal, Scope
from dsec.dsecctld.jobs import Header
from dsec.dsecctld.projects.tree import Projects, is_within, lineage
from dsec.errors import PermissionDenied


@dataclass(frozen=True, slots=True)
class View:
    """Holds nothing that changes, so a thread may use it."""

    principal: Principal
    # The projects that the caller manages, each with the time at which it was created.
    managed: dict[str, float]

    @classmethod
    def of(cls, projects: Projects, principal: Principal) -> Self:
        if principal.is_admin or Scope.MANAGE not in principal.scopes:
            return cls(principal, {})
        return cls(principal, projects.managed.get(principal.user, {}))

    @property
    def only_own(self) -> bool:
        """No other user's job is in it."""
        return not (self.principal.is_admin or self.managed)

    def sees(self, job: Header) -> bool:
        """To list, show and steer it."""
        principal = self.principal
        if principal.worker_task and job.terms.worker_task != principal.worker_task:
            return False
        if principal.project and not is_within(job.project, principal.project):
            return False
        if principal.may_touch(job.user):
            return True
        # A project that takes the name of one that was removed gets none of its history.
        return any(
            name in self.managed and self.managed[name] <= job.submitted_at
            for name in lineage(job.project)
        )

    def enters(self, job: Header) -> bool:
        """To reach its sandboxes, output, files, script and environment. No manager may."""
        principal, uid = self.principal, job.terms.host_uid
        if principal.is_admin:
            return True
        has_account = uid is None or (principal.account and principal.account.uid) == uid
        return job.user == principal.user and has_account and self.sees(job)

    def check_sees(self, job: Header) -> None:
        if self.sees(job):
            return
        if self.principal.worker_task:
            raise PermissionDenied(f"job {job.id} was not made by the task that has this token")
        if job.user == self.principal.user:
            raise PermissionDenied(
                f"job {job.id} is outside the project {self.principal.project},"
                " which is all that this token reaches"
            )
        raise PermissionDenied(f"job {job.id} belongs to another user")

    def check_enters(self, job: Header) -> None:
        self.check_sees(job)
        if self.enters(job):
            return
        if job.user == self.principal.user:
            raise PermissionDenied(f"job {job.id} uses a Unix account that this caller lacks")
        raise PermissionDenied(
            f"job {job.id} belongs to {job.user}; a manager may list and steer it, but not look in"
        )
