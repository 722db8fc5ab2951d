"""What is true of the scheduler's state after every event. Checking it costs all that waits."""

from dsec.indices import IndexSet
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.model import NO_TRIES, Job, Lane, Node, Purpose, Usage


def check(cluster: Cluster) -> None:
    """Raises AssertionError."""
    queued = {lane: list(ranks) for lane, ranks in cluster.lanes.current().items()}
    expected: dict[Lane, list[tuple[int, int]]] = {}
    for job in sorted(cluster.jobs.values(), key=lambda job: job.rank):
        _check_job(cluster, job)
        if job.lane is not None:
            expected.setdefault(job.lane, []).append(job.rank)
    assert queued == expected, "each job is in its own lane, in order"
    assert cluster.unfinished == sum(job.unfinished for job in cluster.jobs.values())
    for node in cluster.nodes.values():
        _check_node(cluster, node)


def _check_job(cluster: Cluster, job: Job) -> None:
    tasks = job.waiting | IndexSet(job.placed)
    assert job.unbuilt - job.held == job.importing, "no task may start without its stack"
    assert len(tasks) == job.unfinished > 0, "each task is in one place, and ended jobs are gone"
    assert all(index in tasks for index in job.tries), "nothing is kept of ended tasks"
    assert not job.throttle or len(job.placed) <= job.throttle
    assert all(tries.failures <= job.retries for tries in job.tries.values())
    for index, attempt in job.placed.items():
        assert attempt.id == (job.id, index, job.tries.get(index, NO_TRIES).attempts + 1)
        assert attempt.node.attempts.get(attempt.id) is attempt
        assert not attempt.start_unrecorded or (job.runs_once and attempt.started_at is not None)
        if attempt.stopping is Purpose.FINISH:
            assert job.interactive
            assert attempt.started_at is not None, "only what ran completes"
    assert not job.interactive or (job.runs_once and job.needs.shared)
    if job.ready and not job.throttled:
        needs = job.needs_of(job.ready.first)
        nodes = frozenset(
            name
            for name, node in cluster.nodes.items()
            if node.usable and needs.allows(name, node.offer) and needs.fits(node.offer)
        )
        assert job.lane == Lane(nodes, needs.shared)
    else:
        assert job.lane is None


def _check_node(cluster: Cluster, node: Node) -> None:
    used, used_short, shared, starting = Usage(), Usage(), Usage(), 0
    for attempt in node.attempts.values():
        assert cluster.jobs[attempt.id.job_id].placed[attempt.id.task_index] is attempt
        assert attempt.node is node
        assert attempt.short or not attempt.ahead, "only short tasks are placed ahead"
        assert not (attempt.short and attempt.needs.shared), "only what reserves waits on a node"
        (shared if attempt.needs.shared else used).add(attempt.needs)
        starting += attempt.needs.shared and attempt.started_at is None
        used_short.add(attempt.needs, attempt.short)
    assert (node.used, node.used_short) == (used, used_short)
    assert (node.shared, node.shared_starting) == (shared, starting)
