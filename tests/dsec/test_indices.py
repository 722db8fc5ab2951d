import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsec.errors import InvalidRequest, LimitExceeded
from dsec.indices import MAX_INDEX, IndexSet

seeded = settings(derandomize=True, deadline=None, database=None)
small_sets = st.sets(st.integers(0, 40))


@pytest.mark.parametrize(
    ("text", "indices"),
    [
        ("7", [7]),
        ("0-3", [0, 1, 2, 3]),
        ("1-8:3", [1, 4, 7]),
        ("9, 1-2,2-3", [1, 2, 3, 9]),
        ("", []),
    ],
)
def test_slurms_forms_are_read(text, indices):
    assert list(IndexSet.parse(text)) == indices


@pytest.mark.parametrize("text", ["a", "1,,2", "-1", "3-1", "1-5:0", "1:2", "\u0663", "1-"])
def test_what_is_not_a_set_of_indices_is_refused(text):
    with pytest.raises(InvalidRequest):
        IndexSet.parse(text)


@pytest.mark.parametrize("text", [f"{MAX_INDEX + 1}", f"0-{MAX_INDEX}:2"])
def test_a_set_past_the_limits_is_refused(text):
    with pytest.raises(LimitExceeded):
        IndexSet.parse(text)


def test_a_range_is_one_run_at_any_size():
    indices = IndexSet.parse(f"0-{MAX_INDEX}")
    assert (len(indices), list(indices.runs())) == (MAX_INDEX + 1, [range(MAX_INDEX + 1)])


def test_even_steps_are_written_as_a_step():
    assert str(IndexSet(range(10, 101, 10))) == "10-100:10"


@seeded
@given(small_sets)
def test_the_text_form_reads_back(model):
    assert list(IndexSet.parse(str(IndexSet(model)))) == sorted(model)


@seeded
@given(small_sets, small_sets)
def test_set_algebra_agrees_with_pythons(left, right):
    mine, theirs = IndexSet(left), IndexSet(right)
    assert mine | theirs == IndexSet(left | right)
    assert mine & theirs == IndexSet(left & right)
    assert mine - theirs == IndexSet(left - right)


@seeded
@given(st.lists(st.tuples(st.sampled_from(["add", "discard"]), st.integers(0, 12))))
def test_adding_and_discarding_agree_with_pythons_set(steps):
    indices, model = IndexSet(), set()
    for method, index in steps:
        getattr(indices, method)(index)
        getattr(model, method)(index)
        assert (indices, len(indices)) == (IndexSet(model), len(model))
        assert {each for each in range(14) if each in indices} == model
        assert not model or (indices.first, indices.last) == (min(model), max(model))
