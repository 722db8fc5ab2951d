"""Runs a plan among a live sandbox's mounts, from outside it.

No launcher can do that for the sandboxes of an earlier one, which without root are another
user namespace's. The program is static, so it loads nothing from the sandbox's files.
"""

import asyncio
import os
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dsec.backends.agent.channel import AgentLost
from dsec.backends.agent.launcher import PROGRAM
from dsec.backends.agent.protocol import Agent
from dsec.plan import Plan


class VisitFailed(OSError):
    """`said` is what the failed step had to add."""

    said = ""


@asynccontextmanager
async def namespace_of(agent: Agent, pid: int, kind: str) -> AsyncIterator[int]:
    try:
        namespace = os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)
    except (FileNotFoundError, ProcessLookupError):
        raise AgentLost("the sandbox's agent has died") from None
    try:
        await agent.hello()  # So the pid was still its own.
        yield namespace
    finally:
        os.close(namespace)


async def visit(namespace: int, plan: Plan) -> str:
    """Returns what the plan prints. It runs to its end even if the daemon dies."""
    return await asyncio.to_thread(_visit, os.dup(namespace), bytes(plan))


def _visit(namespace: int, steps: bytes) -> str:
    with open(namespace, "rb"), open(os.memfd_create("plan"), "w+b") as plan:
        plan.write(steps)
        plan.seek(0)
        done = subprocess.run(
            [PROGRAM, "--visit", str(namespace)],
            stdin=plan,
            capture_output=True,
            pass_fds=[namespace],
            env={},
            start_new_session=True,
            check=False,
        )
    said = done.stdout.decode(errors="backslashreplace")
    if (number := done.returncode) < 0:
        raise AgentLost(f"the helper in the sandbox's mounts was killed by signal {-number}")
    if number:
        error = VisitFailed(number, os.strerror(number), done.stderr.decode(errors="replace"))
        error.said = said
        raise error
    return said
