from collections import Counter

import pytest

from dsec.indices import IndexSet
from dsec.scheduler import attempts, groups, jobs, nodes, projects
from dsec.scheduler.decisions import Pause, Stop
from dsec.scheduler.model import Needs
from dsec.scheduler.policy import Project
from dsec.states import State
from dsec.units import GIB

TIGHT = {"cpu_overcommit": 1, "memory_overcommit": 1}


@pytest.fixture
def world(world):
    for name in "ab":
        world.join(name, cpus=2, **TIGHT)
    return world


def indices(found):
    return sorted(attempt.id.task_index for attempt in found)


def stops(decisions):
    return [decision.attempt for decision in decisions if isinstance(decision, Stop)]


def test_a_group_is_placed_whole_and_seen_once_all_of_it_is_up(world):
    world.create(6, group_size=3)
    *most, last = placed = world.place()
    world.start(*most)
    assert [attempt.state for attempt in placed] == [State.CONFIGURING] * 3
    world.start(last)
    assert [attempt.state for attempt in placed] == [State.RUNNING] * 3


def test_single_sandboxes_do_not_starve_a_group(world):
    world.create(4)
    running = world.run()
    group, _ = world.create(4, group_size=4), world.create(100)
    for attempt in running:
        assert world.place() == []
        world.end(attempt)
    assert [attempt.job for attempt in world.place()] == [group] * 4


def test_a_group_may_be_larger_than_a_node_starts_at_a_time(world):
    world.join("big", cpu_overcommit=100, memory_overcommit=100)
    world.create(100, group_size=100)
    assert len(world.place()) == 100


def test_a_refusal_sends_its_group_back_and_no_other(world):
    world.create(4, group_size=2)
    first, second, *_ = world.place()
    world.start(first)
    assert stops(attempts.on_refused(world.cluster, second.node.name, second.id)) == [first]
    world.beat(second.node.name)
    assert world.place() == []
    assert world.end(first, State.CANCELLED)[0].state is State.PENDING
    assert indices(world.place()) == [0, 1]


def test_a_lost_node_sends_a_group_back_only_before_its_start(world):
    world.create(4, group_size=2)
    placed = world.place()
    world.start(*placed[:2])
    assert {a.id.task_index // 2 for a in stops(nodes.on_lost(world.cluster, "a", 0))} == {1}


def test_a_member_that_fails_to_boot_takes_its_group_with_it(world):
    job = world.create(3, group_size=3)
    bad, up, starting = world.place()
    world.start(up)
    assert stops(world.end(bad, State.BOOT_FAIL)) == [up, starting]
    conclusion = world.end(up, State.CANCELLED)[0]
    assert (conclusion.state, conclusion.outcome.started_at) == (State.BOOT_FAIL, None)
    attempts.on_refused(world.cluster, starting.node.name, starting.id)
    assert (job.unfinished, len(job.failed)) == (0, 3)


def test_a_group_waits_for_every_import_and_fails_with_any(world):
    job = world.create(6, group_size=2)
    jobs.on_importing(world.cluster, job, IndexSet([0, 1, 3]))
    jobs.on_built(world.cluster, job, IndexSet([0]))
    assert indices(world.place()) == [4, 5]
    assert world.reasons(job) == {"Importing": "0-3"}
    [failure] = jobs.on_unbuildable(world.cluster, job, IndexSet([3]), "a bad archive")
    assert str(failure.indices) == "2-3"
    jobs.on_built(world.cluster, job, IndexSet([1]))
    assert indices(world.place()) == [0, 1]


def test_a_cancel_takes_the_whole_group_only_before_its_start(world):
    job = world.create(6, group_size=3)
    world.run()
    assert indices(stops(jobs.on_cancel(world.cluster, job, IndexSet([0, 4])))) == [0]
    assert str(job.failed) == "3-5"


def test_a_group_that_the_usable_nodes_cannot_hold_blocks_nobody(world):
    group, single = world.create(3, group_size=3), world.create()
    nodes.on_drain(world.cluster, "b", True)
    assert [attempt.job for attempt in world.place()] == [single]
    assert world.reason(group) == "ReqNodeNotAvail"
    nodes.on_drain(world.cluster, "b", False)
    assert len(world.place()) == 3


@pytest.mark.parametrize(("sizes", "fits"), [([5, 5, 5], False), ([4, 4, 3, 3, 2], True)])
def test_whether_a_group_could_ever_fit(world, sizes, fits):
    members = Counter(Needs(10, gib * GIB, shared=True) for gib in sizes)
    assert groups.could_ever_fit(members, world.cluster.nodes.values()) == fits


def test_a_quota_takes_whole_groups(world):
    projects.on_projects(world.cluster, {"default": Project(sandboxes=3)})
    job = world.create(4, group_size=2)
    assert (len(world.place()), world.reason(job)) == (2, "AssocGrpJobsLimit")


@pytest.mark.parametrize(("size", "paused"), [(3, 3), (4, 0)])
def test_a_group_preempts_for_all_of_it_or_not_at_all(world, size, paused):
    world.create()
    world.create(3, qos="low")
    world.run()
    world.create(size, group_size=size, qos="high")
    world.place()
    assert len(world.decided(Pause)) == paused
