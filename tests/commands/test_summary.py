from datetime import UTC, datetime

import pytest

from dsec.api import TaskInfo
from dsec.commands.summary import MAX_RESULT_KEYS, Mean, summarize
from dsec.errors import LimitExceeded
from dsec.states import PLATFORM_FAILURES, UNFINISHED, State


def task(result, state=State.COMPLETED, **columns):
    who = {"id": "1", "job_id": 1, "index": None, "name": "n", "user": "u"}
    now = datetime.now(UTC)
    return TaskInfo(**who, state=state, result=result, columns=columns, submitted_at=now)


def summaries(*tasks):
    return summarize(tasks, lambda each: each.columns)


def test_numbers_and_booleans_are_averaged_beside_a_count_of_the_rest():
    others = [task(None), task("1"), task([1]), task(10**400)]
    (summary,) = summaries(task(True), task(0.5), task(0, State.FAILED), *others)
    assert summary.results == {"result": Mean(mean=0.5, count=3, missing=4)}
    assert summary.states == {State.COMPLETED: 6, State.FAILED: 1}


@pytest.mark.parametrize("state", sorted(PLATFORM_FAILURES | UNFINISHED | {State.CANCELLED}))
def test_a_task_that_reached_no_end_of_its_own_is_never_averaged_in(state):
    (summary,) = summaries(task(1), task(0, state))
    assert summary.results == {"result": Mean(mean=1, count=1, missing=1)}


def test_every_group_has_every_numeric_key():
    first, second = summaries(task({"ok": True, "why": "x"}, model=1), task({"s": 2}, model="1"))
    assert (first.group, second.group) == ({"model": 1}, {"model": "1"})
    assert second.results == {
        "result.ok": Mean(mean=None, count=0, missing=1),
        "result.s": Mean(mean=2, count=1, missing=0),
    }


def test_too_many_keys_are_refused():
    with pytest.raises(LimitExceeded, match="--json"):
        summaries(task({str(key): 1 for key in range(MAX_RESULT_KEYS + 1)}))
