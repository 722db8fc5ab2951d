"""What is true of the scheduler's state after every event. Checking it costs all that waits."""

from collections import Counter, defaultdict

from dsec.ids import AttemptId
from dsec.indices import IndexSet
from dsec.scheduler import gates, room, verdicts
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.gates import Gate
from dsec.scheduler.groups import group_of, members_of, ready_groups
from dsec.scheduler.lanes import Queue
from dsec.scheduler.model import NO_TRIES, Attempt, Job, Node, Purpose, Usage
from dsec.scheduler.namesakes import Name, name_of
from dsec.scheduler.priority import rank_of


def check(cluster: Cluster) -> None:
    """Raises AssertionError."""
    queued = {queue: list(queue.jobs) for queue in cluster.lanes.current()}
    expected: dict[Queue, list[Job]] = defaultdict(list)
    for job in sorted(cluster.jobs.values(), key=lambda job: job.rank):
        _check_job(cluster, job)
        if job.queue:
            _check_queue(cluster, job, job.queue)
            expected[job.queue].append(job)
        if job.gate:
            _check_gate(cluster, job, job.gate)
    assert queued == expected, "each job is in its own queue, in order"
    assert cluster.unfinished == sum(job.unfinished for job in cluster.jobs.values())
    assert cluster.begins.times == {job: job.begin_at for job in cluster.jobs.values() if job.early}
    for node in cluster.nodes.values():
        _check_node(cluster, node)
    _check_preempted(cluster)
    _check_accounts(cluster)
    _check_watches(cluster)


def _check_job(cluster: Cluster, job: Job) -> None:
    tasks = job.waiting | IndexSet(job.placed)
    assert job.unbuilt - job.held == job.importing, "no task may start without its stack"
    assert len(tasks) == job.unfinished > 0, "each task is in one place, and ended jobs are gone"
    assert not (tasks | job.failed) - job.indices
    assert not tasks & job.failed
    assert all(index in tasks for index in job.tries), "nothing is kept of ended tasks"
    assert all(tries.failures <= job.retries for tries in job.tries.values())
    assert job.rank == rank_of(job, cluster.policy)
    assert (job.gate is not None) == bool(job.dependencies.on)
    assert job.gate or not job.blocked
    assert (job.queue and job.queue.lane) is cluster.lanes.lane_of(job)
    for index, attempt in job.placed.items():
        assert attempt.id == (job.id, index, job.tries.get(index, NO_TRIES).attempts + 1)
        assert attempt.node.attempts.get(attempt.id) is attempt
        assert not attempt.start_unrecorded or (job.runs_once and attempt.started_at is not None)
        assert not attempt.ordered or job.interactive or attempt.pause_cause == "preempted"
        if attempt.stopping is Purpose.FINISH:
            assert job.interactive
            assert attempt.started_at is not None, "only what ran completes"
    assert not job.interactive or (job.runs_once and job.needs.shared)
    if job.group_size > 1:
        _check_groups(job, tasks)


def _check_groups(job: Job, tasks: IndexSet) -> None:
    assert job.interactive
    up = (index for index, attempt in job.placed.items() if attempt.up_at is not None)
    assert job.members_up == Counter(index // job.group_size for index in up)
    assert job.next_group == next(ready_groups(job), None)
    assert not job.next_group or job.next_group.members == members_of(job, job.next_group.indices)
    for group in {group_of(job, index) for index in tasks}:
        placed = [job.placed[index] for index in group if index in job.placed]
        waiting = [index for index in group if job.waits(index)]
        assert not waiting or len(placed) + len(waiting) == len(group), "a group waits whole"
        if waiting or any(member.forming for member in placed):
            assert all(member.forming for member in placed), "its members start at once"
            is_whole = len(placed) == len(group)
            assert is_whole or all(member.stopping for member in placed), "a part keeps no room"


def _check_queue(cluster: Cluster, job: Job, queue: Queue) -> None:
    assert (queue.account, queue.qos) == (job.account, job.qos)
    sizes = job.next_group.members if job.next_group else [job.needs_of(job.ready.first)]
    nodes = [
        node
        for name, node in sorted(cluster.nodes.items())
        if node.usable and any(n.allows(name, node.offer) and n.fits(node.offer) for n in sizes)
    ]
    set_aside = not queue.lane.names and (job.next_group or job.account.limited)
    assert set_aside or queue.lane.nodes == nodes


def _check_gate(cluster: Cluster, job: Job, gate: Gate) -> None:
    assert not job.ready & gate.unmet, "no task may start before its dependencies are met"
    assert not (job.blocked | gate.never) - gate.unmet
    watches = set(gate.watches.values())
    assert all(job in watch.jobs for watch in watches)
    assert gate.tally == Counter(watch.verdict for watch in watches if not watch.by_task)
    if not cluster.watches.is_settled:
        return
    assert (gate.unmet, gate.never) == gates.judge(job, gate, job.indices)
    for watch in watches:
        if watch.dependency.kind == "singleton":
            has_turn = cluster.watches.namesakes.turn(name_of(job)) == job.id
            assert has_turn == (watch.verdict is verdicts.Verdict.MET)
        elif watch.target and watch.dependency.kind != "after":
            assert watch.verdict is verdicts.of_end(watch.dependency, watch.target)


def _check_watches(cluster: Cluster) -> None:
    awaited = {each.job_id for job in cluster.jobs.values() for each in job.dependencies.on}
    assert cluster.targets.keys() == awaited - {0}, "only what is depended on is kept"
    for job_id, target in cluster.targets.items():
        assert job_id not in cluster.jobs or target.job is cluster.jobs[job_id]
    names: dict[Name, list[int]] = defaultdict(list)
    for job_id in sorted(cluster.jobs):
        names[name_of(cluster.jobs[job_id])].append(job_id)
    assert cluster.watches.namesakes.ids == names


def _check_node(cluster: Cluster, node: Node) -> None:
    held: Counter[str] = Counter()
    short: Counter[str] = Counter()
    for attempt in node.attempts.values():
        assert cluster.jobs[attempt.id.job_id].placed[attempt.id.task_index] is attempt
        assert attempt.node is node
        assert attempt.short or not attempt.ahead, "only short tasks are placed ahead"
        assert not (attempt.short and attempt.needs.shared), "only what reserves waits on a node"
        room.add(held, room.held_by(attempt))
        room.add(short, room.held_by(attempt), attempt.short)
    assert node.used == Usage(held.pop(room.RESERVED_CPU, 0), held.pop(room.RESERVED_MEMORY, 0))
    assert node.shared == Usage(held.pop(room.SHARED_CPU, 0), held.pop(room.SHARED_MEMORY, 0))
    assert node.gres_used == held
    assert node.used_short == Usage(short[room.RESERVED_CPU], short[room.RESERVED_MEMORY])
    shared = [attempt for attempt in node.attempts.values() if attempt.needs.shared]
    assert node.shared_count == len(shared)
    assert node.shared_starting == sum(a.started_at is None and a.up_at is None for a in shared)
    leaving = {a.id: a for a in node.attempts.values() if a.stopping or a.ordered == "pause"}
    assert node.leaving == leaving


def _check_preempted(cluster: Cluster) -> None:
    displaced: dict[tuple[int, Node], dict[AttemptId, Attempt]] = defaultdict(dict)
    counts: Counter[str] = Counter()
    for node in cluster.nodes.values():
        preemptable: dict[str, dict[AttemptId, Attempt]] = defaultdict(dict)
        for attempt in node.attempts.values():
            qos = attempt.job.qos
            if attempt.displaced:
                displaced[cluster.policy.qos_named(qos).priority, node][attempt.id] = attempt
            if qos in cluster.preemptable:
                counts[qos] += 1
                for pool in room.demand_of(attempt.needs):
                    preemptable[pool][attempt.id] = attempt
        assert {pool: some for pool, some in node.preemptable.items() if some} == preemptable
    assert (cluster.displaced, cluster.preemptable) == (displaced, counts)


def _check_accounts(cluster: Cluster) -> None:
    for account in list(cluster.accounts)[1:]:
        jobs = [job for job in cluster.jobs.values() if account in job.account.line]
        placed = [attempt for job in jobs for attempt in job.placed.values()]
        assert account.jobs == len(jobs)
        assert account.parent is not None
        assert (account in account.parent.active) == bool(jobs)
        assert account.sandboxes == len(placed)
        assert account.cpu_millis == sum(attempt.needs.cpu_millis for attempt in placed)
        assert account.memory_bytes == sum(attempt.needs.memory_bytes for attempt in placed)
        assert account.charge == sum(a.charge for a in placed if a.holds_cpus and not a.ahead)
