"""Live sandboxes through restarts of both daemons, a short node and a broken agent."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from libdsec import DSecClient, DSecContainerRunArgs, SandboxEnded, Starved, State
from tests.support.features import require
from tests.support.leftovers import processes
from tests.support.sandboxes import eventually
from tests.support.waiting import scaled

pytestmark = pytest.mark.kernel


async def test_commands_run_once_and_shells_keep_their_state_while_both_daemons_restart(
    new_cluster,
):
    cluster, done = new_cluster(), False

    async def work(sandbox, progress):
        """Each step counts itself in a variable and in a file, which must agree with the client."""
        shell, echo = await sandbox.open_shell(), await sandbox.start(["cat"])
        slow = asyncio.create_task(
            sandbox.run_shell("echo x >> /slow; until [ -e /go ]; do sleep 0.05; done; cat /slow")
        )
        steps = 0
        while not done:
            steps = progress[sandbox.index] = steps + 1
            assert (await shell.run("n=$((n + 1)); echo $n")).stdout == f"{steps}\n"
            assert (
                int((await sandbox.run_shell("echo x >> /count; wc -l < /count")).stdout) == steps
            )
            await echo.write(b"x")
        await sandbox.write_file("/go", "")
        await echo.close_stdin()
        assert (await slow).stdout == "x\n"
        assert (await echo.wait()).stdout == "x" * steps
        history = await sandbox.history()
        assert [entry.exit_code for entry in history] == [0] * (2 * steps + 2)

    async with DSecClient(cluster.url) as client, asyncio.TaskGroup() as group:
        progress = [0] * 4

        async def more_progress():
            target = max(progress) + 5
            while min(progress) < target:
                await asyncio.sleep(0.01)

        async for sandbox in client.run_containers(DSecContainerRunArgs(), len(progress)):
            group.create_task(work(sandbox, progress))
        await more_progress()
        await asyncio.to_thread(cluster.kill, "dsecctld")
        await more_progress()  # With no controller at all.
        for number in (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
            await asyncio.to_thread(cluster.up)
            await more_progress()
            await asyncio.to_thread(cluster.kill, "node1", number)
        await asyncio.to_thread(cluster.up)
        await more_progress()
        done = True


@pytest.mark.alone
async def test_sandboxes_that_all_grow_at_once_cost_the_node_nothing_and_nobody_is_blamed(
    new_cluster,
):
    cluster = new_cluster(mem="512M")
    require(cluster, "a memory cgroup")
    daemon = cluster.pid("node1")
    reserved = cluster.submit(
        '--mem 128M --wrap "python3 -c \'import os, time; b = b\\"x\\" * (90 << 20); '
        'open(\\"grown\\", \\"w\\")\nwhile not os.path.exists(\\"go\\"): time.sleep(0.05)\'"'
    )
    hog = "import time; b = b'x' * (200 << 20); time.sleep(2)"
    async with DSecClient(cluster.url) as client:
        args = DSecContainerRunArgs(memory_limit_mb=400)
        sandboxes = [sandbox async for sandbox in client.run_containers(args, 8)]
        await eventually((cluster.folder / "grown").exists)
        growing = (sandbox.exec(["python3", "-c", hog]) for sandbox in sandboxes)
        outcomes = await asyncio.gather(*growing, return_exceptions=True)

        lost = [outcome for outcome in outcomes if isinstance(outcome, SandboxEnded)]
        fine = [outcome for outcome in outcomes if not isinstance(outcome, Exception)]
        assert lost
        assert len(lost) + len(fine) == 8
        assert all(error.state is State.PREEMPTED for error in lost)
        assert all((result.exit_code, result.oom_killed) == (0, False) for result in fine)
        assert (await (await client.run_container()).run_shell("echo on")).stdout == "on\n"
    cluster.write("go", "")
    (task,) = cluster.wait(reserved)
    assert (task["state"], task["attempts"], cluster.pid("node1")) == ("COMPLETED", 1, daemon)


async def test_a_node_whose_memory_is_in_use_admits_no_more_until_it_frees(new_cluster):
    cluster = new_cluster(mem="256M")
    require(cluster, "a memory cgroup")
    async with DSecClient(cluster.url) as client:
        args = DSecContainerRunArgs(memory_limit_mb=512)
        first = await client.run_container(args)
        assert (await first.run_shell("head -c 240M /dev/zero > /dev/shm/held")).exit_code == 0
        await asyncio.sleep(0.6)  # On a calm node, a measurement serves for half a second.
        second = asyncio.create_task(client.run_container(args))
        while "Pressure" not in await asyncio.to_thread(cluster.output, "dq"):
            assert not second.done()
        await first.run_shell("rm /dev/shm/held")
        assert await (await second).state() is State.RUNNING


@pytest.mark.alone
async def test_a_timeout_that_others_caused_is_not_the_commands(new_cluster):
    cluster = new_cluster()
    require(cluster, "a CPU cgroup")
    on_one_cpu = f"taskset -c {min(os.sched_getaffinity(0))} sh -c 'while :; do :; done'"
    async with DSecClient(cluster.url) as client:
        *others, victim = [box async for box in client.run_containers(DSecContainerRunArgs(), 6)]
        for other in others:
            await other.start(on_one_cpu, timeout=scaled(20))
        with pytest.raises(Starved):
            await victim.run_shell(on_one_cpu, timeout=scaled(1))
        brief = "while :; do awk 'BEGIN { for (i = 0; i < 1e5; i++); }'; done"
        shell = await victim.open_shell()
        await shell.run(f"taskset -cp {min(os.sched_getaffinity(0))} $$")
        for endless in (brief, "while :; do :; done"):
            with pytest.raises(Starved):
                await shell.run(endless, timeout=scaled(1))
        assert (await victim.run_shell("sleep 600", timeout=scaled(0.5))).timed_out


async def test_a_sandbox_whose_agent_dies_is_lost_and_never_run_again(new_cluster):
    cluster = new_cluster()
    async with DSecClient(cluster.url) as client:
        sandbox = await client.run_container()
        call = asyncio.create_task(sandbox.exec(["sleep", "600"]))
        await sandbox.run_shell("true")
        names = {pid: Path(f"/proc/{pid}/comm").read_text() for pid in processes(cluster.home)}
        (agent,) = [pid for pid, name in names.items() if name == "dsec-agent\n"]
        os.kill(agent, signal.SIGKILL)
        with pytest.raises(SandboxEnded) as raised:
            await call
        assert raised.value.state is State.NODE_FAIL
        assert [task["attempts"] for task in cluster.tasks(sandbox.id)] == [1]
