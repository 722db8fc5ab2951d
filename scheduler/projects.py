"""What can happen to the tree of projects: it is replaced."""

from collections.abc import Mapping

from dsec.scheduler.cluster import Cluster
from dsec.scheduler.policy import Project


def on_projects(cluster: Cluster, projects: Mapping[str, Project]) -> None:
    """All of them, by path. What runs beyond a lowered quota runs on."""
    if cluster.accounts.set_projects(projects):
        cluster.lanes.regroup()
