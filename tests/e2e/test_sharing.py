"""Order, place and pause, as a user asks for them and sees them in the commands and the SDK."""

import asyncio
import time
from contextlib import aclosing

import pytest

import libdsec.sync
from libdsec import (
    Conflict,
    DSecClient,
    DSecContainerRunArgs,
    InvalidRequest,
    SandboxEnded,
    StartTimeout,
)
from tests.support.sandboxes import eventually
from tests.support.waiting import scaled, wait_until

SITE = """
[nodes.node2]
features = ["fast"]
gres = { seat = 2, "fpga:u50" = 1 }

[nodes.node3]
features = ["slow"]

[partitions.short]
nodes = "node1"
default = true
max_time_s = 3600

[partitions.big]
nodes = "node2"
"""


def fields(cluster, job, layout):
    return cluster.output(f"dq -h -j {job} -o '{layout}'").split()


def test_partitions_features_and_gres_place_tasks_and_show_everywhere(new_cluster):
    cluster = new_cluster(nodes=2, config=SITE)
    job = cluster.submit("-p big -C fast --gres seat:2,fpga -q low -a 0-1 --wrap 'sleep 600'")
    cluster.wait_for_state(f"{job}_0", "RUNNING")
    assert fields(cluster, f"{job}_0", "%P %q %a %f %b %R") == [
        *("big", "low", "default", "fast", "seat:2,fpga:1", "node2")
    ]
    assert fields(cluster, f"{job}_1", "%r") == ["Resources"]
    other = cluster.finish("--wrap 'echo $SLURM_JOB_PARTITION $SLURM_JOB_QOS $SLURM_JOB_ACCOUNT'")
    assert (other["node"], other["stdout"]) == ("node1", "short normal default\n")

    table = cluster.output("dinfo")
    assert [line.split()[:2] for line in table.splitlines()[1:3]] == [
        *(["node1", "short*"], ["node2", "big"])
    ]
    assert "seat:2/2,fpga:u50:1/1" in table
    assert '[nodes."node3"] matches no node' in cluster.run("dsec up").stderr
    assert f"Job:{job}" in cluster.output(f"dctl show job={job}").replace(" ", "")
    assert "a limit with -t" in cluster.refused(f"dctl update {job} -p short")
    assert [(each["name"], each["preempts"]) for each in cluster.json("dctl show qos --json")] == [
        *(("high", ["low"]), ("normal", []), ("low", []))
    ]
    assert "Preempts:   low" in cluster.output("dctl show qos high")
    assert "Latency classes:\n  node[1-2]: " in table
    assert [node["name"] for node in cluster.json("dinfo -p big --json")] == ["node2"]
    assert "choose from" in cluster.refused("dinfo -p gpu")
    assert "Max time:  1:00:00" in cluster.output("dctl show partition short")
    assert cluster.json("dctl show partition big --json")["nodes"] == ["node2"]

    assert cluster.json("dq -p short --json") == cluster.json("dq -q high --json") == []
    assert len(cluster.json("dq -p big -q low -A default --json")) == 2
    line = cluster.output("dacct -n -r short -o JobID,Partition,Account,QOS")
    assert line.split() == [other["id"], "short", "default", "normal"]
    assert "no unfinished task" in cluster.run("dcancel -p short").stderr
    cluster.run("dcancel -q low -A default")
    assert {task["state"] for task in cluster.wait(job)} == {"CANCELLED"}


@pytest.mark.parametrize(
    ("directive", "advice"),
    [
        ("--partition=gpu_long", ("gpu_long", "main", "-p")),
        ("--account=def-smith", ("def-smith", "-A", "dproject list")),
        ("--qos=debug", ("debug", "high", "low")),
        ("--gres=gpu:1", ("gpu:1", "drop --gres or its #SBATCH line")),
        ("--constraint=skylake", ("skylake", "dinfo", "-C", "drop the flag or its #SBATCH line")),
    ],
)
def test_a_script_from_another_site_is_told_what_to_change(cluster, directive, advice):
    cluster.write("job.sh", f"#!/bin/sh\n#SBATCH {directive}\ntrue\n")
    error = cluster.refused("dsub job.sh")
    assert all(word in error for word in advice), error
    cluster.run(f"dsub --test-only {directive.partition('=')[0]}= job.sh")


def test_update_takes_flags_and_scontrols_words(cluster):
    first = cluster.submit("-H --wrap true")
    job = cluster.submit(f"-a 0-3 -b now+1day -d afterok:{first} --wrap true")
    assert fields(cluster, job, "%r %E") == ["Dependency", f"afterok:{first}"]
    before = int(*fields(cluster, job, "%Q"))

    cluster.run(f"dctl update {job} -q high --throttle 2 -t 5 -J urgent")
    assert fields(cluster, job, "%i %q %l %j") == [f"{job}_[0-3%2]", "high", "5:00", "urgent"]
    assert int(*fields(cluster, job, "%Q")) > before
    cluster.run(f"dctl update jobid={job} Nice=7 Dependency=")
    assert fields(cluster, job, "%r %E %y") == ["BeginTime", "(null)", "7"]
    parts = cluster.json(f"dctl show {job} --json")["priority"]
    assert parts["total"] == parts["qos"] + parts["age"] + parts["fair_share"] - 7
    assert f" = QoS {parts['qos']} + age " in cluster.output(f"dctl show {job}")

    cluster.run(f"dctl update job {job} StartTime=now")
    assert {task["state"] for task in cluster.wait(job)} == {"COMPLETED"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("12", "what to change"),
        ("QOS=high", "name a job"),
        ("12_3 QOS=high", "change together"),
        ("JobId=12 NumCPUs=4", "NumCPUs can't be changed"),
        ("JobId=12 TimeLimit=+10", "TimeLimit: give the whole limit"),
        ("12 -b soon", "--begin: 'soon' is not a time"),
        ("NodeName=node1 State=DOWN", "State=DRAIN"),
    ],
)
def test_a_wrong_update_is_refused_before_it_is_sent(new_terminal, words, message):
    assert message in new_terminal().refused(f"dctl update {words}")


def test_drun_waits_for_its_dependency_and_says_so(cluster):
    first = cluster.submit("-H --wrap 'echo made >file'")
    run = cluster.start(f"drun -d afterok:{first} -q high cat file")
    assert "is queued (Dependency)" in run.stderr.readline()
    cluster.run(f"dctl release {first}")
    assert run.communicate()[0] == "made\n"


def test_looking_at_a_paused_task_leaves_it_paused_and_entering_wakes_it(cluster):
    job = cluster.submit("--image host -J nap --label a=1 --wrap 'echo hi | tee /f; sleep 600'")
    wait_until(lambda: cluster.output(f"dlog {job}"))
    assert "name what to pause" in cluster.refused("dctl pause")
    assert cluster.output("dctl pause -n nap") == "1 task paused\n"
    assert "nothing to pause" in cluster.run("dctl pause -n nap").stderr
    assert cluster.output(f"dlog {job}") == "hi\n"
    assert cluster.json("dinfo --json")[0]["paused_count"] == 1
    assert fields(cluster, job, "%t %R") == ["S", "node1(PausedByUser)"]
    assert cluster.output("dctl resume --label a=1") == "1 task resumed\n"
    assert "nothing to resume" in cluster.run("dctl resume --label a=1").stderr
    for entering in (f"dexec {job} -- cat /f", f"dcp {job}:/f /dev/stdout"):
        assert cluster.output(f"dctl suspend {job}") == "1 task paused\n"
        assert cluster.output(entering) == "hi\n"
        cluster.wait_for_state(job, "RUNNING")


def test_drun_does_not_wake_its_own_task(cluster):
    run = cluster.start(
        "drun -J fore sh -c 'echo up; until [ -e go ]; do sleep 0.02; done; echo on'"
    )
    assert run.stdout.readline() == "up\n"
    cluster.run("dctl pause -n fore; touch go")
    assert cluster.output("dq -h -n fore -o %T") == "PAUSED\n"
    cluster.run("dctl resume -n fore")
    assert (run.communicate()[0], run.returncode) == ("on\n", 0)


async def test_the_sdk_pauses_and_resumes_and_only_a_call_wakes(client):
    args = DSecContainerRunArgs(name="run", labels={"step": "1"})
    boxes = [each async for each in client.run_containers(args, 3)]

    async def states():
        return [await each.state() for each in boxes]

    assert await client.pause(name="run") == 3
    listed = await client.list_sandboxes(name="run")
    assert await (await client.attach(boxes[0].id)).history() == []
    assert (len(listed), await states()) == (3, ["PAUSED"] * 3)
    assert await client.resume(boxes[:1]) == 1
    assert (await boxes[1].run_shell("echo hi")).stdout == "hi\n"
    await eventually(lambda: _equals(states, ["RUNNING", "RUNNING", "PAUSED"]))
    await asyncio.gather(*(each.pause() for each in boxes))
    assert await states() == ["PAUSED"] * 3
    await boxes[0].resume()
    assert await client.resume(labels={"step": "1"}) == 3
    assert await states() == ["RUNNING"] * 3
    with pytest.raises(InvalidRequest, match="which sandboxes to pause"):
        await client.pause()
    await boxes[0].stop()
    await eventually(lambda: _equals(boxes[0].state, "COMPLETED"))
    with pytest.raises(SandboxEnded):
        await boxes[0].pause()


async def _equals(read, value):
    return await read() == value


def test_a_fork_has_its_parents_standing_and_idle_times(cluster):
    args = DSecContainerRunArgs(qos="low", latency_class="ls", ttl_running_pause=0.5)
    with libdsec.sync.DSecClient(cluster.url) as blocking, blocking.run_container(args) as parent:
        parent.pause()
        (fork,) = parent.fork(1)
        spec = cluster.json(f"dctl show {fork.id.partition('_')[0]} --json")["spec"]
        assert (spec["qos"], spec["latency_class"]) == ("low", "ls")
        wait_until(lambda: fork.state() == "PAUSED")
        fork.resume()


async def test_a_group_comes_whole_and_one_that_does_not_fit_holds_nothing(client):
    args = DSecContainerRunArgs(latency_class="ls", name="group")
    with pytest.raises(InvalidRequest, match="groups of 4"):
        await anext(client.run_containers(args, 6, group_size=4))
    async with aclosing(client.run_containers(args, 6, group_size=3)) as coming:
        first = [await anext(coming) for _ in range(3)]
        assert [each.index for each in first] == [0, 1, 2]
        # One of the node's four CPUs is free.
        waiting = (await client.list_sandboxes(name="group"))[3:]
        assert [await each.state() for each in waiting] == ["PENDING"] * 3
        with pytest.raises(Conflict, match="has not started"):
            await waiting[0].pause()
        await client.stop(first[:2])
        assert [each.index async for each in coming] == [3, 4, 5]
    with pytest.raises(StartTimeout):
        await anext(client.run_containers(args, 2, group_size=2, timeout=0.2))


async def test_a_preemption_longer_than_a_timeout_changes_no_result(cluster, client):
    args = DSecContainerRunArgs(name="spare", qos="low", latency_class="ls", cpu_cores_limit=4)
    box = await client.run_container(args)
    gated = "until [ -e /go ]; do sleep 0.02; done; echo done"
    process, limit_s = await box.start(gated), scaled(4)  # The preemption must come within it.
    early = [process.wait(timeout=limit_s), box.run_shell(gated, timeout=limit_s)]
    calls = [asyncio.create_task(call) for call in early]
    urgent = await client.submit(wrap="sleep 600", qos="high", image="host")
    await eventually(lambda: _equals(box.state, "PAUSED"))
    assert await client.resume(name="spare") == 0
    calls.append(asyncio.create_task(box.run_shell("touch /go; echo done", timeout=limit_s)))
    began = time.monotonic()
    entering = cluster.start(f"dexec {box.id} -- echo in")
    assert "paused (Preempted)" in await asyncio.to_thread(entering.stderr.readline)
    await asyncio.sleep(began + limit_s + 0.2 - time.monotonic())
    resuming = asyncio.create_task(box.resume())
    assert not (await asyncio.wait([resuming, *calls], timeout=0.2))[0]

    await urgent.cancel()
    await resuming
    results = await asyncio.gather(*calls)
    assert [(each.stdout, each.timed_out) for each in results] == [("done\n", False)] * 3
    assert entering.communicate()[0] == "in\n"


async def test_a_schedule_is_made_by_a_flag_a_directive_or_a_call(cluster):
    script = cluster.write("night.sh", "#DSUB --cron '0 3 1 1 *' --image host\ntrue\n")
    made = [cluster.submit("night.sh"), cluster.submit("--cron @yearly --wrap true")]
    assert "exclude each other" in cluster.refused("dsub --cron @yearly --wait --wrap true")
    async with DSecClient(cluster.url) as own:
        with pytest.raises(InvalidRequest, match=r"call schedule\(\)"):
            await own.submit(script)
        assert await own.check(script, array="0-4") == 5
        made.append((await own.schedule(script)).schedule_id)
        assert [each.schedule_id for each in await own.list_schedules()] == made
        await own.remove_schedule(made.pop())
    cluster.run(f"dctl schedule remove {made[0]} {made[1]}")
    assert cluster.json("dctl schedule list --json") == cluster.json("dq --json") == []


async def test_none_of_a_group_comes_if_one_of_it_fails_to_start(client):
    good, bad = DSecContainerRunArgs(), DSecContainerRunArgs(init_user="nobody-of-that-name")
    coming = client.run_containers([good, bad, good, good], group_size=2)
    assert [(await anext(coming)).index for _ in range(2)] == [2, 3]
    with pytest.raises(SandboxEnded, match="before it started"):
        await anext(coming)
    assert [each.index for each in await client.list_sandboxes()] == [2, 3]
