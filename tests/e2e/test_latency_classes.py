"""What a sandbox of each class may do. `scripts/bench qos` shows how well that protects."""

import asyncio
import os

import pytest

from dsec import api
from libdsec import DSecClient, Starved, State
from libdsec import DSecContainerRunArgs as Args
from tests.support.sandboxes import eventually
from tests.support.sleepers import Sleepers
from tests.support.waiting import scaled

pytestmark = pytest.mark.kernel

ESCAPES = """#!/usr/bin/python3
import ctypes, os, resource, subprocess, threading
policies = set()
def look():
    policies.add(os.sched_getscheduler(0) & ~os.SCHED_RESET_ON_FORK)
def refused(attempt):
    try:
        attempt()
    except (PermissionError, ValueError):
        return True
    return False

for policy in (os.SCHED_OTHER, os.SCHED_BATCH, os.SCHED_IDLE | os.SCHED_RESET_ON_FORK):
    os.sched_setscheduler(0, policy, os.sched_param(0))
    look()
assert refused(lambda: os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1)))
assert refused(lambda: resource.setrlimit(resource.RLIMIT_NICE, (40, 40)))
assert ctypes.CDLL(None).prctl(62, 1, 0, 1, 0) == -1, "it made a cookie"
(thread := threading.Thread(target=look)).start()
thread.join()
child = "setsid nice chrt -o 0 cut -d' ' -f41 /proc/self/stat"
policies.add(int(subprocess.check_output(child, shell=True)))
print(policies)
"""


def classes(cluster):
    (node,) = cluster.call(api.NODES, api.Nothing())
    return node.latency_classes


@pytest.fixture
def classed(cluster):
    if not classes(cluster):
        pytest.skip("this node has no CPU cgroup with cpu.idle")
    return cluster


@pytest.mark.parametrize("flags", ["", "--image host", "--oversubscribe"])
def test_a_best_effort_task_cannot_leave_sched_idle_and_is_not_hurt_for_trying(classed, flags):
    task = classed.finish(flags, stdin=ESCAPES)
    assert (task["stdout"], task["stderr"]) == (f"{{{os.SCHED_IDLE}}}\n", "")


async def test_commands_and_shells_have_the_class_of_their_sandbox(classed):
    policy = "cut -d' ' -f41 /proc/self/stat"
    async with DSecClient(classed.url) as client:
        for latency_class, wanted in (("be", os.SCHED_IDLE), ("ls", os.SCHED_OTHER)):
            sandbox = await client.run_container(Args(latency_class=latency_class))
            shell = await sandbox.open_shell()
            results = [await sandbox.run_shell(policy), await shell.run(policy)]
            assert [int(result.stdout) for result in results] == [wanted, wanted]


@pytest.mark.parametrize("fixture", ["cluster", "rootless_cluster"])
def test_a_sensitive_task_runs_only_where_the_node_and_the_doctor_say_it_can(request, fixture):
    node = request.getfixturevalue(fixture)
    (finding,) = [f for f in node.json("dsec doctor --json") if f["topic"] == "latency classes"]
    if classes(node):
        assert node.finish("--latency-class ls --wrap true")["state"] == "COMPLETED"
        assert (finding["verdict"] == "ok") == ("shared" not in classes(node))
    else:
        assert "latency" in node.refused("dsub --latency-class ls --wrap true")
        assert finding["verdict"] == "limited"


async def test_sensitive_cpus_are_never_overcommitted_and_a_pause_frees_them(classed):
    args = Args(latency_class="ls", cpu_cores_limit=3)
    async with DSecClient(classed.url) as client:
        first = await client.run_container(args)
        second = asyncio.create_task(client.run_container(args))
        while "Resources" not in await asyncio.to_thread(classed.output, "dq"):
            assert not second.done()
        await first.pause()
        second = await second
        call = asyncio.create_task(first.run_shell("echo awake"))
        while "Waking" not in await asyncio.to_thread(classed.output, "dq"):
            assert not call.done()
        await second.stop()
        assert (await call).stdout == "awake\n"


@pytest.mark.alone
async def test_a_starved_sandbox_is_not_blamed_and_still_dies(classed):
    """At their own share of the CPU, so many processes would take a minute to exit."""
    cpu = max(os.sched_getaffinity(0))
    spin = f"taskset -c {cpu} sh -c 'while :; do :; done'"
    sleepers = Sleepers()
    crowd = (
        f"taskset -cp {cpu} $$; for i in $(seq 300); do {sleepers.command} & done >/dev/null 2>&1"
    )
    async with DSecClient(classed.url) as client:
        victim = await client.run_container()
        await victim.run_shell(crowd)
        await eventually(lambda: len(sleepers) == 300)
        rival = await client.run_container(Args(latency_class="ls", cpu_cores_limit=2))
        await rival.start(spin, timeout=scaled(60))
        with pytest.raises(Starved):
            await victim.run_shell(spin, scaled(1.5))
        await victim.stop()
        async with asyncio.timeout(scaled(10)):
            await eventually(lambda: not sleepers)
        assert await rival.state() is State.RUNNING
