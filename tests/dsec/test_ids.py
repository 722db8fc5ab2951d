import pytest

from dsec.errors import InvalidRequest
from dsec.ids import parse_selectors, task_id


@pytest.mark.parametrize(
    ("text", "selected"),
    [
        ("12", [(12, None)]),
        ("12_*", [(12, None)]),
        ("12_0", [(12, [0])]),
        ("12_[3-5,9]", [(12, [3, 4, 5, 9])]),
        ("12_[0-4:2%2]", [(12, [0, 2, 4])]),
        (" 1,2_[3, 4] 5_6,", [(1, None), (2, [3, 4]), (5, [6])]),
    ],
)
def test_ids_are_read_as_users_and_dq_write_them(text, selected):
    found = [(job, indices and list(indices)) for job, indices in parse_selectors(text)]
    assert found == selected


@pytest.mark.parametrize("text", ["", ",", "sweep", "12_", "12_[]", "12_[3", "-1", "9" * 30])
def test_what_is_not_an_id_is_refused(text):
    with pytest.raises(InvalidRequest, match="is not an id"):
        parse_selectors(text)


def test_only_a_task_of_an_array_has_an_index_in_its_id():
    assert (task_id(12, None), task_id(12, 0)) == ("12", "12_0")
