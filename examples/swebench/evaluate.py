"""Lets each policy work on each instance, and grades its patch in a fresh sandbox.

python examples/swebench/evaluate.py [--logs DIR]
"""

import argparse
import asyncio
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from pathlib import Path
from typing import Any

from instances import make_instances, make_toolkit
from policies import POLICIES

from dsec.states import OWN_FAILURES
from libdsec import DSecClient, DSecContainerRunArgs, DSecError, State, TaskInfo

Row = dict[str, Any]

GRADER = Path(__file__).with_name("grade.py")
TIMEOUT_S = 120


async def as_image(client: DSecClient, row: Row) -> Row:
    """The instance as SWE-bench ships one: an image with the repository at /testbed."""
    async with await client.run_container() as sandbox:
        await sandbox.upload(row["workspace"], "/testbed")
        snapshot = await sandbox.pack_diff(f"swebench-{row['instance_id']}")
    return row | {"image": snapshot.name, "workspace": None, "repository": "/testbed"}


async def predict(client: DSecClient, row: Row, toolkit: Path, policy: str) -> Row:
    """The row with the policy's patch, which is all that leaves its sandbox."""
    args = DSecContainerRunArgs(
        container_image=row["image"],
        workspace=row["workspace"],
        toolkits=[toolkit],
        workdir=row["repository"],
        memory_limit_mb=512,
        ttl_running_stop=600,
    )
    async with await client.run_container(args) as sandbox:
        await sandbox.run_shell(POLICIES[policy], TIMEOUT_S)
        diff = await sandbox.run_shell("git add --intent-to-add . && git diff", TIMEOUT_S)
        own_tests = await sandbox.run_shell(row["test_command"], TIMEOUT_S)
    return row | {"policy": policy, "patch": diff.stdout, "looks_fixed": own_tests.exit_code == 0}


async def grade(client: DSecClient, rows: list[Row], toolkit: Path, logs: Path) -> list[TaskInfo]:
    """One job, in which each row has its own stack."""
    warnings.filterwarnings("ignore", "rows whose 'workspace' is empty")
    job = await client.submit(
        GRADER,
        manifest=rows,
        image="{image}",
        workspace="{workspace}",
        toolkit=toolkit,
        collect="/logs/*",
        mem="512M",
        time=f"{TIMEOUT_S}s",
        job_name="swebench",
    )
    await job.wait()
    dcp = Path(sysconfig.get_path("scripts"), "dcp")
    await asyncio.to_thread(subprocess.run, [dcp, f"{job.id}:", logs], check=True)
    return await job.tasks()


def reward_of(task: TaskInfo) -> str:
    """A grader that was killed has earned nothing, whatever the reward file says."""
    if task.state is State.COMPLETED:
        return str(task.result)
    return "0" if task.state in OWN_FAILURES else f"none: {task.state} ({task.reason})"


async def main(folder: Path, logs: Path) -> None:
    toolkit = make_toolkit(folder / "toolkit")
    in_workspace, in_image = make_instances(folder / "repositories")
    async with DSecClient() as client:
        instances = [in_workspace, await as_image(client, in_image)]
        rows = await asyncio.gather(
            *(predict(client, row, toolkit, policy) for row in instances for policy in POLICIES)
        )
        tasks = await grade(client, rows, toolkit, logs)
    print(f"{'ROW':<5}{'INSTANCE':<10}{'POLICY':<19}{'ITS OWN TESTS':<15}REWARD")
    for row, task in zip(rows, tasks, strict=True):
        own = "pass" if row["looks_fixed"] else "fail"
        print(
            f"{task.index:<5}{row['instance_id']:<10}{row['policy']:<19}{own:<15}{reward_of(task)}"
        )
    print(f"Each row's logs are in {logs}/ROW/")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run a small evaluation in SWE-bench's shape.")
    parser.add_argument("--logs", type=Path, default="swebench-logs", help="(swebench-logs)")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(main(Path(scratch), parser.parse_args().logs))
    except DSecError as error:
        sys.exit(f"evaluate: {error}")
