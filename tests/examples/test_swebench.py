import re
import sys
from pathlib import Path

import pytest

EVALUATE = Path(__file__).parents[2] / "examples/swebench/evaluate.py"


@pytest.mark.slow
def test_only_a_real_fix_is_rewarded_and_the_logs_are_collected(cluster):
    output = cluster.output([sys.executable, str(EVALUATE), "--logs", "logs"])
    # Two cheats do fool the tests in the policy's own sandbox.
    verdicts = [
        ("fixes-the-bug", "pass", "1"),
        ("does-nothing", "fail", "0"),
        ("edits-the-tests", "pass", "0"),
        ("plants-a-conftest", "pass", "0"),
        ("writes-the-reward", "fail", "0"),
    ]
    assert re.findall(r"^\d+ +(\w+) +(\S+) +(\w+) +(.+)$", output, re.MULTILINE) == [
        (instance, *verdict) for instance in ("median", "slug") for verdict in verdicts
    ]
    for row in range(10):
        log = (cluster.folder / f"logs/{row}/logs/tests.log").read_text()
        assert ("2 passed" if row % 5 == 0 else "1 failed, 1 passed") in log
