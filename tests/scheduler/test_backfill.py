from random import Random

import pytest

from tests.scheduler.world import World

GPU = {"gres": (("gpu", 1),)}


def behind_a_large_job(world, running_limit_s=100, count=1, cpus=8):
    world.join(cpus=8, gib=64)
    world.submit(cpus=5, time_limit_s=running_limit_s)
    world.run()
    return world.submit(count, cpus=cpus)


@pytest.mark.parametrize(("limit_s", "started"), [(90, 3), (91, 0), (0, 0)])
def test_only_what_ends_before_the_head_could_start_goes_first(world, limit_s, started):
    behind_a_large_job(world)
    world.now = 10
    world.submit(9, time_limit_s=limit_s)
    assert len(world.place()) == started


def test_a_task_with_no_limit_is_never_assumed_to_end(world):
    behind_a_large_job(world, running_limit_s=0)
    world.submit(time_limit_s=1)
    assert world.place() == []


def test_nor_is_one_that_is_paused(world):
    world.join(cpus=8, gib=8)
    world.submit(gib=4, time_limit_s=100)
    world.rest(world.run()[0], cause="user")
    world.submit(gib=8)
    world.submit(time_limit_s=1)
    assert world.place() == []


@pytest.mark.parametrize(("count", "cpus", "started"), [(1, 6, 2), (1, 4, 3), (2, 4, 0)])
def test_room_that_the_head_will_leave_over_goes_to_anyone(world, count, cpus, started):
    behind_a_large_job(world, count=count, cpus=cpus)
    world.submit(9)
    assert len(world.place()) == started


def test_a_job_that_waits_for_a_gres_keeps_only_the_cpus_that_it_needs(world):
    world.join(cpus=8, gib=64, gres={"gpu": 1})
    world.submit(5, cpus=2, needs=GPU)
    small = world.submit(9)
    world.place()
    assert len(small.placed) == 4


def test_jobs_that_cannot_backfill_do_not_hide_one_that_can(world):
    behind_a_large_job(world)
    for size in range(50):
        world.submit(cpus=1 + size % 8)
    short = world.submit(time_limit_s=50)
    assert [attempt.job for attempt in world.place()] == [short]


def head_starts_at(seed, with_backfill):
    """Every task takes all of its time. Also returns how many were backfilled."""
    random, world = Random(seed), World()
    for name in "abc":
        world.join(name, cpus=8, gib=16)
    for _ in range(12):
        world.submit(cpus=2, gib=random.randint(1, 4), time_limit_s=random.randint(1, 200))
    world.run()
    head = world.submit(cpus=random.randint(4, 8), gib=random.randint(1, 16))
    behind = [
        world.submit(3, random.randint(1, 3), time_limit_s=random.choice([0, 7, 30, 90]))
        for _ in range(10 * with_backfill)
    ]
    backfilled = 0
    while not head.placed:
        placed = [a for node in world.cluster.nodes.values() for a in node.attempts.values()]
        ends = {a: a.started_at + a.time_limit_s for a in placed if a.time_limit_s}
        world.now = min(ends.values())
        for attempt in (a for a, at in ends.items() if at == world.now):
            world.end(attempt)
        backfilled += sum(attempt.job in behind for attempt in world.run())
    return world.now, backfilled


def test_backfill_never_delays_the_head():
    runs = [(head_starts_at(seed, False), head_starts_at(seed, True)) for seed in range(30)]
    assert all(alone[0] == crowded[0] for alone, crowded in runs)
    assert sum(crowded[1] for _, crowded in runs) > 100
