"""A node as a Slurm job. It is known by its name, which is on disk before `sbatch` runs."""

import asyncio
import math
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dsec.dsecctld.burst.launches import Launch
from dsec.errors import InvalidRequest
from dsec.hooks import HookFailed, last_line, run_hook
from dsec.units import KIB, MIB, parse_time_limit

# The job asks for this beside what the node offers.
_DAEMONS_BYTES = 512 * MIB
# They would add filters to DSec's own, or change what is printed.
_FOREIGN = ("SQUEUE_", "SCANCEL_", "SBATCH_")
# `sbatch` hands its environment to the node, which must get neither the database nor a user.
_SECRET = ("PGPASSWORD", "DSEC_TOKEN")


class SlurmJob(NamedTuple):
    is_running: bool
    # Why it waits, in Slurm's word.
    reason: str
    # Zero is no limit.
    limit_s: int
    left_s: int


async def submit(launch: Launch, script: bytes) -> None:
    pool, output = launch.pool, _output(launch)
    try:
        await asyncio.to_thread(output.parent.mkdir, mode=0o700, parents=True, exist_ok=True)
        await asyncio.to_thread(output.unlink, missing_ok=True)
    except OSError as error:
        raise HookFailed(f"can't write in {output.parent}: {error.strerror}") from None
    own, memory_mib = pool.sbatch or (), math.ceil((pool.memory_bytes + _DAEMONS_BYTES) / MIB)
    flags = [
        *("--nodes=1", "--ntasks=1", f"--cpus-per-task={pool.cpus}", "--no-requeue", "--chdir=/"),
        *([] if any(flag.startswith("--mem-per-") for flag in own) else [f"--mem={memory_mib}M"]),
        f"--output={str(output).replace('%', '%%')}",
        *own,
        f"--job-name={launch.id}",
    ]
    await _run(["sbatch", *flags], pool.start_timeout_s, script)


async def cancel(launch: Launch) -> None:
    argv = ["scancel", f"--user={os.geteuid()}", f"--name={launch.id}"]
    await _run(argv, launch.pool.start_timeout_s)


async def jobs_of(launches: Sequence[Launch]) -> dict[str, SlurmJob]:
    """By the launch's id. One that has ended is left out."""
    names = ",".join(launch.id for launch in launches)
    argv = ["squeue", "--all", "--noheader", f"--user={os.geteuid()}", f"--name={names}"]
    text = await _run([*argv, "--format=%j|%T|%l|%L|%r"], launches[0].pool.start_timeout_s)
    jobs = {}
    for fields in (line.strip().split("|", 4) for line in text.splitlines() if line.count("|") > 3):
        name, state, limit, left, reason = fields
        if state != "COMPLETING":
            jobs[name] = SlurmJob(state == "RUNNING", reason, _seconds(limit), _seconds(left))
    return jobs


async def last_words(launch: Launch) -> str:
    def read() -> str:
        with suppress(OSError), _output(launch).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - KIB, 0))
            return last_line(file.read().decode(errors="replace"))
        return ""

    return await asyncio.to_thread(read)


async def _run(argv: list[str], timeout_s: float, stdin: bytes = b"") -> str:
    variables = {
        name: text
        for name, text in os.environ.items()
        if not (name.startswith(_FOREIGN) or name in _SECRET)
    }
    # Not those of `dsec slurm-path`, with which the cluster would ask itself for nodes.
    path = os.pathsep.join(folder for folder in os.get_exec_path() if "/dsec/slurm" not in folder)
    if not (program := await asyncio.to_thread(shutil.which, argv[0], path=path)):
        raise HookFailed(f"Slurm's {argv[0]} is not on the controller's PATH")
    return await run_hook([program, *argv[1:]], variables, timeout_s, stdin, inherit=False)


def _output(launch: Launch) -> Path:
    return Path(launch.pool.output_folder).expanduser().absolute() / f"{launch.node}.out"


def _seconds(text: str) -> int:
    try:
        return parse_time_limit(text)
    except InvalidRequest:  # NOT_SET, or INVALID once it is past its limit.
        return 0
