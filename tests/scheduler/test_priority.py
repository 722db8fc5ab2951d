from collections import Counter

import pytest

from dsec.scheduler import jobs, projects
from dsec.scheduler.decisions import Recall
from dsec.scheduler.model import Job
from dsec.scheduler.placement import next_due
from dsec.scheduler.policy import Project
from dsec.scheduler.priority import Priorities
from tests.scheduler.world import World

DAY_S = 86400


def use(world, seconds, **owner):
    world.submit(**owner)
    [attempt] = world.run()
    world.now += seconds
    world.end(attempt)
    world.place()


def usage(world, project="default"):
    return world.cluster.accounts.standing(project, world.now).usage_cpu_s


def test_a_high_job_behind_32000_tasks_starts_in_the_next_free_slot(world):
    world.join()
    world.submit(32_000)
    first, _ = world.run()
    urgent = world.submit(qos="high")
    assert world.place() == []
    world.end(first)
    assert [attempt.job for attempt in world.place()] == [urgent]


def test_qos_outranks_any_age_share_and_nice(world):
    world.submit(user="new", nice=-(10**9))
    world.now = 10_000 * DAY_S
    urgent = world.submit(qos="high", nice=10**9)
    world.join(cpus=1)
    assert world.place()[0].job is urgent


@pytest.mark.parametrize(("waited_days", "first"), [(0.9, 2), (1.1, 1)])
def test_age_makes_up_for_nice(world, waited_days, first):
    world.submit(nice=200)
    world.now = waited_days * DAY_S
    world.submit()
    world.join(cpus=1)
    assert world.place()[0].job.id == first


def test_the_parts_of_a_priority(world):
    world.join()
    use(world, 100, user="heavy")
    heavy, light = world.submit(user="heavy", nice=7), world.submit(user="light")
    priorities = Priorities(world.cluster, world.now + DAY_S / 2)
    parts = priorities.parts(heavy)
    assert (parts.qos, parts.age, parts.fair_share, parts.nice) == (500_000, 100, 5000, 7)
    assert (parts.total, priorities.parts(light).total) == (505_093, 510_100)


def test_free_room_is_split_down_the_tree_by_shares(world):
    tree = {"a": Project(3), "a/x": Project(2), "a/y": Project(1), "b": Project(1)}
    projects.on_projects(world.cluster, tree)
    world.join(cpus=240, gib=240)
    for project, user in [("a/x", "u"), ("a/y", "u"), ("b", "v"), ("b", "w")]:
        world.submit(1000, project=project, user=user)
    got = Counter(attempt.job.id for attempt in world.place())
    assert got == pytest.approx({1: 120, 2: 60, 3: 30, 4: 30}, abs=2)


def test_a_new_user_does_not_lift_a_project_that_has_had_its_share(world):
    world.join(cpus=1)
    use(world, 1000, project="a", user="old")
    use(world, 500, project="b", user="v")
    world.submit(project="a", user="new")
    world.submit(project="b", user="v")
    assert world.place()[0].job.project == "b"


def test_usage_halves_in_a_half_life_and_survives_a_restart(world):
    world.join()
    use(world, 100, project="a/b")
    assert usage(world, "a") == pytest.approx(100, rel=0.001)
    restarted = World()
    restarted.cluster.accounts.restore(world.cluster.accounts.saved(world.now), world.now)
    restarted.now = world.now + DAY_S
    assert usage(restarted, "a") == pytest.approx(50, rel=0.001)


def test_a_task_pays_for_the_larger_of_its_parts_of_the_node(world):
    world.join(cpus=4, gib=8)
    use(world, 100, gib=8)
    assert usage(world) == pytest.approx(400, rel=0.001)


def test_a_sandbox_pays_its_part_of_the_ratio_and_nothing_while_paused(world):
    world.join(cpu_overcommit=10, memory_overcommit=10)
    world.create()
    [sandbox] = world.run()
    world.now = 100
    world.rest(sandbox, cause="idle")
    world.place()
    world.now = 200
    assert usage(world) == pytest.approx(10, rel=0.01)


def test_two_users_short_tasks_take_turns_without_recalls(world):
    world.join()
    both = [world.submit(10_000, user=user) for user in "ab"]
    ran, recalls = Counter(), 0
    for step in range(2000):
        world.place()
        recalls += step > 500 and Recall("a") in world.decisions
        attempt = next(iter(world.cluster.nodes["a"].attempts.values()))
        world.now += 0.005
        world.end(attempt, took_s=0.01)
        ran[attempt.job] += 1
    assert recalls == 0
    assert ran[both[0]] == pytest.approx(1000, rel=0.05)


def test_a_job_begins_at_its_time_with_no_other_event(world):
    world.join()
    job = world.submit(begin_at=60)
    assert (world.place(), world.reason(job), next_due(world.cluster)) == ([], "BeginTime", 60)
    world.now = 60
    assert (len(world.place()), next_due(world.cluster)) == (1, None)


def test_an_update_moves_a_job_and_leaves_what_runs_its_time_limit(world):
    world.join(cpus=1)
    job = world.submit(2, time_limit_s=60)
    [running] = world.run()
    other = world.submit()
    wanted = Job(id=job.id, needs=job.needs, qos="low", time_limit_s=5)
    jobs.on_updated(world.cluster, job, wanted)
    assert (world.reason(job), running.time_limit_s) == ("Priority", 60)
    world.end(running)
    assert world.place()[0].job is other


def test_a_job_with_an_obstacle_waits_with_that_reason_in_nobodys_way(world):
    world.join(cpus=1)
    stuck, other = world.submit(obstacle="PartitionConfig"), world.submit()
    assert (world.place()[0].job, world.reason(stuck)) == (other, "PartitionConfig")
