"""Pausing, on real daemons. Where time must pass, another sandbox's timeout shows that it has."""

import asyncio
import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from libdsec import DSecClient, SandboxEnded, Starved, State
from libdsec import DSecContainerRunArgs as Args
from tests.support.features import require
from tests.support.leftovers import processes, recorded_cgroups
from tests.support.sandboxes import eventually
from tests.support.signals import stopped
from tests.support.sleepers import Sleepers
from tests.support.waiting import TIME_SCALE, scaled, wait_until

pytestmark = pytest.mark.kernel

CROWD = int(os.environ.get("DSEC_TEST_SANDBOXES", 100 if TIME_SCALE == 1 else 20))
TICKING = "while :; do date +%s.%N >> /ticks; sleep 0.02; done >/dev/null 2>&1 &"
UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"


@pytest.fixture(params=["cluster", "rootless_cluster"])
def node(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def client(node):
    async with DSecClient(node.url) as client:
        yield client


async def becomes(sandbox, state):
    async def is_so():
        return await sandbox.state() is state

    await eventually(is_so)


async def let_pass(client, seconds):
    async with await client.run_container(Args(cpu_cores_limit=0.1)) as witness:
        with suppress(Starved):  # The time has passed either way.
            assert (await witness.run_shell("sleep 600", timeout=scaled(seconds))).timed_out


async def ticks_between(sandbox, start, end):
    """It also checks that the ticking has gone on since."""
    while (ticks := [*map(float, (await sandbox.read_file("/ticks")).split())])[-1] < end:
        await asyncio.sleep(0.02)
    return [tick for tick in ticks if start < tick < end]


async def ticking(client, **args):
    sandbox = await client.run_container(Args(**args))
    await sandbox.run_shell(f"date +%s.%N > /ticks; {TICKING}")
    return sandbox


def reason(cluster, task):
    (entry,) = cluster.json(f"dq --json -j {task}")
    return entry["reason"]


def memory_bytes(cluster, sandbox):
    folders = (
        folder
        for top in recorded_cgroups(cluster.home)
        for folder in top.glob(f"sandboxes/commands/*/shared/{sandbox.id}[!0-9]*")
    )
    files = (f / name for f in folders for name in ("memory.current", "memory.usage_in_bytes"))
    return int(next(file for file in files if file.exists()).read_text())


def agents(cluster):
    found = set()
    for pid in processes(cluster.home):
        with suppress(FileNotFoundError, ProcessLookupError):
            if Path(f"/proc/{pid}/comm").read_text() == "dsec-agent\n":
                found.add(pid)
    return found


def has_swap():
    return len(Path("/proc/swaps").read_text().splitlines()) > 1


async def test_nothing_moves_until_a_call_wakes_it_and_looking_does_not(node, client):
    sandbox = await ticking(client)
    waiter = await sandbox.start(f"cd /; {UNTIL_GO}; echo went")
    await sandbox.pause()
    paused_at = time.time()
    waiting = asyncio.create_task(waiter.wait())
    assert len(await sandbox.history()) == 2
    assert sandbox.id in await asyncio.to_thread(node.output, "dq")
    await let_pass(client, 0.3)
    assert await sandbox.state() is State.PAUSED
    woken_at = time.time()
    await sandbox.write_file("/go", "")
    assert (await waiting).stdout == "went\n"
    await becomes(sandbox, State.RUNNING)
    assert await ticks_between(sandbox, paused_at, woken_at) == []


async def test_following_a_commands_output_undoes_no_pause_that_is_under_way(client):
    sandbox = await client.run_container()
    talker = await sandbox.start("while :; do echo; done")

    async def follow():
        async for _ in talker.stdout:
            pass

    following = asyncio.create_task(follow())
    for _ in range(5):
        await sandbox.resume()
        await sandbox.run_shell("true")
        await sandbox.pause()
        await let_pass(client, 0.05)
        assert await sandbox.state() is State.PAUSED
    await talker.kill()
    await following


async def test_an_http_call_wakes_the_server_and_waiting_writes_keep_their_order(client):
    sandbox = await client.run_container()
    await sandbox.run_shell(
        "python3 -m http.server -d / -b 127.0.0.1 8000 >/dev/null 2>&1 & "
        "until (echo > /dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.05; done"
    )
    await sandbox.pause()
    await asyncio.gather(*(sandbox.write_file("/last", str(number)) for number in range(50)))
    await sandbox.pause()
    assert (await sandbox.http(8000, path="/last")).body == b"49"


async def test_the_time_limit_and_timeouts_stand_still(client):
    sandbox = await client.run_container(Args(time_limit=scaled(4)))
    ending = await sandbox.start(f"cd /; {UNTIL_GO}", timeout=scaled(3))
    endless = await sandbox.start("sleep 600", timeout=scaled(2))
    await sandbox.pause()
    await let_pass(client, 4.1)
    await sandbox.write_file("/go", "")
    result = await ending.wait()
    assert (result.exit_code, result.timed_out) == (0, False)
    result = await endless.wait()
    assert result.timed_out
    assert result.duration < scaled(4)
    await becomes(sandbox, State.TIMEOUT)


@pytest.mark.alone
async def test_a_batch_tasks_limit_and_warning_stand_still_and_a_pause_is_no_starvation(
    node, client
):
    script = "trap 'date +%s.%N' USR1; touch up; while :; do :; done"
    job = node.submit(
        f"-c 0.1 -t {round(4 * TIME_SCALE)}s --signal B:USR1@{round(TIME_SCALE)}", stdin=script
    )
    wait_until((node.folder / "up").exists)
    node.wait_for_state(job, "RUNNING")
    assert await client.pause(str(job)) == 1
    await let_pass(client, 4.1)
    resumed_at = time.time()
    await client.resume(str(job))
    (task,) = node.wait(job)
    assert (task["state"], task["attempts"]) == ("TIMEOUT", 1)
    assert float(node.log(task)) > resumed_at


async def test_an_idle_sandbox_pauses_then_stops_and_one_that_is_waited_for_wakes(node, client):
    # It comes first, so that its own idle time has passed once the next two have stopped.
    held = await client.run_container(Args(ttl_running_stop=scaled(2)))
    await held.pause()
    forgotten = await client.run_container(Args(ttl_running_pause=0.1, ttl_paused_stop=1))
    unused = await client.run_container(Args(ttl_running_pause=0.1, ttl_running_stop=scaled(2)))
    working = await client.run_container(Args(ttl_running_pause=0.1))
    await working.start("sleep 1; sleep 0.1; echo done", key="work")
    await becomes(working, State.PAUSED)
    assert (await (await working.start("never run", key="work")).wait()).stdout == "done\n"
    for sandbox, why in ((forgotten, "paused for"), (unused, "idle for")):
        await becomes(sandbox, State.TIMEOUT)
        assert node.tasks(sandbox.id)[0]["reason"].startswith(why)
    assert await held.state() is State.PAUSED


async def test_a_paused_sandbox_can_be_stopped_and_leaves_no_process(client):
    sandbox, sleepers = await client.run_container(), Sleepers()
    await sandbox.run_shell(f"{sleepers.command} >/dev/null 2>&1 &")
    await eventually(lambda: sleepers)
    await sandbox.pause()
    await sandbox.stop()
    with pytest.raises(SandboxEnded):
        await sandbox.run_shell("true")
    await eventually(lambda: not sleepers)


@pytest.mark.parametrize(
    ("flags", "state", "said"),
    [("", "CANCELLED", "TERM\n"), ("-s USR1", "COMPLETED", "USR1\n")],
)
def test_a_paused_batch_task_takes_signals(node, flags, state, said):
    script = 'for s in TERM USR1; do trap "echo $s; exit 0" $s; done; touch up; sleep 600 & wait'
    job = node.submit("", stdin=script)
    wait_until((node.folder / "up").exists)
    node.run(f"dctl pause {job}; dcancel {flags} {job}")
    (task,) = node.wait(job)
    assert (task["state"], task["exit_code"], node.log(task)) == (state, 0, said)


async def test_a_snapshot_leaves_a_paused_sandbox_paused(client):
    sandbox = await ticking(client)
    await sandbox.pause()
    paused_at = time.time()
    (fork,) = await sandbox.fork(1)
    await let_pass(client, 0.2)
    assert await sandbox.state() is State.PAUSED
    assert await ticks_between(sandbox, paused_at, time.time()) == []
    assert (await sandbox.read_file("/ticks")).startswith(await fork.read_file("/ticks"))


async def test_a_pause_frees_reserved_cpus_and_waking_goes_before_new_starts(cluster):
    first = cluster.submit("-c 4", stdin=f"touch up; {UNTIL_GO}; echo first >> order")
    wait_until((cluster.folder / "up").exists)
    cluster.run(f"dctl pause {first}")
    second = cluster.submit("-c 4", stdin=f"{UNTIL_GO}; echo second >> order")
    cluster.wait_for_state(second, "RUNNING")
    third = cluster.submit("-c 4", stdin="echo third >> order")
    cluster.run(f"dctl resume {first}")
    assert reason(cluster, first) == "Waking"
    cluster.write("go", "")
    cluster.wait(third)
    assert (cluster.folder / "order").read_text().split() == ["second", "first", "third"]


@pytest.mark.slow
async def test_calls_to_a_preempted_sandbox_wait_through_a_restart_and_hold_up_no_others(
    new_cluster,
):
    cluster = new_cluster(cpus=2, config="[node]\ncpu_overcommit = 1\n")
    async with DSecClient(cluster.url) as client:
        victim, other = await ticking(client, qos="low"), await client.run_container()
        urgent = await client.run_container(Args(qos="high"))
        await becomes(victim, State.PAUSED)
        paused_at = time.time()
        calls = asyncio.gather(
            victim.run_shell("echo back", timeout=scaled(0.5)),
            *(victim.read_file("/ticks") for _ in range(20)),
            *(victim.write_file(f"/{number}", bytes(8 << 20)) for number in range(9)),
        )
        await asyncio.to_thread(cluster.kill, "node1")
        await asyncio.to_thread(cluster.up)
        assert (await other.run_shell("sleep 600", timeout=scaled(0.6))).timed_out
        assert await other.read_file("/etc/passwd")
        assert (calls.done(), reason(cluster, victim.id)) == (False, "Preempted")
        freed_at = time.time()
        await urgent.stop()
        assert (await calls)[0].stdout == "back\n"
        assert await ticks_between(victim, paused_at, freed_at) == []


@pytest.mark.slow
async def test_killing_the_node_at_any_moment_leaves_each_sandbox_paused_or_running(new_cluster):
    cluster, chance = new_cluster(), random.Random(5)
    async with DSecClient(cluster.url) as client:
        sandboxes = [await ticking(client, name="crowd") for _ in range(6)]
        resting = await ticking(client)
        command = asyncio.create_task(resting.run_shell(f"cd /; {UNTIL_GO}", timeout=scaled(2)))
        await eventually(lambda: _has_commands(resting, 2))
        await resting.pause()
        rested_at = time.time()
        for verb in (client.pause, client.resume, client.pause, client.resume):
            changing = asyncio.create_task(verb(name="crowd"))
            await asyncio.sleep(chance.uniform(0.002, 0.015))
            await asyncio.to_thread(cluster.kill, "node1")
            await asyncio.to_thread(cluster.up)
            await asyncio.gather(changing, return_exceptions=True)
            since, states = time.time(), [await sandbox.state() for sandbox in sandboxes]
            await let_pass(client, 0.3)
            until = time.time()
            for sandbox, state in zip(sandboxes, states, strict=True):
                assert bool(await ticks_between(sandbox, since, until)) == (state is State.RUNNING)
            await verb(name="crowd")
        assert await ticks_between(resting, rested_at, time.time()) == []
        await resting.write_file("/go", "")
        assert (await command).exit_code == 0


async def _has_commands(sandbox, count):
    return len(await sandbox.history()) == count


async def test_a_pause_that_waits_for_a_hung_agent_holds_up_no_stop(new_cluster):
    cluster = new_cluster()
    async with DSecClient(cluster.url) as client:
        before = agents(cluster)
        sandbox = await client.run_container(Args(ttl_running_pause=scaled(1)))
        await sandbox.run_shell("true")
        (agent,) = agents(cluster) - before
        with stopped(agent):
            await let_pass(client, 1.1)
            await asyncio.wait_for(sandbox.stop(), scaled(15))
            await eventually(lambda: agent not in agents(cluster))


async def test_a_paused_sandbox_whose_agent_dies_with_no_daemon_leaves_nothing(new_cluster):
    cluster = new_cluster()
    async with DSecClient(cluster.url) as client:
        sandbox = await ticking(client)
        await sandbox.pause()
        cluster.kill("node1")
        for pid in agents(cluster):
            os.kill(pid, signal.SIGKILL)
        await asyncio.to_thread(cluster.up)
        await becomes(sandbox, State.NODE_FAIL)
    wait_until(lambda: not os.listdir(cluster.home.node("node1").sandboxes))


async def test_a_pause_gives_memory_back_and_the_limit_holds_again_after_it(cluster):
    require(cluster, "a memory cgroup")
    # Without swap only files can be given back.
    place = "/dev/shm/data" if has_swap() else "/data"
    async with DSecClient(cluster.url) as client:
        sandbox = await client.run_container(Args(memory_limit_mb=96))
        made = await sandbox.run_shell(f"seq 5000000 > {place}; cksum {place}")
        before = memory_bytes(cluster, sandbox)
        assert before > 30 << 20
        await sandbox.pause()
        await eventually(lambda: memory_bytes(cluster, sandbox) < before / 5)
        assert (await sandbox.run_shell(f"cksum {place}")).stdout == made.stdout
        assert (await sandbox.exec(["python3", "-c", "b'x' * (150 << 20)"])).oom_killed


@pytest.mark.alone
async def test_a_node_that_runs_short_takes_from_idle_sandboxes_first(new_cluster):
    cluster = new_cluster(mem="256M")
    require(cluster, "a memory cgroup")
    place = "/dev/shm/data" if has_swap() else "/data"
    async with DSecClient(cluster.url) as client:
        idle, busy = [box async for box in client.run_containers(Args(memory_limit_mb=256), 2)]
        made = await idle.run_shell(f"seq 5000000 > {place}; cksum {place}")
        before = memory_bytes(cluster, idle)
        hog = await busy.start(["python3", "-c", "b = b'x' * (210 << 20); input()"])
        waiting = asyncio.create_task(hog.wait())
        await eventually(lambda: memory_bytes(cluster, idle) < before / 5)
        assert await idle.state() is State.RUNNING
        await hog.write(b"\n")
        assert (await waiting).exit_code == 0
        assert (await idle.run_shell(f"cksum {place}")).stdout == made.stdout


async def test_a_crowd_pauses_and_resumes_by_name_with_processes_and_files_intact(new_cluster):
    """DSEC_TEST_SANDBOXES sets its size."""
    cluster = new_cluster()
    args = Args(name="crowd", cpu_cores_limit=0.2, memory_limit_mb=32)
    async with DSecClient(cluster.url) as client:
        crowd = [sandbox async for sandbox in client.run_containers(args, CROWD)]
        keep = "echo $DSEC_JOB_ID > /file; read -r line; echo $line $DSEC_JOB_ID; cat /file"
        keepers = await asyncio.gather(*(sandbox.start(keep) for sandbox in crowd))
        for verb, state in ((client.pause, State.PAUSED), (client.resume, State.RUNNING)):
            assert await verb(name="crowd") == CROWD
            assert cluster.states(crowd[0].id.partition("_")[0]) == [state] * CROWD
        await asyncio.gather(*(keeper.write(b"alive\n") for keeper in keepers))
        results = await asyncio.gather(*(keeper.wait() for keeper in keepers))
        assert [each.stdout for each in results] == [f"alive {s.id}\n{s.id}\n" for s in crowd]
