from dsec.indices import IndexSet
from dsec.scheduler import jobs
from dsec.scheduler.decisions import FailWaiting, JobEnded
from dsec.scheduler.reasons import Reasons
from tests.scheduler.world import World

BOTH = IndexSet([0, 1])


def importing(**fields):
    world = World()
    world.join()
    job = world.submit(2, **fields)
    jobs.on_importing(world.cluster, job, BOTH)
    return world, job


def test_a_job_that_imports_is_in_no_lane_and_regains_its_place_when_built():
    world, first = importing(cpus=2)
    assert not world.cluster.lanes.current()
    assert Reasons(world.cluster, 0).of_waiting(first, 0) == "Importing"
    second = world.submit(2, cpus=2)
    [attempt] = world.place()
    assert attempt.job is second
    jobs.on_built(world.cluster, first, IndexSet([1]))
    world.end(attempt)
    assert [attempt.id for attempt in world.place()] == [(first.id, 1, 1)]


def test_a_task_starts_only_once_it_is_both_released_and_built():
    world, job = importing(hold=True)
    jobs.on_release(world.cluster, job, IndexSet([0]))
    jobs.on_built(world.cluster, job, IndexSet([1]))
    assert world.place() == []
    jobs.on_built(world.cluster, job, IndexSet([0]))
    jobs.on_release(world.cluster, job, IndexSet([1]))
    assert len(world.place()) == 2


def test_a_failed_build_ends_the_tasks_that_still_wait_for_it():
    world, job = importing()
    jobs.on_cancel(world.cluster, job, IndexSet([0]))
    jobs.on_hold(world.cluster, job, BOTH)
    assert jobs.on_unbuildable(world.cluster, job, BOTH, "bad") == [
        FailWaiting(job.id, IndexSet([1]), "bad"),
        JobEnded(job.id),
    ]
