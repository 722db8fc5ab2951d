import pytest

from dsec.config import Qos
from dsec.scheduler import jobs, projects, relief
from dsec.scheduler.decisions import Pause, Resume, Stop
from dsec.scheduler.policy import Project
from dsec.states import State
from dsec.units import GIB
from tests.scheduler.world import World

TIGHT = {"cpu_overcommit": 1, "memory_overcommit": 1}
LS = {"latency_sensitive": True}


def stopped(world):
    world.place()
    return world.decided(Stop)


@pytest.mark.parametrize("reported", [State.CANCELLED, State.FAILED, State.OUT_OF_MEMORY])
def test_a_batch_task_is_requeued_however_it_dies_and_however_often(reported):
    world = World(max_requeues=0)
    world.join(cpus=1)
    world.submit(qos="low")
    for _ in range(3):
        [low] = world.run()
        world.submit(qos="high")
        assert stopped(world) == [low]
        conclusion = world.end(low, reported)[0]
        assert (conclusion.outcome.state, conclusion.state) == (State.PREEMPTED, State.PENDING)
        world.end(*world.run())


def test_one_that_may_not_be_requeued_is_the_last_choice_and_ends_preempted(world):
    world.join()
    world.submit(qos="low")
    [old] = world.run()
    world.now = 1000
    world.submit(qos="low", requeue=False)
    [young] = world.run()
    world.submit(2, qos="high")
    assert stopped(world) == [old, young]
    assert world.end(young, State.CANCELLED)[0].state is State.PREEMPTED


def test_the_fewest_go_and_then_the_youngest_on_any_node(world):
    world.join("a", cpus=4)
    world.submit(cpus=2, qos="low")
    world.run()
    world.join("b", cpus=2)
    world.now = 50
    world.submit(cpus=2, qos="low", needs={"nodelist": frozenset("b")})
    [young] = world.run()
    world.now = 90
    world.submit(2, qos="low")
    world.run()
    world.now = 100
    world.submit(cpus=2, qos="high")
    assert stopped(world) == [young]


def test_the_lowest_qos_goes_first():
    qos = {"a": Qos(priority=2, preempts=("b", "c")), "b": Qos(priority=1), "c": Qos()}
    world = World(qos=qos)
    world.join(cpus=4)
    world.submit(cpus=2, qos="b")
    world.submit(2, qos="c")
    world.run()
    world.submit(cpus=2, qos="a")
    assert [attempt.job.qos for attempt in stopped(world)] == ["c", "c"]


def test_nobody_goes_unless_that_makes_room(world):
    world.join()
    world.submit()
    world.submit(qos="low")
    world.run()
    world.submit(cpus=2, qos="high")
    world.submit(qos="high")
    assert stopped(world) == []


@pytest.mark.parametrize("bound", [{"throttle": 2}, {"project": "small"}])
def test_no_more_room_is_made_than_may_be_used(world, bound):
    projects.on_projects(world.cluster, {"small": Project(sandboxes=2)})
    world.join(cpus=8)
    world.submit(8, qos="low")
    world.run()
    world.submit(8, qos="high", **bound)
    assert len(stopped(world)) == 2


def test_room_is_made_once_and_kept_through_the_grace_time(world):
    world.join(cpus=4)
    world.submit(100, qos="low", time_limit_s=1)
    world.run()
    urgent = [world.submit(cpus=2, qos="high"), world.submit(qos="high")]
    first, *rest = stopped(world)
    assert (len(rest), stopped(world)) == (2, [])
    world.end(first, State.CANCELLED)
    assert (world.place(), world.decisions) == ([], [])
    for attempt in rest:
        world.end(attempt, State.CANCELLED)
    assert [attempt.job for attempt in world.place()] == urgent


def test_a_cancel_in_the_grace_time_stands(world):
    world.join(cpus=1)
    low = world.submit(qos="low")
    world.run()
    world.submit(qos="high")
    [victim] = stopped(world)
    jobs.on_cancel(world.cluster, low, low.indices)
    assert world.end(victim, State.CANCELLED)[0].state is State.CANCELLED


def displaced(world):
    world.join(cpus=1, **TIGHT)
    world.create(2, qos="low")
    [low] = world.run()
    world.create(qos="high")
    assert (world.place(), world.decided(Pause)) == ([], [low])
    assert (world.place(), world.decisions) == ([], [])
    world.rest(low)
    [high] = world.run()
    return low, high


def test_a_sandbox_is_paused_and_resumes_before_others_of_its_qos_start(world):
    low, high = displaced(world)
    assert (low.state, world.decided(Resume)) == (State.PAUSED, [])
    world.end(high)
    assert (world.place(), world.decided(Resume)) == ([], [low])
    assert (world.place(), world.decisions) == ([], [])
    world.rest(low, "running")
    assert (low.state, low.preempted) == (State.RUNNING, False)


def test_a_resume_that_was_lost_with_the_link_is_sent_again(world):
    low, high = displaced(world)
    world.end(high)
    world.place()
    world.join(cpus=1, has=[low.id], **TIGHT)
    assert world.place() == []
    world.rest(low)
    assert (world.place(), world.decided(Resume)) == ([], [low])


def test_a_node_that_has_just_joined_loses_nobody_until_it_has_said_who_is_paused(world):
    world.join(cpus=1, **TIGHT)
    world.create(qos="low")
    [low] = world.run()
    world.join(cpus=1, has=[low.id], **TIGHT)
    world.create(qos="high")
    assert (world.place(), world.decisions) == ([], [])
    assert world.beat()
    assert (world.place(), world.decided(Pause)) == ([], [low])


def test_an_idle_sandbox_gives_up_its_memory_first_and_one_that_cannot_pause_is_left(world):
    world.join(cpus=8, gib=2, **TIGHT)
    world.create(2, qos="low")
    idle, busy = world.run()
    world.rest(idle, cause="idle")
    world.create(qos="high")
    assert (world.place(), world.decided(Pause)) == ([], [idle])
    world.rest(idle, "running", error="it is ending")
    assert (world.place(), world.decided(Pause)) == ([], [busy])


def test_a_batch_task_takes_the_cpus_of_a_latency_sensitive_sandbox(world):
    world.join(cpus=1)
    world.create(qos="low", needs=LS)
    world.create(qos="low")
    ls, _ = world.run()
    world.submit(qos="high")
    assert (world.place(), world.decided(Pause)) == ([], [ls])


def test_starts_that_are_merely_under_way_cost_no_victim(world):
    world.join(cpus=1, gib=100, cpu_overcommit=100)
    world.create(10, qos="low")
    world.run()
    world.create(50, qos="high")
    assert (len(world.place()), world.decided(Pause)) == (32, [])


def test_pressure_is_met_in_growing_rounds_and_given_up_in_the_end(world):
    world.join(cpu_overcommit=100, memory_overcommit=100)
    world.create(20, qos="low")
    world.run()
    urgent = world.create(qos="high")
    rounds = []
    for _ in range(3):
        world.beat(pressure="memory is short")
        world.place()
        rounds.append(len(world.decisions))
        for attempt in world.decided(Pause):
            world.rest(attempt)
        assert (world.place(), world.decisions) == ([], [])
    assert (rounds, world.reason(urgent)) == ([1, 2, 4], "NodePressure")
    world.now = relief.EFFORT_S
    assert world.beat(pressure="memory is short")
    world.place()
    assert (len(world.decided(Resume)), world.decided(Pause)) == (7, [])


def test_victims_of_pressure_stay_paused_a_while_after_it_ends(world):
    world.join(cpu_overcommit=100, memory_overcommit=100)
    world.create(qos="low")
    [low] = world.run()
    world.beat(pressure="memory is short")
    urgent, _ = world.create(qos="high"), world.create(qos="low")
    world.place()
    world.rest(low)
    world.beat()
    assert ([attempt.job for attempt in world.place()], world.decided(Resume)) == ([urgent], [])


def test_a_pause_frees_the_cpus_and_waking_goes_before_any_start(world):
    world.join(cpus=1)
    world.submit(3)
    [first] = world.run()
    world.rest(first, cause="user")
    [second] = world.run()
    world.rest(first, "waking", "user")
    world.end(second)
    assert (world.place(), first.state) == ([], State.PAUSED)


def test_a_pause_keeps_reserved_memory(world):
    world.join(gib=1)
    world.submit(2)
    world.rest(world.run()[0], cause="user")
    assert world.place() == []


@pytest.mark.parametrize("kept", ["gres", "memory"])
def test_a_job_that_waits_for_a_preempted_sandbox_to_end_lets_it_resume(world, kept):
    gres = {"gres": (("fpga", 1),)}
    world.join(gres={"fpga": 1})
    world.create(cpus=2, qos="low", needs=LS | gres)
    [victim] = world.run()
    world.beat(shared_memory_bytes=GIB)
    world.submit(cpus=2, qos="high")
    world.place()
    world.rest(victim)
    [urgent] = world.run()
    waiting = world.submit(cpus=2, **{"needs": gres} if kept == "gres" else {"gib": 8})
    world.end(urgent)
    assert world.place() == []
    assert world.decided(Resume) == [victim]
    world.end(victim)
    assert [attempt.job for attempt in world.place()] == [waiting]
