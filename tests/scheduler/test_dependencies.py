import pytest

from dsec.dependencies import parse_dependencies
from dsec.errors import InvalidRequest
from dsec.indices import IndexSet
from dsec.scheduler import cycles, jobs, nodes
from dsec.scheduler.dependencies import remaining
from dsec.scheduler.model import Job, Needs
from dsec.scheduler.placement import next_due
from dsec.states import State

OK, FAILED = State.COMPLETED, State.FAILED
RUNS, WAITS, NEVER = "", "Dependency", "DependencyNeverSatisfied"


@pytest.fixture
def world(world):
    world.join(cpus=1000, gib=1000)
    return world


def dependent(world, text, count=1, **fields):
    on = parse_dependencies(text)
    return world.submit(count, dependencies=on, ended=list(world.jobs.values()), **fields)


def fate(world, job):
    world.place()
    return world.reason(job)


@pytest.mark.parametrize("submitted_first", [True, False])
@pytest.mark.parametrize(
    ("text", "ends", "expected"),
    [
        ("afterok:1", [OK, OK], RUNS),
        ("afterok:1", [FAILED, None], WAITS),
        ("afterok:1", [OK, State.TIMEOUT], NEVER),
        ("afternotok:1", [OK, OK], NEVER),
        ("afternotok:1", [OK, FAILED], RUNS),
        ("afterany:1", [FAILED, None], WAITS),
        ("afterany:1", [FAILED, OK], RUNS),
        ("after:1", [None, None], RUNS),
        ("aftercorr:1", [OK, FAILED], NEVER),
        ("afterok:1_0", [OK, None], RUNS),
        ("afterok:1_0,afterok:1_1", [FAILED, None], NEVER),
        ("afterok:1_0?afterok:1_1", [FAILED, None], WAITS),
        ("afterok:1_0?afterok:1_1", [FAILED, OK], RUNS),
        ("afterok:1_0?afterok:1_1", [FAILED, FAILED], NEVER),
    ],
)
def test_verdicts(world, submitted_first, text, ends, expected):
    world.submit(2)
    job = submitted_first and dependent(world, text)
    for attempt, state in zip(world.run(), ends, strict=True):
        if state:
            world.end(attempt, state)
    assert fate(world, job or dependent(world, text)) == expected


@pytest.mark.parametrize("count", [4, 600])
def test_aftercorr_goes_task_by_task(world, count):
    world.submit(count)
    job = dependent(world, "aftercorr:1", count + 1)
    first, second, *ended, last = world.run()
    world.end(first, FAILED)
    for attempt in (*ended, last):
        world.end(attempt)
    assert [attempt.id.task_index for attempt in world.place()] == list(range(2, count))
    assert world.reasons(job) == {NEVER: "0", WAITS: f"1,{count}"}
    world.end(second)
    world.place()
    assert world.reasons(job) == {NEVER: f"0,{count}"}


def test_after_counts_its_delay_from_the_start_or_the_cancel(world):
    world.submit()
    held = world.submit(hold=True)
    after_start, after_cancel = dependent(world, "after:1+1"), dependent(world, "after:2+1")
    [attempt] = world.place()
    world.now = 10
    world.start(attempt)
    world.now = 30
    jobs.on_cancel(world.cluster, held, held.indices)
    for job, due in ((after_start, 70), (after_cancel, 90)):
        assert (fate(world, job), next_due(world.cluster)) == (WAITS, due)
        world.now = due
        assert fate(world, job) == RUNS


def test_an_attempt_that_is_retried_or_lost_is_no_verdict(world):
    world.submit(retries=1)
    job = dependent(world, "afternotok:1")
    world.end(*world.run(), FAILED)
    world.run()
    nodes.on_lost(world.cluster, "a", 0)
    assert fate(world, job) == WAITS


def test_a_failed_job_that_is_run_again_lets_its_dependents_go_on(world):
    target = world.submit()
    job = dependent(world, "afterok:1")
    world.end(*world.run(), FAILED)
    assert fate(world, job) == NEVER
    jobs.on_revive(world.cluster, target, {0: 1})
    assert fate(world, job) == WAITS
    world.end(target.placed[0])
    assert fate(world, job) == RUNS


def test_after_a_restart_jobs_come_back_in_any_order(world):
    ended = Job(id=9, needs=Needs(1, 1), indices=IndexSet(range(2)), failed=IndexSet([1]))
    job = world.submit(dependencies=parse_dependencies("afternotok:9,afterok:2"), ended=[ended])
    world.submit()
    [target] = world.run()
    assert remaining(world.cluster, job) == parse_dependencies("afterok:2")
    world.end(target)
    assert fate(world, job) == RUNS


def test_singletons_run_one_at_a_time_for_each_user_and_name(world):
    held = world.submit(name="x", hold=True)
    for user, name in [("", "x"), ("", "x"), ("other", "x"), ("", "y")]:
        dependent(world, "singleton", user=user, name=name)
    assert {attempt.job.id for attempt in world.run()} == {4, 5}
    jobs.on_cancel(world.cluster, held, held.indices)
    [second] = world.run()
    world.end(second)
    assert [second.job.id, *(attempt.job.id for attempt in world.run())] == [2, 3]


def test_a_release_does_not_lift_a_dependency_but_an_update_does(world):
    world.submit(hold=True)
    job = dependent(world, "afterok:1", hold=True)
    assert fate(world, job) == "JobHeldUser"
    jobs.on_release(world.cluster, job, job.indices)
    assert fate(world, job) == WAITS
    jobs.on_updated(world.cluster, job, Job(id=job.id, needs=job.needs))
    assert (fate(world, job), world.cluster.targets) == (RUNS, {})


@pytest.mark.parametrize(
    ("text", "name"), [("afterok:1", "a"), ("afterany:3", "a"), ("after:4", "x")]
)
def test_an_update_that_makes_a_cycle_is_refused(world, text, name):
    job = world.submit(name="a")
    dependent(world, "afterok:1")
    dependent(world, "afterok:2")
    dependent(world, "singleton", name="x")
    on = parse_dependencies(text)
    with pytest.raises(InvalidRequest, match="circular dependency"):
        cycles.check(world.cluster, job, Job(id=1, needs=job.needs, name=name, dependencies=on))
    on = parse_dependencies("after:4")
    cycles.check(world.cluster, job, Job(id=1, needs=job.needs, name="a", dependencies=on))
