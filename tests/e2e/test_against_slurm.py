"""`against_slurm.sh` runs on DSec and on Debian's Slurm at once, and must end alike on both.

It takes 95 mostly idle seconds: Slurm's shortest time limit is a minute, checked twice a minute.
"""

import sys
from collections import defaultdict
from pathlib import Path

import pytest

from benchmarks.harness.packages import need_programs
from benchmarks.peers.enclosure import ENCLOSURE
from benchmarks.sweep import SLURM_PROGRAMS
from tests.support.waiting import scaled

SCRIPT = Path(__file__).with_name("against_slurm.sh")
ON_SLURM = """
import pathlib, subprocess, sys
from benchmarks.peers import slurm
slurm.start(pathlib.Path.cwd(), 0)
sys.exit(subprocess.call([sys.argv[1], "slurm"]))
"""
# Slurm's end and DSec's, where they differ on purpose. docs/slurm.md gives each.
DIFFERENCES = {
    "on-nothing": (["COMPLETED"], ["REFUSED"]),
    "both-separators": (["COMPLETED"], ["REFUSED"]),
    "suspended": (["SUSPENDED"], ["PAUSED"]),
}


def ends_in(folder):
    """By name and index. Only a task that waits has its reason too."""
    ends = defaultdict(list)
    for line in sorted((folder / "ends").read_text().splitlines()):
        name, index, state, reason = line.split("|", 3)
        task = name if index in ("", "N/A") else f"{name}_{index}"
        ends[task].append(f"{state} {reason}" if state == "PENDING" else state)
    return dict(ends)


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_the_same_scripts_end_in_the_same_states(new_cluster, new_terminal):
    need_programs(SLURM_PROGRAMS | {"bwrap": "bubblewrap"})
    dsec, slurm = new_cluster(cpus=64, mem="64G"), new_terminal()
    runs = [
        slurm.start(
            [*ENCLOSURE, sys.executable, "-c", ON_SLURM, SCRIPT],
            env={"PYTHONPATH": str(SCRIPT.parents[2])},
        ),
        dsec.start([SCRIPT, "dsec"]),
    ]
    for run in runs:
        _, errors = run.communicate(timeout=scaled(180))
        assert run.returncode == 0, errors
    theirs, ours = ends_in(slurm.folder), ends_in(dsec.folder)

    assert {
        task: (theirs.get(task), ours.get(task))
        for task in theirs | ours
        if theirs.get(task) != ours.get(task)
    } == DIFFERENCES
    # A task that ran out of turn fails. Had that happened on both, they would still agree.
    failed = {task for task, ends in ours.items() if "FAILED" in ends}
    assert failed == {"bad", "killed", "mixed-array_1"}
    assert ours["timeout"] == ["TIMEOUT"]
