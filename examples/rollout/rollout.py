"""Runs a group of rollouts, each in its own sandbox, and prints their rewards.

python examples/rollout/rollout.py [--count N]
"""

import argparse
import asyncio
import sys
import uuid
from contextlib import suppress

import task
from policies import POLICIES, Policy

from libdsec import (
    Conflict,
    DSecClient,
    DSecContainerRunArgs,
    DSecError,
    Sandbox,
    SandboxEnded,
    Starved,
    Unavailable,
)

MAX_TURNS = 10
TURN_TIMEOUT_S = 30


async def play(sandbox: Sandbox, policy: Policy) -> int:
    """Let the policy work in a shell, and return how many turns it took."""
    model = policy(task.PROMPT)
    turns = 0
    async with await sandbox.open_shell(cwd=task.FOLDER) as shell:
        # The episode is over when the policy says so, or has exited its shell.
        with suppress(StopIteration, Conflict):
            command = next(model)
            while turns < MAX_TURNS:
                result = await shell.run(command, timeout=TURN_TIMEOUT_S)
                turns += 1
                command = model.send(result.stdout + result.stderr)
    return turns


async def rollout(client: DSecClient, sandbox: Sandbox, args: DSecContainerRunArgs) -> float | None:
    """The reward, or None where the platform failed and the rollout says nothing."""
    policy = POLICIES[sandbox.index % len(POLICIES)]
    try:
        async with sandbox:
            await task.set_up(sandbox)
            turns = await play(sandbox, policy)
            solution = await task.solution_in(sandbox)
        # Only now: rollouts that each held one sandbox and waited for another could fill the
        # cluster, and wait for ever.
        async with await client.run_container(args) as grader:
            reward = await task.reward(grader, solution)
    except (Unavailable, SandboxEnded, Starved) as error:
        print(f"{sandbox.index:>4}  {policy.__name__:<12} discarded: {error}")
        return None
    print(f"{sandbox.index:>4}  {policy.__name__:<12} {turns} turns  reward {reward:.2f}")
    return reward


async def main(count: int) -> None:
    args = DSecContainerRunArgs(
        memory_limit_mb=256,
        cpu_cores_limit=1,
        ttl_running_stop=600,
        name="rollout",
        labels={"run": uuid.uuid4().hex},
    )
    async with DSecClient() as client:
        try:
            rollouts = [
                asyncio.create_task(rollout(client, sandbox, args))
                async for sandbox in client.run_containers(args, count, timeout=600)
            ]
            rewards = [each for each in await asyncio.gather(*rollouts) if each is not None]
        finally:
            await client.stop(labels=args.labels)
    if rewards:
        print(f"mean reward {sum(rewards) / len(rewards):.2f} over {len(rewards)} of {count}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run scripted rollouts on the cluster.")
    parser.add_argument("--count", type=int, default=8, help="how many rollouts (8)")
    try:
        asyncio.run(main(parser.parse_args().count))
    except DSecError as error:
        sys.exit(f"rollout: {error}")
