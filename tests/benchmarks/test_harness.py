import json
import sys
from pathlib import Path

import click
import pytest

from benchmarks.harness.report import Report, ratios
from benchmarks.harness.timing import interleave
from benchmarks.peers import xargs

BENCH = f"{sys.executable} -m benchmarks"
CLONE = Path(__file__).parents[2]


def test_a_target_is_judged_by_the_median():
    report = Report()
    report.add("fast", "times", ratios([2, 9, 10], [4, 2, 2]), at_least=4)
    report.add("slow", "times", [1, 1.6, 1.7], at_most=1.5)
    report.add("left out", "times", ratios([], [1]), at_least=1)
    report.add("plain", "s", [1])
    figures = json.loads(report.as_json("example", {}))["figures"]
    assert [figure["verdict"] for figure in figures] == ["met", "missed", "not measured", None]
    assert "4.50 times 0.500 to 5.00 at least 4 met" in " ".join(report.as_text().split())


def test_contenders_take_turns_at_going_first():
    clock = iter(range(4))
    assert interleave(dict.fromkeys("ab", clock.__next__), 2) == {"a": [0, 3], "b": [1, 2]}


def test_a_peer_that_fails_gives_no_figure():
    with pytest.raises(click.ClickException, match="exited with 123"):
        xargs.sweep(["test", "{}", "!=", "3"], range(5))


def test_with_no_name_the_benchmarks_are_listed(new_terminal):
    assert {"queue", "sweep"} <= set(new_terminal().json(f"{BENCH} --json", cwd=CLONE))


def test_a_small_sweep_prints_one_json_value(new_terminal):
    command = f"{BENCH} sweep --json --tasks 4 --rounds 1 --peers xargs"
    figures = {f["name"]: f for f in new_terminal().json(command, cwd=CLONE)["figures"]}
    dsec, bare = (figures[f"No-ops: {name}"]["median"] for name in ("DSec", "bare xargs -P"))
    assert figures["DSec's speed over bare xargs -P"]["median"] == pytest.approx(dsec / bare)
    assert figures["DSec's time over bare xargs -P"]["at_most"] == 1.5
