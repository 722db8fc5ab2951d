import os
import signal
import sys
from pathlib import Path

import pytest

from dsec.home import Home
from examples.humaneval.bad_completions import BAD_COMPLETIONS
from tests.support.leftovers import leftovers, recorded_cgroups

DEMO = [sys.executable, "-m", "examples.humaneval.demo"]
CLONE = Path(__file__).parents[2]


@pytest.mark.kernel
@pytest.mark.alone
def test_every_reference_solution_passes_and_no_bad_one_does(new_terminal):
    output = new_terminal().output(DEMO, cwd=CLONE)
    assert "164 of 164" in output
    assert f"None of the {len(BAD_COMPLETIONS)} passed" in output
    assert "TIMEOUT" in next(line for line in output.splitlines() if "loops for ever" in line)


def test_ctrl_c_stops_the_cluster(new_terminal):
    terminal = new_terminal()
    demo = terminal.start(DEMO, cwd=CLONE, env={"TMPDIR": str(terminal.folder)})
    assert any(line.startswith("Grading as job") for line in demo.stderr)
    (home,) = map(Home, terminal.folder.glob("dsec-*"))
    cgroups = recorded_cgroups(home)

    os.killpg(demo.pid, signal.SIGINT)
    assert "Traceback" not in demo.communicate()[1]
    assert demo.returncode != 0
    assert not home.path.exists()
    assert not leftovers(home, cgroups)
