"""Refuses at once what the queue has no room for, or what no node or quota could ever hold."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from dsec import constraints
from dsec.dsecctld import standing
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.jobs import RowLimits, Terms, Variant
from dsec.errors import InvalidRequest, LimitExceeded
from dsec.scheduler.groups import could_ever_fit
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


def check_could_run(ctl: Controller, project: str, terms: Terms, limits: RowLimits | None) -> None:
    """For each task by itself."""
    standing.check_time_limit(terms.longest_time_s(limits), terms.partitions, ctl.config)
    needs = terms.needs(limits, ctl.config)
    most_bytes = max(limits.memory_bytes if limits else (), default=terms.memory_bytes)
    sizes = {(variant.cpu_millis, variant.memory_bytes) for variant in terms.variants}
    for cpu_millis, memory_bytes in sizes or [(terms.cpu_millis, most_bytes)]:
        sized = needs._replace(cpu_millis=cpu_millis, memory_bytes=memory_bytes)
        _check_some_node_could(ctl.cluster.nodes, sized, terms)
        ctl.projects.check_fits(
            project, sandboxes=1, cpu_millis=cpu_millis, memory_bytes=memory_bytes
        )


def check_groups_could_run(
    ctl: Controller, project: str, terms: Terms, tasks: Sequence[Variant]
) -> None:
    """For interactive tasks that each could, in runs of `terms.group_size`."""
    needs, size = terms.needs(None, ctl.config), terms.group_size
    sizes = [(task.cpu_millis, task.memory_bytes) for task in tasks]
    for group in {tuple(sorted(sizes[at : at + size])) for at in range(0, len(sizes), size)}:
        members = {
            needs._replace(cpu_millis=cpu_millis, memory_bytes=memory_bytes): count
            for (cpu_millis, memory_bytes), count in Counter(group).items()
        }
        _check_group(ctl, project, Counter(members))


def _check_group(ctl: Controller, project: str, members: Counter[Needs]) -> None:
    cpu_millis = sum(needs.cpu_millis * count for needs, count in members.items())
    memory_bytes = sum(needs.memory_bytes * count for needs, count in members.items())
    if ctl.cluster.nodes and not could_ever_fit(members, ctl.cluster.nodes.values()):
        raise InvalidRequest(
            f"the nodes could never hold a group of {members.total():,} sandboxes at once, with"
            f" {_size(cpu_millis, memory_bytes)} in all; make the groups smaller"
        )
    ctl.projects.check_fits(
        project, sandboxes=members.total(), cpu_millis=cpu_millis, memory_bytes=memory_bytes
    )


def _check_some_node_could(nodes: Mapping[str, Node], needs: Needs, terms: Terms) -> None:
    """Nodes that are down or drained count, since they may return. So may a cluster's first."""

    def could(asked: Needs) -> Iterator[Node]:
        return (
            n for name, n in nodes.items() if asked.allows(name, n.offer) and asked.fits(n.offer)
        )

    if unknown := (needs.nodelist | needs.exclude) - nodes.keys():
        raise InvalidRequest(f"there is no node {min(unknown)!r}; dinfo lists them")
    if not nodes or any(could(needs)):
        return
    asked = Needs(0, 0, needs.backend)
    for field, why in _demands(nodes, needs, terms):
        asked = asked._replace(**{field: getattr(needs, field)})
        if not any(could(asked)):
            raise InvalidRequest(f"no node could ever {why}")
    best = max(
        (needs.capacity(node.offer) for node in could(asked)),
        key=lambda size: (min(size[0] / needs.cpu_millis, size[1] / needs.memory_bytes), size),
    )
    raise InvalidRequest(
        f"no node could ever run a task of {_size(needs.cpu_millis, needs.memory_bytes)};"
        f" the largest that would fit is {_size(*best)}"
    )


def _demands(nodes: Mapping[str, Node], needs: Needs, terms: Terms) -> list[tuple[str, str]]:
    """Each field of `Needs` but the size, with what to say if it rules out the last node."""
    offers = [node.offer for node in nodes.values()]
    features = {feature for offer in offers for feature in offer.features}
    unknown = constraints.features_in(needs.constraint) - features
    declared = ", ".join(sorted({f"{k}:{n}" for offer in offers for k, n in offer.gres.items()}))
    gres = ",".join(f"{name}:{count}" for name, count in needs.gres)
    partition, none = f"partition {' or '.join(terms.partitions)}", "run this: none that it may use"
    drop = "drop {} or its #SBATCH line".format
    return [
        ("backend", f"{none} has the {needs.backend} backend"),
        ("partition_nodes", f"run this: {partition} has no node that has joined and allows it"),
        ("nodelist", f"run this: none of those that it names is in {partition}"),
        ("exclude", "run this: it excludes every node that it could use"),
        (
            "host_uid",
            f"touch the host's files as uid {needs.host_uid}, since they run as another user"
            " or don't have those files; submit a sealed job without binds or output files",
        ),
        (
            "constraint",
            f"run this: none has the feature {min(unknown)!r}; dinfo lists their features."
            f" Choose one with -C, or {drop('the flag')}"
            if unknown
            else f"{none} meets the constraint {needs.constraint!r}; change it, or {drop('-C')}",
        ),
        (
            "gres",
            f"{none} has {gres}; the nodes have {declared or 'no gres'}."
            f" Change it, or {drop('--gres')}",
        ),
        (
            "latency_sensitive",
            f"{none} can protect the latency class ls; `dsec doctor` there says why",
        ),
    ]


def _size(cpu_millis: int, memory_bytes: int) -> str:
    cpus = "1 CPU" if cpu_millis == 1000 else f"{cpu_millis / 1000:g} CPUs"
    return f"{cpus} and {format_size(memory_bytes)} of memory"
