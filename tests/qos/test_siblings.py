import pytest

from dsec.qos.siblings import divide

CORES = [(0, 3), (1, 4), (2, 5)]


@pytest.mark.parametrize(
    ("millis", "sensitive", "best_effort"),
    [
        (0, {0, 1, 2, 3, 4, 5}, {0, 1, 2, 3, 4, 5}),
        (100, {2}, {0, 1, 2, 3, 4}),
        (3000, {0, 1, 2}, {0, 1, 2}),
        (4000, {0, 1, 2, 5}, {0, 1}),
        (6000, {0, 1, 2, 3, 4, 5}, {3}),
    ],
)
def test_best_effort_keeps_off_siblings_while_any_cpu_is_left(millis, sensitive, best_effort):
    assert divide(CORES, millis) == (sensitive, best_effort)
