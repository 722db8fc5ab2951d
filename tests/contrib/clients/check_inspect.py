"""Run by `test_frameworks.py`, where Inspect is installed."""

import subprocess
import sys

import pytest
from inspect_ai import Task
from inspect_ai import eval as evaluate
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import SandboxEnvironmentSpec, sandbox
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from dsec.contrib.inspect_ai.config import DSecConfig
from dsec.contrib.inspect_ai.provider import DSecSandboxEnvironment

MODEL = "mockllm/model"


@pytest.fixture
async def sandbox_env():
    # Not as root, whom the checks of permissions would not bind.
    config = DSecConfig(init_user="nobody", workdir="/home/agent")
    made = await DSecSandboxEnvironment.sample_init("self_check", config, {})
    yield made["default"]
    await DSecSandboxEnvironment.sample_cleanup("self_check", config, made, False)


def run(spec, *commands, more=()):
    outputs = [ModelOutput.for_tool_call(MODEL, "bash", {"command": each}) for each in commands]
    outputs.append(ModelOutput.from_content(MODEL, "42"))
    for output in outputs:
        output.usage = ModelUsage()  # Or Inspect would fetch a tokenizer to count with.
    task = Task(
        dataset=[Sample("Add.", target="42", files={"terms": "40 + 2"}, setup="touch /tmp/set-up")],
        solver=[*more, use_tools(bash(timeout=2)), generate()],
        scorer=includes(),
        sandbox=spec,
    )
    (log,) = evaluate(task, model=get_model(MODEL, custom_outputs=outputs), display="none")
    return log


def tool_messages(log):
    assert log.status == "success", log.error
    return [message for message in log.samples[0].messages if message.role == "tool"]


def test_the_entry_point_alone_registers_it():
    find = "from inspect_ai.util._sandbox.registry import registry_find_sandboxenv as f; f('dsec')"
    subprocess.run([sys.executable, "-c", find], check=True)


def test_an_eval_with_a_bash_tool_runs():
    log = run("dsec", "ls /tmp/set-up; echo $(($(cat terms)))", "sleep 100", "echo \0")
    added, slow, nul = tool_messages(log)
    assert added.text.split() == ["/tmp/set-up", "42"]
    assert (slow.error.type, nul.error.type) == ("timeout", "parsing")
    assert log.results.scores[0].metrics["accuracy"].value == 1


def test_a_config_reaches_the_sandbox():
    config = DSecConfig(env={"A": "b c"}.items(), workdir="/srv/x")
    (said,) = tool_messages(run(SandboxEnvironmentSpec("dsec", config), 'echo "$A $PWD"'))
    assert said.text.strip() == "b c /srv/x"


def test_a_compose_file_is_honoured_or_refused_by_name(tmp_path):
    service = (
        "services:\n  default:\n    image: host\n    command: tail -f /dev/null\n    init: true\n"
        "    working_dir: /srv/y\n    environment: [A=b]\n    mem_limit: 0.5gb\n"
        "    network_mode: none\n"
    )
    (path := tmp_path / "compose.yaml").write_text(service)
    (said,) = tool_messages(run(("dsec", str(path)), 'echo "$A $PWD"'))
    assert said.text.strip() == "b /srv/y"

    path.write_text(f"{service}    build: .\n")
    assert "does not support Compose's build" in run(("dsec", str(path))).error.message


def test_a_lost_sandbox_is_an_error_and_gets_no_score():
    @solver
    def lose_it():
        async def solve(state, generate):
            await sandbox().as_type(DSecSandboxEnvironment).sandbox.stop()
            return state

        return solve

    log = run("dsec", "true", more=[lose_it()])
    assert "SandboxEnded" in log.samples[0].error.message
    assert not log.samples[0].scores
