import pytest

from dsec.ids import AttemptId
from dsec.indices import IndexSet
from dsec.link import Outcome
from dsec.scheduler import attempts, jobs, nodes
from dsec.scheduler.decisions import (
    CancelWaiting,
    Conclude,
    Forget,
    JobEnded,
    Place,
    Stop,
    Withdraw,
)
from dsec.states import State

ALL = IndexSet(range(100))


def task_states(decisions):
    return [decision.state for decision in decisions if isinstance(decision, Conclude)]


@pytest.mark.parametrize(
    ("fields", "ends"),
    [
        ({}, "FAILED"),
        ({"retries": 2}, "FAILED TIMEOUT OUT_OF_MEMORY"),
        ({"retries": 2}, "FAILED COMPLETED"),
        ({"retries": 2}, "BOOT_FAIL"),
        ({}, "NODE_FAIL PREEMPTED NODE_FAIL"),
        ({"requeue": False, "retries": 2}, "PREEMPTED"),
        ({"retries": 1}, "NODE_FAIL FAILED NODE_FAIL FAILED"),
    ],
)
def test_a_task_runs_again_until_an_allowance_is_spent(world, fields, ends):
    world.join()
    world.submit(**fields)
    states = []
    for number, end in enumerate(ends.split(), 1):
        [attempt] = world.place()
        assert attempt.id.number == number
        states += task_states(world.end(attempt, State(end)))
    assert states == [State.PENDING] * (number - 1) + [end]
    assert not world.cluster.jobs


@pytest.mark.parametrize(
    ("end", "final"),
    [("CANCELLED",) * 2, ("COMPLETED",) * 2, ("FAILED",) * 2, ("NODE_FAIL", "CANCELLED")],
)
def test_a_cancelled_task_keeps_its_own_end_but_never_runs_again(world, end, final):
    world.join()
    job = world.submit(retries=3)
    [attempt] = world.place()
    assert jobs.on_cancel(world.cluster, job, ALL) == [Stop(attempt)]
    assert task_states(world.end(attempt, State(end))) == [final]


def test_a_cancelled_task_that_never_started_has_no_attempt(world):
    world.join()
    job = world.submit()
    [attempt] = world.place()
    jobs.on_cancel(world.cluster, job, ALL)
    assert attempts.on_refused(world.cluster, "a", attempt.id) == [
        Withdraw(attempt.id),
        CancelWaiting(1, IndexSet([0])),
        JobEnded(1),
    ]


@pytest.mark.parametrize(("requeue", "state"), [(True, "PENDING"), (False, "PREEMPTED")])
def test_a_stop_by_the_cluster_is_never_shown_as_a_cancellation(world, requeue, state):
    world.join()
    world.submit(requeue=requeue)
    [attempt] = world.place()
    nodes.on_quiesce(world.cluster)
    conclusion = world.end(attempt, State.CANCELLED)[0]
    assert (conclusion.outcome.state, conclusion.state) == (State.PREEMPTED, state)
    assert conclusion.tries.losses == 0
    assert world.place() == []


def test_only_the_current_attempt_counts_and_only_from_its_node(world):
    world.join("a")
    world.submit()
    [stale] = world.place()
    nodes.on_lost(world.cluster, "a", 0)
    world.join("b")
    [current] = world.place()
    outcome = Outcome(state=State.COMPLETED, ended_at=0)
    for reported in (stale.id, current.id):
        assert attempts.on_ended(world.cluster, "a", reported, outcome) == [Forget("a", reported)]
    assert task_states(world.end(current)) == [State.COMPLETED]


def test_a_node_that_returns_gets_what_it_missed(world):
    world.join(cpus=3)
    job = world.submit(3)
    kept, stopped, missed = world.place()
    nodes.on_disconnected(world.cluster, "a")
    jobs.on_cancel(world.cluster, job, IndexSet([1]))
    stranger = AttemptId(9, 0, 1)
    assert world.join(cpus=3, has=[kept.id, stopped.id, stranger]) == [
        Forget("a", stranger),
        Stop(stopped),
        Place(missed),
    ]


def test_what_a_rebooted_node_lacks_is_lost_and_not_sent_again(world):
    world.join()
    world.submit()
    world.place()
    [conclusion] = world.join(incarnation="second")
    assert (conclusion.outcome.state, conclusion.state) == (State.NODE_FAIL, State.PENDING)
    assert world.place()[0].id.number == 2
