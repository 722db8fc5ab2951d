"""Which of a cluster's daemons run. The kernel is asked, so a hung daemon can't hang this."""

import os

from dsec import pidfile
from dsec.api import Report
from dsec.cluster import layout
from dsec.errors import PermissionDenied
from dsec.home import Home


class ControllerStatus(Report, frozen=True, kw_only=True):
    pid: int | None


class NodeStatus(Report, frozen=True, kw_only=True):
    name: str
    pid: int | None


class Status(Report, frozen=True, kw_only=True):
    url: str
    controller: ControllerStatus
    nodes: list[NodeStatus]

    @property
    def anything_runs(self) -> bool:
        return self.controller.pid is not None or any(node.pid is not None for node in self.nodes)


def status(home: Home) -> Status:
    try:
        controller = ControllerStatus(pid=pidfile.holder(home.pid_file))
        pids = dict.fromkeys(layout.remembered(home)) | running_nodes(home)
    except PermissionError:
        raise PermissionDenied(
            f"the cluster in {home.path} is another user's; `dinfo` shows its nodes"
        ) from None
    nodes = [NodeStatus(name=name, pid=pid) for name, pid in pids.items()]
    return Status(url=home.url, controller=controller, nodes=nodes)


def node_folders(home: Home) -> list[str]:
    """Every node that has ever run in this home, however it was started."""
    if not home.nodes.exists():
        return []
    names = [entry.name for entry in home.nodes.iterdir() if entry.is_dir()]
    return sorted(names, key=lambda name: (len(name), name))


def running_nodes(home: Home) -> dict[str, int]:
    pids = {name: pidfile.holder(home.node(name).pid_file) for name in node_folders(home)}
    return {name: pid for name, pid in pids.items() if pid is not None}


def sandbox_count(home: Home, name: str) -> int:
    try:
        return len(os.listdir(home.node(name).sandboxes))
    except (FileNotFoundError, NotADirectoryError):
        return 0
