"""Counts tasks by state, and averages their numeric results."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import msgspec

from dsec.api import Report, TaskInfo
from dsec.errors import LimitExceeded
from dsec.states import OWN_FAILURES, State

# Only a task that reached an end of its own has a result that says something about its code.
_COUNTED = OWN_FAILURES | {State.COMPLETED}
# Each key is two columns, and tasks choose their keys freely.
MAX_RESULT_KEYS = 1000
# No sum of numbers below this overflows.
_MAX_NUMBER = 1e300


class Mean(Report, frozen=True, kw_only=True):
    # None where no task of the group gave this number.
    mean: float | None
    count: int
    missing: int


class Summary(Report, frozen=True, kw_only=True):
    group: dict[str, object]
    task_count: int
    states: dict[State, int]
    # By `result` for a bare number, and `result.KEY` for a key of an object.
    results: dict[str, Mean]


class _Tally:
    def __init__(self, group: dict[str, object]) -> None:
        self.group = group
        self.states: Counter[State] = Counter()
        self.sums: dict[str, tuple[float, int]] = {}

    def summary(self, keys: Iterable[str]) -> Summary:
        task_count = self.states.total()
        results = {}
        for key in keys:
            total, count = self.sums.get(key, (0, 0))
            mean = total / count if count else None
            results[key] = Mean(mean=mean, count=count, missing=task_count - count)
        states = {state: self.states[state] for state in State if state in self.states}
        return Summary(group=self.group, task_count=task_count, states=states, results=results)


def summarize(
    tasks: Iterable[TaskInfo], group_of: Callable[[TaskInfo], dict[str, object]]
) -> list[Summary]:
    """A summary of each group, in order of first appearance. All have the same keys."""
    tallies: dict[bytes, _Tally] = {}
    keys: dict[str, None] = {}
    for task in tasks:
        group = group_of(task)
        identity = msgspec.json.encode(group, order="deterministic")
        tally = tallies.get(identity) or tallies.setdefault(identity, _Tally(group))
        tally.states[task.state] += 1
        for key, number in _numbers(task):
            total, count = tally.sums.get(key, (0, 0))
            tally.sums[key] = total + number, count + 1
            keys[key] = None
        if len(keys) > MAX_RESULT_KEYS:
            raise LimitExceeded(
                f"with task {task.id}, the results have over {MAX_RESULT_KEYS} numeric keys,"
                " which is more than a summary takes; read them with --json"
            )
    return [tally.summary(keys) for tally in tallies.values()]


def _numbers(task: TaskInfo) -> Iterator[tuple[str, float]]:
    if task.state not in _COUNTED:
        return
    if isinstance(task.result, dict):
        values = {f"result.{key}": value for key, value in task.result.items()}
    else:
        values = {"result": task.result}
    for key, value in values.items():
        if isinstance(value, int | float) and abs(value) < _MAX_NUMBER:
            yield key, value
