import re
import sys
from pathlib import Path

ROLLOUT = Path(__file__).parents[2] / "examples/rollout/rollout.py"


def test_each_policy_gets_the_reward_that_it_earned(cluster):
    output = cluster.output([sys.executable, str(ROLLOUT)])
    assert sorted(re.findall(r"(\w+) +\d turns  reward (\S+)", output)) == sorted(
        [("careful", "1.00"), ("hasty", "0.75"), ("cheating", "0.00"), ("destructive", "0.00")] * 2
    )
    assert output.endswith("mean reward 0.44 over 8 of 8\n")
    assert cluster.json("dq --json") == []
