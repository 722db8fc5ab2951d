import json
import runpy
import ssl
import sys
import urllib.request
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.harness.ports import free_ports
from dsec import api
from libdsec import DSecClient
from tests.support.clients import python_with
from tests.support.servers import loopback, serving, web
from tests.support.waiting import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/worker_rollout"
WORDS = ["apple", "river", "stone", "green"]
CONFIG = """
[controller]
listen = "127.0.0.1:{port}"
[node]
listen = "127.0.0.1:0"
[services.model]
mirror = "{model}"
env = {{ OPENAI_BASE_URL = "{{url}}/v1" }}
"""
FETCH = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).status)"


def answer(url, question):
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 8}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
        return json.load(response)["choices"][0]["message"]["content"]


async def test_the_agent_reaches_the_model_and_no_other_server(new_cluster):
    callers = []

    def other(connection):
        callers.append(connection)
        web(connection)

    with serving(loopback(), web) as model_port, serving(loopback(), other) as other_port:
        config = CONFIG.format(port=free_ports(1)[0], model=f"http://127.0.0.1:{model_port}")
        config += f'[services.other]\nmirror = "http://127.0.0.1:{other_port}"\n'
        agent = runpy.run_path(str(EXAMPLE / "worker.py"))["AGENT"]
        async with (
            DSecClient(new_cluster(config=config).url) as client,
            await client.run_container(agent) as trunk,
        ):
            (fork,) = await trunk.fork(1)

            async def reaches(sandbox, host, port):
                result = await sandbox.exec(["python3", "-c", FETCH, f"http://{host}:{port}/"])
                return result.stdout == "200\n"

            for sandbox in (trunk, fork):
                assert await reaches(sandbox, "model.dsec.internal", model_port)
                for host in ("model.dsec.internal", "other.dsec.internal"):
                    assert not await reaches(sandbox, host, other_port)
            assert not callers
            # So it was the rule that stood in the way.
            await fork.set_network_rules({"other": True})
            assert await reaches(fork, "other.dsec.internal", other_port)
            await fork.stop()


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_killed_trainer_collects_every_trajectory_and_no_command_ran_twice(
    new_cluster, new_terminal
):
    python = python_with(*(EXAMPLE / "requirements.txt").read_text().split())
    # The one test that needs a public server, and so the host's certificates.
    quiet = {
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "SSL_CERT_FILE": ssl.get_default_verify_paths().cafile or "",
    }
    command = [str(python), str(EXAMPLE / "endpoint.py"), "--port", "0"]
    endpoint = new_terminal().start(command, env=quiet, stderr=None)
    url = endpoint.stdout.readline().strip()
    assert url, "the endpoint has not started"
    assert "Paris" in answer(url, "What is the capital of France?")
    cluster = new_cluster(config=CONFIG.format(port=free_ports(1)[0], model=url))
    step = cluster.folder / "step"
    trainer = [sys.executable, str(EXAMPLE / "trainer.py"), str(step), "--at-once", "1", *WORDS]

    first = cluster.start(trainer)
    for _ in WORDS[:2]:
        line = first.stdout.readline()
        assert "rewards" in line, line or first.stderr.read()
    first.kill()
    first.wait()
    assert len(list(step.glob("trajectories-*.json"))) == 2
    job = int(line.partition("_")[0])
    wait_until(lambda: cluster.states(job)[2] == "COMPLETED", "work to go on", timeout_s=300)
    assert cluster.output(trainer, timeout_s=300).endswith("4 problems collected, 0 discarded\n")

    endpoint.kill()
    asked = [json.loads(line) for line in endpoint.stdout][1:]
    said = {request["user"]: request["content"].strip() for request in asked}
    assert Counter(request["user"] for request in asked) == dict.fromkeys(said, 1)
    assert len(said) == 5 * len(WORDS)
    tasks = {task["id"]: task for task in cluster.json("dacct --json")}
    for index, word in enumerate(WORDS):
        trajectories = json.loads((step / f"trajectories-{index}.json").read_text())
        assert len(trajectories) == 2
        for branch, trajectory in enumerate(trajectories):
            turns = [f"{word}/trunk/0", *(f"{word}/branch-{branch}/{n}" for n in (1, 2))]
            assert [turn["command"] for turn in trajectory["turns"]] == [said[t] for t in turns]
            assert trajectory["turns"][-1]["ran_so_far"] == turns
            # The model is sampled, so only its usual answer has a known reward.
            if said[turns[-1]] == f"echo 'echo {word}' > say.sh":
                assert trajectory["reward"] == 1
            for kind, rules in (("sandbox", {"model": True}), ("grader", {})):
                its_job = api.JobRef(job_id=tasks[trajectory[kind]]["job_id"])
                assert cluster.call(api.JOB, its_job).spec.rules.network == rules
    # A worker, a trunk, two forks and two graders for each.
    ends = Counter((task["state"], task["attempts"]) for task in tasks.values())
    assert ends == {("COMPLETED", 1): 6 * len(WORDS)}
