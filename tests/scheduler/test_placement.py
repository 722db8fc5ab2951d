import gc
import sys
from collections import Counter

import pytest

from dsec.dependencies import parse_dependencies
from dsec.indices import IndexSet
from dsec.scheduler import ahead, attempts, jobs, nodes
from dsec.scheduler.decisions import Recall
from dsec.scheduler.placement import place
from tests.scheduler.world import World

AFTER_FIRST = parse_dependencies("afternotok:1")


def tasks(placed):
    return [attempt.id[:2] for attempt in placed]


def test_the_order_is_nice_and_then_age(world):
    world.join(cpus=3)
    for nice in (5, 0, 0, -1):
        world.submit(nice=nice)
    assert tasks(world.place()) == [(4, 0), (2, 0), (3, 0)]


def test_tasks_fit_both_cpus_and_memory(world):
    world.join("few-cpus", cpus=2, gib=64)
    world.join("little-memory", cpus=64, gib=6)
    world.submit(100, gib=2)
    assert sorted(a.node.name for a in world.place()) == ["few-cpus"] * 2 + ["little-memory"] * 3


def test_each_row_gets_its_own_memory_and_a_node_that_has_it(world):
    world.join("a", cpus=8, gib=2)
    world.join("b", cpus=8, gib=16)
    world.submit(4, row_gib=[1, 15, 1, 4])
    assert [attempt.node.name for attempt in world.place()] == ["a", "b", "a"]


def test_a_throttle_bounds_a_job_and_holds_up_no_other(world):
    world.join(cpus=4)
    throttled = world.submit(10, throttle=2)
    world.submit()
    first, *_ = placed = world.place()
    assert tasks(placed) == [(1, 0), (1, 1), (2, 0)]
    assert world.reason(throttled) == "JobArrayTaskLimit"
    world.end(first)
    assert tasks(world.place()) == [(1, 2)]


@pytest.mark.parametrize(
    "needs", [{"nodelist": frozenset("b")}, {"exclude": frozenset("a")}, {"host_uid": 7}]
)
def test_a_task_goes_only_where_it_may(world, needs):
    world.join("a", only_uid=8)
    world.join("b", only_uid=7)
    world.submit(4, needs=needs)
    assert [attempt.node.name for attempt in world.place()] == ["b", "b"]


def test_a_node_without_the_hosts_files_gets_only_tasks_that_need_none(world):
    world.join("guest", has_host_files=False)
    world.submit(1, needs={"host_uid": 0})
    world.submit(1)
    assert tasks(world.place()) == [(2, 0)]


def test_small_tasks_do_not_starve_a_large_one_ahead_of_them(world):
    world.join(cpus=2)
    world.submit(2)
    first, second = world.place()
    large, small = world.submit(cpus=2), world.submit(100)
    world.end(first)
    assert world.place() == []
    assert (world.reason(large), world.reason(small)) == ("Resources", "Priority")
    world.end(second)
    assert tasks(world.place()) == [(large.id, 0)]


def test_a_job_that_waits_for_one_node_leaves_the_others_open(world):
    world.join("a")
    world.join("b")
    world.submit(100, needs={"nodelist": frozenset("a")})
    world.submit(100)
    assert tasks(world.place()) == [(1, 0), (1, 1), (2, 0), (2, 1)]


@pytest.mark.parametrize(
    "take_away",
    [
        lambda cluster: nodes.on_disconnected(cluster, "big"),
        lambda cluster: nodes.on_drain(cluster, "big", True),
        lambda cluster: nodes.on_problem(cluster, "big", "the disk is full"),
    ],
)
def test_a_job_whose_nodes_are_away_blocks_nobody(world, take_away):
    world.join("big", cpus=8)
    world.join("small", cpus=1)
    large, small = world.submit(cpus=8), world.submit()
    take_away(world.cluster)
    assert tasks(world.place()) == [(small.id, 0)]
    assert world.reason(large) == "ReqNodeNotAvail"


@pytest.mark.parametrize(
    "needs",
    [
        {"partition_nodes": frozenset("b")},
        {"constraint": "ssd&(arm|x86)"},
        {"gres": (("fpga", 1),)},
        {"latency_sensitive": True},
    ],
)
def test_a_task_goes_only_to_a_node_that_has_what_it_asks(world, needs):
    world.join("a", features=("ssd",), latency_classes="")
    world.join("b", features=("ssd", "x86"), gres={"fpga": 2})
    world.submit(4, needs=needs)
    assert [attempt.node.name for attempt in world.place()] == ["b", "b"]


def test_a_plain_gres_takes_any_type_and_a_typed_one_only_its_own(world):
    world.join(cpus=8, gres={"gpu:a": 1, "gpu:b": 2})
    typed = world.submit(2, needs={"gres": (("gpu:a", 1),)})
    first = world.place()
    jobs.on_cancel(world.cluster, typed, IndexSet([1]))
    world.submit(3, needs={"gres": (("gpu", 1),)})
    assert (len(first), len(world.place())) == (1, 2)


def test_a_burst_spreads_over_many_nodes_and_finds_the_last_free_slot(world):
    for number in range(160):
        world.join(f"n{number}", cpus=8)
    world.submit(640)
    loads = Counter(attempt.node for attempt in world.place())
    assert (len(loads), max(loads.values())) == (160, 5)
    world.submit(1000)
    assert len(world.place()) == 640


def test_a_sandbox_that_waits_does_not_end_the_placing_ahead(world):
    world.join(cpus=1, cpu_overcommit=1)
    world.create(2)
    job = world.submit(1000)
    for _ in range(5):
        world.place()
        world.end(next(iter(job.placed.values())), took_s=0.01)
    assert any(attempt.ahead for attempt in job.placed.values())


def test_short_tasks_are_placed_ahead_and_topped_up_in_batches(world):
    world.join(cpus=2)
    placed = world.prove_short(world.submit(1000))
    assert len(placed) == 2 * (1 + 40)  # 400 ms of 10 ms tasks behind each slot.
    batches = []
    for attempt in placed:
        world.end(attempt, took_s=0.01)
        batches.append(len(world.place()))
    assert min(filter(None, batches)) >= 20


@pytest.mark.parametrize(("cpus", "bound"), [(1, ahead.MAX_PER_SLOT), (16, ahead.MAX_PER_NODE)])
def test_a_backlog_has_a_bound_however_short_the_tasks(world, cpus, bound):
    world.join(cpus=cpus, gib=cpus)
    job = world.submit(10_000)
    for _ in range(10):
        for attempt in world.place():
            world.end(attempt, took_s=0)
    world.place()
    assert len(job.placed) == cpus + bound


def test_free_room_anywhere_comes_before_a_backlog(world):
    world.join("a", cpus=1)
    job = world.submit(1000)
    for attempt in world.prove_short(job)[1:]:
        world.end(attempt, took_s=0.01)
    world.join("b", cpus=4)
    assert [(a.node.name, a.ahead) for a in world.place()[:4]] == [("b", False)] * 4


def test_nothing_is_placed_behind_long_tasks(world):
    world.join(cpus=8)
    world.submit(7)
    assert len(world.prove_short(world.submit(1000))) == 1 + 40


def test_a_job_that_may_not_be_requeued_gets_no_backlog(world):
    world.join(cpus=1)
    world.submit(100, requeue=False)
    for _ in range(10):
        [attempt] = world.place()
        world.end(attempt, took_s=0.01)


def test_a_refusal_ends_the_placing_ahead_and_frees_the_number(world):
    world.join(cpus=1)
    job = world.submit(1000)
    running, *waiting = world.prove_short(job)
    for attempt in waiting:
        attempts.on_refused(world.cluster, "a", attempt.id)
    assert world.place() == []
    world.end(running)
    assert [attempt.id for attempt in world.place()] == [waiting[0].id]


def test_a_backlog_is_recalled_once_for_a_job_that_ranks_ahead(world):
    world.join()
    world.prove_short(world.submit(1000, nice=10))
    world.submit(nice=20)
    world.place()
    assert world.decisions == []
    world.submit(nice=0)
    world.place()
    assert world.decisions == [Recall("a")]
    world.place()
    assert world.decisions == []


def test_a_hold_recalls_the_backlog_and_holds_what_comes_back(world):
    world.join()
    job = world.submit(1000)
    last = world.prove_short(job)[-1]
    assert Recall("a") in jobs.on_hold(world.cluster, job, IndexSet(range(1000)))
    attempts.on_refused(world.cluster, "a", last.id)
    assert last.id.task_index in job.held
    assert not job.ready


def lines_run_by_a_pass(fill):
    world = World()
    world.join("a", cpus=1, gib=8)
    world.join("idle", cpus=1, gib=1)
    world.place()
    world.submit(2, gib=2)
    fill(world)
    world.submit(2, gib=2)
    world.end(place(world.cluster, 0)[0].attempt)
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    before = sys.gettrace()
    gc.disable()  # Its callbacks and finalizers would be counted.
    sys.settrace(count)
    try:
        assert len(place(world.cluster, 0)) == 1
    finally:
        sys.settrace(before)
        gc.enable()
    return lines


@pytest.mark.parametrize(
    "fill",
    [
        lambda world, count: world.submit(count * 100, gib=2),
        lambda world, count: [world.submit(gib=2) for _ in range(count)],
        lambda world, count: [world.submit(hold=True) for _ in range(count)],
        lambda world, count: [world.submit(begin_at=99) for _ in range(count)],
        lambda world, count: [world.submit(dependencies=AFTER_FIRST) for _ in range(count)],
        lambda world, count: [world.submit(gib=100 + n) for n in range(count)],
    ],
    ids=[
        "one array",
        "single tasks",
        "held jobs",
        "early jobs",
        "dependent jobs",
        "jobs that no node fits",
    ],
)
def test_a_pass_does_the_same_work_however_much_waits(fill):
    few = lines_run_by_a_pass(lambda world: fill(world, 5))
    assert lines_run_by_a_pass(lambda world: fill(world, 5000)) == few
