"""Run by `test_frameworks.py`, where mini-swe-agent is installed."""

import subprocess
import sys

import pytest
import yaml
from minisweagent import package_dir
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments import get_environment
from minisweagent.models.test_models import DeterministicModel, make_output

from libdsec import SandboxEnded
from libdsec.sync import DSecClient

CLASS = "dsec.contrib.mini_swe_agent.DSecEnvironment"
DEFAULTS = yaml.safe_load((package_dir / "config/default.yaml").read_text())


def environment(**settings):
    return get_environment(DEFAULTS["environment"] | {"environment_class": CLASS} | settings)


def test_a_scripted_task_is_finished(tmp_path):
    commands = [
        "echo 'echo $((2 - 2))' > add.sh; echo one; echo two >&2; echo three; exit 3",
        "sed -i s/-/+/ add.sh",
        "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; pwd; sh add.sh",
    ]
    model = DeterministicModel(outputs=[make_output("", [{"command": c}], 0) for c in commands])
    saved = tmp_path / "trajectory.json"
    agent = DefaultAgent(model, environment(cwd="/testbed"), **DEFAULTS["agent"], output_path=saved)

    assert agent.run("Fix add.sh") == {"exit_status": "Submitted", "submission": "/testbed\n4\n"}
    assert "<returncode>3</returncode>\n<output>\none\ntwo\nthree\n" in agent.messages[3]["content"]
    assert CLASS in saved.read_text()
    agent.env.cleanup()


def test_a_timeout_is_the_models_and_a_lost_sandbox_is_not():
    env = environment(interpreter=["sh", "-c"])
    slow = env.execute({"command": "echo begun; sleep 100"}, timeout=2)
    assert (slow["returncode"], slow["output"]) == (-1, "begun\n")
    assert "timed out" in slow["exception_info"]
    env.sandbox.stop()
    with pytest.raises(SandboxEnded):
        env.execute({"command": "true"})


def test_one_that_is_dropped_stops_its_sandbox():
    sandbox_id = environment().sandbox.id
    with DSecClient() as client, pytest.raises(SandboxEnded):
        client.attach(sandbox_id)


def test_one_that_is_left_at_exit_stops_its_sandbox():
    code = f"import {CLASS.rpartition('.')[0]}; kept = {CLASS}(); print(kept.sandbox.id)"
    sandbox_id = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    with DSecClient() as client, pytest.raises(SandboxEnded):
        client.attach(sandbox_id)
