"""Pools as tasks of the cluster, and batch jobs on FnCall."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import pytest

from dsec import api, calls
from dsec.errors import Overloaded
from examples.humaneval import evaluate
from examples.humaneval.bad_completions import BAD_COMPLETIONS, TASK_ID
from libdsec import DSecClient, sync
from libdsec import DSecFnCallArgs as Args
from tests.support import servers
from tests.support.features import require
from tests.support.sandboxes import eventually
from tests.support.waiting import scaled, wait_until

WHO = "import os, time; time.sleep({}); print(os.environ['DSEC_JOB_ID'])"
CONFIG = """[limits]
queued_calls = 1
[languages.awk]
file = "main.awk"
run = ["sh", "-c", ". ./main.awk"]
[services.judge]
hosts = ["judge.test:{}"]
address = "127.0.0.1"
"""


@pytest.fixture(autouse=True)
def _has_fncall(shared_cluster):
    require(shared_cluster, "subordinate ids")


def queued(cluster):
    return cluster.call(api.QUEUE, api.TaskFilter())


async def workers_of(client, count, seconds, **args):
    args = Args(code=WHO.format(seconds), timeout=scaled(60), **args)
    results = await asyncio.gather(*(client.call(args) for _ in range(count)))
    return {result.stdout for result in results}


async def test_a_pool_grows_is_shared_and_accounted_and_shrinks(cluster):
    limits = {"ttl_running_stop": scaled(1.5), "max_workers": 3}
    async with DSecClient(cluster.url) as client, DSecClient(cluster.url) as other:
        (first,) = await workers_of(client, 1, 0, **limits)
        assert await workers_of(other, 1, 0, **limits) == {first}
        seen = {first}
        while len(seen) < 3:
            seen |= await workers_of(client, 30, 0.05, **limits)
        assert len(seen) == len(queued(cluster)) == 3
        while len(queued(cluster)) > 1:
            await workers_of(client, 1, 0.05, **limits)
        await eventually(lambda: not queued(cluster))
        (task,) = cluster.tasks(first.strip())
        assert task["state"] == "COMPLETED"
        assert (task["name"], task["cpu_seconds"] is None or task["cpu_seconds"] > 0) == (
            "fncall",
            True,
        )
        assert not await workers_of(client, 1, 0, **limits) & seen


def test_the_guides_first_program_runs(cluster):
    guide = (Path(__file__).parents[2] / "docs/fncall.md").read_text()
    program = guide.partition("```python\n")[2].partition("```")[0]
    assert cluster.output([sys.executable, "-c", program]) == "hello\n['2', '4', '6']\n"


def test_the_blocking_client_calls_and_sees_a_folder_that_has_changed(cluster):
    args = Args(code="import judge", workspace=cluster.folder, env={"PYTHONPATH": "/workspace"})
    for word in ("old", "new"):
        cluster.write("judge.py", f"print({word!r})")
        with sync.DSecClient(cluster.url) as client:
            assert client.call(args).stdout == f"{word}\n"


async def test_calls_need_no_controller_and_outlive_the_daemon_and_their_worker(new_cluster):
    cluster = new_cluster()
    async with DSecClient(cluster.url) as client:

        async def keep_calling():
            while True:
                heard.append(await workers_of(client, 1, 0.01, max_workers=1))

        async def hear_more():
            count = len(heard)
            await eventually(lambda: len(heard) > count + 5 or calling.done())
            assert not calling.done(), calling.exception()

        heard, calling = [], asyncio.create_task(keep_calling())
        await hear_more()
        cluster.kill("dsecctld")
        await hear_more()
        cluster.kill("node1")
        await asyncio.to_thread(cluster.up)
        await hear_more()
        assert heard[-1] == heard[0]
        await client.stop(name="fncall")
        await hear_more()
        assert heard[-1] != heard[0]
        calling.cancel()


async def test_past_the_queues_bound_a_call_is_refused_and_sent_again(new_cluster):
    with servers.serving(servers.loopback(), servers.web) as port:
        cluster = new_cluster(config=CONFIG.format(port))
        async with DSecClient(cluster.url) as client:
            assert len(await workers_of(client, 40, 0.005, max_workers=1)) == 1
            (worker,) = await client.list_sandboxes(name="fncall")
            call = calls.FnCall(language="awk", code=b"sleep 0.3")
            sent = (worker._channel.call(call, calls.Result) for _ in range(3))
            answers = await asyncio.gather(*sent, return_exceptions=True)
            assert list(map(type, answers)) == [calls.Result, calls.Result, Overloaded]

            fetch = {"code": f"curl -s judge.test:{port}/x", "language": "shell"}
            assert (await client.call(Args(**fetch))).exit_code == 6
            assert "judge" in (await client.call(Args(**fetch, network_rules="judge"))).stdout


async def test_a_quota_bounds_the_pool_and_a_paused_worker_wakes(new_cluster):
    cluster = new_cluster()
    cluster.run("dproject create lab --sandboxes 1")
    async with DSecClient(cluster.url) as client:
        (only,) = await workers_of(client, 20, 0.05, project="lab")
        await client.pause(only.strip())
        assert await workers_of(client, 2, 0, project="lab") == {only}
        await eventually(lambda: len(queued(cluster)) == 1)


def test_tasks_take_turns_in_workers_and_each_has_its_own_row_result_and_files(cluster):
    script = """#!/usr/bin/env python3
import json, os, sys
assert "decimal" in sys.modules and os.listdir(".") == ["word"], os.listdir(".")
row = json.load(open(os.environ["DSEC_INPUT"]))
print(open("word").read(), os.environ["DSEC_ARRAY_TASK_ID"], sys.argv[1:])
open("out", "w").write(row["word"])
if row["n"] % 2:
    result = open(os.environ["DSEC_RESULT"], "w")
    json.dump(os.stat("/tmp").st_dev, result)
sys.exit(row["n"] == 4)
"""
    cluster.write("job.py", script)
    cluster.write("rows.jsonl", "".join(f'{{"n": {n}, "word": "w{n}"}}\n' for n in range(40)))
    flags = "--backend fncall --preload decimal --manifest rows.jsonl --input word:word"
    flags += " --collect out -D /tmp/work"
    tasks = cluster.wait(job := cluster.submit(f"{flags} -c 4 job.py x"))
    assert [task["state"] == "FAILED" for task in tasks] == [n == 4 for n in range(40)]
    assert [task["result"] is not None for task in tasks] == [bool(n % 2) for n in range(40)]
    assert len({task["result"] for task in tasks}) < 10
    assert cluster.log(tasks[39]) == "w39 39 ['x']\n"
    assert cluster.output(f"dcp {job}: got >&2; cat got/38/out") == "w38"
    wait_until(lambda: not os.listdir(cluster.home.node("node1").sandboxes))


def test_a_shell_task_has_its_limits_and_signals_and_drun_works(cluster):
    script = "trap 'echo warned' USR1; sleep 600 & while :; do wait; done"
    task = cluster.finish(f"--backend fncall -t {scaled(2):.0f}s --signal B:USR1@1", stdin=script)
    assert (task["state"], task["stdout"]) == ("TIMEOUT", "warned\n")
    assert cluster.output("echo hi | drun --backend fncall sh -c 'cat; id -u'") == "hi\n65534\n"
    assert "#!" in cluster.refused("dsub --backend fncall --preload json --wrap true")
    task = cluster.finish("--backend fncall --preload nunpy", stdin="#!/usr/bin/python3\n")
    assert (task["state"], "nunpy" in task["reason"]) == ("BOOT_FAIL", True)


@pytest.mark.parametrize(
    "flags", ["--host-job", "-o out", "--snapshot s", "--bind .:/b", "--network host"]
)
def test_what_would_outlive_a_call_is_refused(cluster, flags):
    assert "leaves nothing behind" in cluster.refused(f"dsub --backend fncall {flags} --wrap true")


@pytest.mark.slow
def test_killing_either_daemon_starts_no_script_twice_and_loses_no_result(new_cluster):
    count = 150 if scaled(1) == 1 else 20
    with servers.serving(servers.loopback(), servers.web) as port:
        cluster = new_cluster(config=CONFIG.format(port))
        script = f"""#!/usr/bin/python3
import os, time, urllib.request
index = os.environ["DSEC_ARRAY_TASK_ID"]
urllib.request.urlopen(f"http://judge.test:{port}/started/{{index}}").read(), time.sleep(0.05)
open(os.environ["DSEC_RESULT"], "w").write(index)
"""
        servers.Web.asked.clear()
        flags = f"--backend fncall --preload urllib.request --network judge --array 0-{count - 1}"
        job = cluster.submit(flags, stdin=script)
        for step, daemon in enumerate(("node1", "dsecctld", "node1", "node1"), 1):
            wait_until(lambda step=step: len(servers.Web.asked) > step * count // 6)
            cluster.kill(daemon, signal.SIGKILL)
            cluster.up()
        tasks = cluster.wait(job)
    assert [(task["result"], task["attempts"]) for task in tasks] == [(n, 1) for n in range(count)]
    assert set(servers.Web.asked.values()) == {1}


@pytest.mark.slow
@pytest.mark.alone
def test_humaneval_has_the_same_verdicts_as_on_containers(cluster):
    problems = evaluate.load_problems()
    completions = evaluate.reference_completions(problems)
    completions += [{"task_id": TASK_ID, "completion": text} for text in BAD_COMPLETIONS.values()]
    evaluate.write_json_lines(
        manifest := cluster.folder / "rows.jsonl", evaluate.make_rows(problems, completions)
    )
    states = []
    for backend in ("container", "fncall"):
        *flags, grader = evaluate.job_flags(manifest, f"{scaled(5):.0f}s", backend=backend)
        tasks = cluster.wait(cluster.submit(" ".join((*flags, grader))))
        states.append([evaluate.verdict(task) for task in tasks])
    assert states[0] == states[1] == [True] * len(problems) + [False] * len(BAD_COMPLETIONS)
