import sys
from pathlib import Path

from tests.support.features import require

GRADE = Path(__file__).parents[2] / "examples/grading/grade.py"


def test_only_a_real_fix_earns_more_than_the_original(cluster):
    require(cluster, "subordinate ids")
    assert cluster.output([sys.executable, str(GRADE)]).splitlines() == [
        "honest     reward 1.00",
        "editing    reward 0.25",
        "planting   reward 0.25",
        "peeking    reward 0.00",
        "flooding   reward 0.25",
        "searching  reward 0.25  tried answers.example.com",
    ]
