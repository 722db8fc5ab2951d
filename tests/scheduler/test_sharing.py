"""Tasks that reserve nothing, and tasks that run only once."""

from collections import Counter

import pytest

from dsec.indices import IndexSet
from dsec.scheduler import attempts, jobs, nodes
from dsec.scheduler.decisions import Conclude
from dsec.states import State
from dsec.units import GIB

ROOMY = {"cpu_overcommit": 1000, "memory_overcommit": 1000}


def verdicts(decisions):
    return [decision.state for decision in decisions if isinstance(decision, Conclude)]


@pytest.mark.parametrize(("cpus", "gib", "count"), [(4, 1, 5), (1, 12, 2), (21, 1, 0)])
def test_limits_add_up_to_the_nodes_ratios(world, cpus, gib, count):
    world.join(cpus=2, gib=8, cpu_overcommit=10, memory_overcommit=3)
    world.create(10, cpus, gib)
    assert len(world.place()) == count


@pytest.mark.parametrize(("cpus", "most"), [(1, 32), (4, 64), (64, 256)])
def test_a_node_gets_a_few_at_a_time_and_more_as_they_start(world, cpus, most):
    world.join(cpus=cpus, **ROOMY)
    world.create(1000)
    placed = world.place()
    assert len(placed) == most
    world.start(*placed[:3])
    assert len(world.place()) == 3


def test_they_spread_by_the_size_of_each_node(world):
    world.join("a", 2, 8, **ROOMY)
    world.join("b", 4, 16, **ROOMY)
    world.create(30)
    assert Counter(attempt.node.name for attempt in world.place()) == {"a": 10, "b": 20}


def test_pressure_keeps_them_off_a_node_and_no_other_task(world):
    world.join(**ROOMY)
    world.beat(pressure="short of memory")
    shared, reserving = world.create(), world.submit()
    assert [attempt.job for attempt in world.place()] == [reserving]
    assert world.reason(shared) == "NodePressure"
    assert world.beat()
    assert [attempt.job for attempt in world.place()] == [shared]
    assert not world.beat()


def test_a_node_that_refused_one_gets_none_until_its_next_heartbeat(world):
    world.join(**ROOMY)
    world.create()
    [attempt] = world.place()
    attempts.on_refused(world.cluster, "a", attempt.id)
    assert world.place() == []
    assert world.beat()
    assert [again.id for again in world.place()] == [attempt.id]


def test_memory_that_they_use_cannot_be_reserved(world):
    world.join(gib=8, **ROOMY)
    world.create()
    [sandbox] = world.place()
    world.beat(shared_memory_bytes=5 * GIB)
    world.submit(2, gib=3)
    assert len(world.place()) == 1
    world.end(sandbox)
    assert len(world.place()) == 1


def test_a_job_that_waits_closes_nodes_only_to_its_own_kind(world):
    world.join(cpus=2, cpu_overcommit=2)
    world.submit(cpus=1)
    large = world.submit(cpus=2)
    running, large_shared, small_shared = world.create(), world.create(cpus=4), world.create()
    assert running in [attempt.job for attempt in world.place()]
    reasons = [world.reason(job) for job in (large, large_shared, small_shared)]
    assert reasons == ["Resources", "Resources", "Priority"]


def test_only_what_had_not_started_is_requeued_from_a_lost_node(world):
    world.join(**ROOMY)
    world.create(2)
    world.start(world.place()[0])
    assert verdicts(nodes.on_lost(world.cluster, "a", 1)) == [State.NODE_FAIL, State.PENDING]


@pytest.mark.parametrize(
    ("started", "reported", "end"),
    [
        (True, State.CANCELLED, State.COMPLETED),
        (True, State.PREEMPTED, State.PREEMPTED),
        (False, State.CANCELLED, State.CANCELLED),
    ],
)
def test_stopping_completes_only_what_ran_until_then(world, started, reported, end):
    world.join(**ROOMY)
    job = world.create()
    [attempt] = world.place()
    if started:
        world.start(attempt)
    jobs.on_finish(world.cluster, job, IndexSet([0]))
    world.start(attempt)
    conclusion = world.end(attempt, reported)[0]
    assert (conclusion.state, conclusion.outcome.started_at is not None) == (end, started)


def test_a_forced_quiesce_preempts_what_has_started_for_good(world):
    world.join(**ROOMY)
    world.create(2)
    world.submit(runs_once=True)
    running, starting, foreground = placed = world.place()
    world.start(running, foreground)
    nodes.on_quiesce(world.cluster)
    ends = [verdicts(world.end(attempt, State.CANCELLED)) for attempt in placed]
    assert ends == [[State.PREEMPTED], [State.PENDING], [State.PREEMPTED]]
    assert list(starting.job.ready) == [1]


def test_large_nodes_get_sandboxes_in_short_runs(world):
    for number in range(100):
        world.join(f"n{number}", cpus=100, gib=100)
    world.create(100, gib=2)
    assert set(Counter(attempt.node for attempt in world.place()).values()) == {4}
