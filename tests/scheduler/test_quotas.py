import pytest

from dsec.scheduler.policy import Project
from dsec.scheduler.projects import on_projects
from dsec.scheduler.reasons import Reasons
from dsec.units import GIB


@pytest.mark.parametrize(
    ("quota", "reason"),
    [
        (Project(sandboxes=3), "AssocGrpJobsLimit"),
        (Project(cpu_millis=3500), "AssocGrpCpuLimit"),
        (Project(memory_bytes=3 * GIB), "AssocGrpMemLimit"),
    ],
)
def test_a_quota_bounds_all_below_it_and_holds_up_nobody_else(world, quota, reason):
    on_projects(world.cluster, {"lab": quota})
    world.join(cpus=8)
    both = world.submit(5, project="lab/a"), world.create(5, project="lab/b")
    outsider = world.submit(4)
    world.place()
    assert (sum(len(job.placed) for job in both), len(outsider.placed)) == (3, 4)
    assert [world.reason(job) for job in both] == [reason] * 2
    assert Reasons(world.cluster, 0).quota_of(both[0]).project == "lab"


def test_small_tasks_do_not_keep_a_quota_from_a_large_one(world):
    on_projects(world.cluster, {"default": Project(cpu_millis=2000)})
    world.join(cpus=8)
    world.submit()
    [first] = world.run()
    large, small = world.submit(cpus=2), world.create(9)
    assert (world.place(), world.reason(small)) == ([], "AssocGrpCpuLimit")
    world.end(first)
    assert [attempt.job for attempt in world.place()] == [large]


def test_a_job_that_a_lowered_quota_rules_out_waits_aside_until_it_is_raised(world):
    world.join(cpus=8)
    large, small = world.submit(cpus=4), world.submit()
    on_projects(world.cluster, {"default": Project(cpu_millis=2000)})
    assert [attempt.job for attempt in world.place()] == [small]
    assert world.reason(large) == "AssocGrpCpuLimit"
    on_projects(world.cluster, {"default": Project()})
    assert [attempt.job for attempt in world.place()] == [large]


def test_a_paused_sandbox_counts(world):
    on_projects(world.cluster, {"default": Project(cpu_millis=1000)})
    world.join()
    world.create(2)
    world.rest(world.run()[0], cause="idle")
    assert world.place() == []


def test_tasks_that_are_placed_ahead_count(world):
    on_projects(world.cluster, {"default": Project(sandboxes=5)})
    world.join()
    assert len(world.prove_short(world.submit(1000))) == 5
