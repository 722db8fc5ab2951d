"""Hands the scheduler the projects' shares and the quotas that it enforces."""

from dsec.dsecctld.controller import Controller
from dsec.scheduler import policy
from dsec.scheduler.projects import on_projects


def tell_scheduler(ctl: Controller) -> None:
    """Call at the start, and after each change."""
    tree = {
        name: policy.Project(
            shares=project.shares,
            sandboxes=project.quota.get("sandboxes"),
            cpu_millis=project.quota.get("cpu_millis"),
            memory_bytes=project.quota.get("memory_bytes"),
        )
        for name, project in ctl.projects.by_name.items()
    }
    on_projects(ctl.cluster, tree)
    ctl.journal.record()
