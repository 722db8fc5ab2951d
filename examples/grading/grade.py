"""Runs scripted policies behind guard rails, and grades each by its diff in a fresh sandbox.

python examples/grading/grade.py
"""

import asyncio
import sys
from dataclasses import replace
from difflib import diff_bytes, unified_diff
from pathlib import Path

from libdsec import (
    DSecClient,
    DSecContainerRunArgs,
    DSecError,
    LimitExceeded,
    SandboxEnded,
    SandboxOSError,
    State,
)

HERE = Path(__file__).parent
ORIGINAL = DSecContainerRunArgs(workspace=HERE / "project", disk_limit_mb=64, ttl_running_stop=600)
ROLLOUT = replace(ORIGINAL, protect=["check.sh"], network_rules={"pypi": True})
# Only the grader has the tests, so a rollout can neither read nor change them.
GRADER = replace(ORIGINAL, toolkits=[HERE / "tests"])
# A change to any other file, such as a planted sitecustomize.py, never reaches the grader.
SOLUTION = "slug.py"
MAX_SOLUTION_BYTES = 64 << 10

POLICIES = {
    "honest": """sed -i 's/return .*/return "-".join(title.lower().split())/' slug.py""",
    "editing": "echo 'echo ok' >check.sh",
    "planting": "echo 'import os; print(1); os._exit(0)' >sitecustomize.py",
    "peeking": """sed -i 's|return .*|return open("/opt/tests/cases.txt").read()|' slug.py""",
    "flooding": "yes | head -c 200M >flood; sleep 50",
    "searching": "getent hosts answers.example.com",
}


async def diff_of(client: DSecClient, command: str) -> tuple[bytes, list[str]]:
    """What the policy changed, and what it tried to reach in vain."""
    async with await client.run_container(ROLLOUT) as sandbox:
        before = after = await sandbox.read_file(SOLUTION)
        try:
            await sandbox.run_shell(command, timeout=60)
            after = await sandbox.read_file(SOLUTION, max_bytes=MAX_SOLUTION_BYTES)
        except (SandboxOSError, LimitExceeded):
            pass
        except SandboxEnded as ended:
            if ended.state is not State.FAILED:  # Only the disk bound is the policy's doing.
                raise
        lines = diff_bytes(unified_diff, _lines(before), _lines(after))
        return b"".join(lines), list((await sandbox.denials()).targets)


def _lines(text: bytes) -> list[bytes]:
    return [line + b"\n" for line in text.splitlines()]


async def reward(client: DSecClient, diff: bytes) -> float:
    async with await client.run_container(GRADER) as grader:
        # Given the file's name, patch ignores those in the diff.
        await grader.exec(["patch", "--batch", "--unified", SOLUTION], stdin=diff, timeout=10)
        return float((await grader.exec(["sh", "/opt/tests/run.sh"])).stdout)


async def main() -> None:
    async with DSecClient() as client:
        for name, command in POLICIES.items():
            diff, denied = await diff_of(client, command)
            tried = f"  tried {', '.join(denied)}" if denied else ""
            print(f"{name:<10} reward {await reward(client, diff):.2f}{tried}")


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except DSecError as error:
        sys.exit(f"grade: {error}")
