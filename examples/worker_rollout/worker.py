"""One problem's rollouts, as a worker task: the agent acts, forks, acts on, and is graded.

A failure of the platform is left to end the task, so it never becomes a reward.
"""

import asyncio
import json
import os
from pathlib import Path
from typing import Any

from libdsec import DSecClient, DSecContainerRunArgs, LimitExceeded, Sandbox, SandboxOSError

TURNS, FORK_AT, BRANCHES = 3, 1, 2
SOLUTION = "/workspace/say.sh"
AGENT = DSecContainerRunArgs(
    toolkits=[Path(__file__).with_name("harness")],
    network_rules={"model": True},
    workdir="/workspace",
    memory_limit_mb=256,
    name="agent",
)
GRADER = DSecContainerRunArgs(memory_limit_mb=64, name="grader")

Turn = dict[str, Any]


def conversation(word: str, turns: list[Turn]) -> list[dict[str, str]]:
    """A model this small needs to be shown."""
    wish = f"Make say.sh print {word}."
    said = [
        ("system", "Answer with one shell command."),
        ("user", "Make hi.sh print hello."),
        ("assistant", "echo 'echo hello' > hi.sh"),
        ("user", wish),
    ]
    for turn in turns:
        seen = f"Exit code {turn['exit_code']}. {turn['output']}".strip()
        said += [("assistant", turn["command"]), ("user", f"{seen}\n{wish}")]
    return [{"role": role, "content": text} for role, text in said]


async def act(sandbox: Sandbox, word: str, branch: str, turns: list[Turn], end: int) -> list[Turn]:
    for number in range(len(turns), end):
        messages = json.dumps(conversation(word, turns))
        result = await sandbox.exec(["harness", f"{word}/{branch}/{number}"], 900, stdin=messages)
        if result.exit_code:
            raise RuntimeError(f"the harness failed in sandbox {sandbox.id}: {result.stderr}")
        turns = [*turns, json.loads(result.stdout)]
    return turns


async def finish(client: DSecClient, fork: Sandbox, word: str, start: list[Turn]) -> dict[str, Any]:
    async with fork:
        turns = await act(fork, word, f"branch-{fork.index}", start, TURNS)
        try:
            solution = await fork.read_file(SOLUTION, max_bytes=4096)
        except (SandboxOSError, LimitExceeded):
            solution = b""
    async with await client.run_container(GRADER) as grader:
        await grader.write_file(SOLUTION, solution)
        said = await grader.exec(["sh", SOLUTION], timeout=10)
    reward = float(said.stdout.strip() == word)
    return {"turns": turns, "reward": reward, "sandbox": fork.id, "grader": grader.id}


async def roll_out(word: str) -> list[dict[str, Any]]:
    async with DSecClient() as client:  # With the task's own token.
        async with await client.run_container(AGENT) as trunk:
            start = await act(trunk, word, "trunk", [], FORK_AT)
            forks = await trunk.fork(BRANCHES)
        return await asyncio.gather(*(finish(client, fork, word, start) for fork in forks))


if __name__ == "__main__":
    problem = json.loads(Path(os.environ["DSEC_INPUT"]).read_text())
    trajectories = asyncio.run(roll_out(problem["word"]))
    Path(os.environ["DSEC_RESULT"]).write_text(json.dumps(trajectories))
