"""`command_lines.sh` prints the same on DSec as on Debian's Slurm, with its accounting."""

import sys
from difflib import unified_diff
from pathlib import Path

import pytest

from benchmarks.harness.packages import need_programs
from benchmarks.peers.enclosure import ENCLOSURE
from benchmarks.sweep import SLURM_PROGRAMS
from tests.support.waiting import scaled

HERE = Path(__file__).parent
SCRIPT = HERE / "command_lines.sh"
ACCOUNTING = {"slurmdbd": "slurmdbd", "mariadbd": "mariadb-server-core", "bwrap": "bubblewrap"}
CONFIG = """
[partitions.main]
[partitions.short]
max_time_s = "90m"
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_same_command_lines_print_the_same(new_cluster, new_terminal, with_slurms_names):
    need_programs(SLURM_PROGRAMS | ACCOUNTING)
    dsec = with_slurms_names(new_cluster(config=CONFIG))
    slurm, state = new_terminal(), new_terminal()
    dsec.run("dproject create root")  # The account that every Slurm has.
    features = ",".join(dsec.json("dinfo --json")[0]["features"])
    runs = [
        slurm.start(
            [*ENCLOSURE, sys.executable, HERE / "real_slurm.py", state.folder, features, SCRIPT],
            env={"PYTHONPATH": str(HERE.parents[2])},
        ),
        dsec.start([SCRIPT], cwd="work"),
    ]
    (theirs, log), (ours, errors) = (run.communicate(timeout=scaled(240)) for run in runs)

    assert [run.returncode for run in runs] == [0, 0], log + errors
    assert "17_2|sweep|FAILED|1:0" in theirs
    assert not (diff := list(unified_diff(theirs.split("\n"), ours.split("\n")))), "\n".join(diff)
    assert "Traceback" not in (dsec.folder / "work/errors").read_text()
