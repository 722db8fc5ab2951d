"""Refuses at once what the queue has no room for, or what no node could ever run."""

from collections.abc import Mapping

from dsec.dsecctld.controller import Controller
from dsec.errors import InvalidRequest, LimitExceeded
from dsec.scheduler.model import Needs, Node
from dsec.units import format_size


def check_queue_has_room(ctl: Controller, *, jobs: int, tasks: int) -> None:
    if refusal := queue_refusal(ctl, jobs, tasks):
        raise refusal


def queue_refusal(ctl: Controller, jobs: int, tasks: int) -> LimitExceeded | None:
    limits = ctl.config.limits
    for what, queued, more, limit in (
        ("jobs", len(ctl.cluster.jobs) + len(ctl.arriving), jobs, limits.queued_jobs),
        ("tasks", ctl.cluster.unfinished + sum(ctl.arriving), tasks, limits.queued_tasks),
    ):
        if more and queued + more > limit:
            return LimitExceeded(
                f"the queue holds {queued:,} {what}, and {more:,} more would pass its limit of"
                f" {limit:,} (limits.queued_{what}); wait for some to end"
            )
    return None


def check_some_node_could(nodes: Mapping[str, Node], needs: Needs) -> None:
    """Nodes that are down or drained count, since they may return. So may a cluster's first."""
    if unknown := (needs.nodelist | needs.exclude) - nodes.keys():
        raise InvalidRequest(f"there is no node {min(unknown)!r}; dinfo lists them")
    if not nodes:
        return
    offers = [node.offer for name, node in nodes.items() if needs.allows(name, node.offer)]
    if any(map(needs.fits, offers)):
        return
    if offers:
        best = max(
            map(needs.capacity, offers),
            key=lambda size: (min(size[0] / needs.cpu_millis, size[1] / needs.memory_bytes), size),
        )
        raise InvalidRequest(
            f"no node could ever run a task of {_size(needs.cpu_millis, needs.memory_bytes)};"
            f" the largest that would fit is {_size(*best)}"
        )
    anyone = needs._replace(host_uid=None)
    if any(anyone.allows(name, node.offer) for name, node in nodes.items()):
        raise InvalidRequest(
            f"no node could ever touch the host's files as uid {needs.host_uid}, since they run as"
            " another user; submit a sealed job without binds or output files"
        )
    raise InvalidRequest(
        f"no node could ever run this: none that it may use has the {needs.backend} backend"
        if needs.nodelist - needs.exclude or (not needs.nodelist and nodes.keys() - needs.exclude)
        else "no node could ever run this: it excludes every node that it could use"
    )


def _size(cpu_millis: int, memory_bytes: int) -> str:
    cpus = "1 CPU" if cpu_millis == 1000 else f"{cpu_millis / 1000:g} CPUs"
    return f"{cpus} and {format_size(memory_bytes)} of memory"
