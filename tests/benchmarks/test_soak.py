import os
import subprocess
import sys
from pathlib import Path
from random import Random

import msgspec
import pytest

from benchmarks.soak.gauges import read_gauges
from benchmarks.soak.tally import Tally
from benchmarks.soak.verdict import Sample, judge
from dsec.home import Home

BENCH = f"{sys.executable} -m benchmarks soak --json"
CLONE = Path(__file__).parents[2]


def verdict(gauge, values, restarts=lambda at: 0):
    samples = [
        Sample(at_s=at, gauges={gauge: value}, restarts=restarts(at))
        for at, value in enumerate(values)
    ]
    (growth,) = (f for f in judge(samples).figures if f.name.startswith(f"Growth of {gauge}"))
    return growth.verdict


def test_warming_up_noise_and_a_spike_are_flat():
    noise = Random(1)
    sizes = [min(50 + at, 90) + noise.uniform(-1, 1) for at in range(180)]
    sizes[-1] = 300
    assert verdict("memory: dsecctld", sizes) == "met"


@pytest.mark.parametrize(
    ("gauge", "each_round"),
    [
        ("memory: dsecslurmd", 0.05),
        ("descriptors: launcher", 0.1),
        ("mounts: launcher", 0.02),
        ("cgroups: live", 0.02),
        ("processes: others", 0.02),
    ],
)
def test_a_slow_leak_is_not_flat(gauge, each_round):
    assert verdict(gauge, [50 + int(each_round * at) for at in range(180)]) == "missed"


def test_a_restart_hides_no_leak():
    sizes = [50 + at % 60 for at in range(180)]
    assert verdict("memory: dsecctld", sizes, lambda at: at // 60) == "missed"
    assert verdict("memory: dsecctld", [50] * 180, lambda at: at // 5) == "not measured"


def test_what_a_restart_leaves_is_missed_though_it_is_flat_afterwards():
    samples = [Sample(at_s=at, gauges={"cgroups: live": 40 + (at > 5)}) for at in range(60)]
    missed = [figure.name for figure in judge(samples).figures if figure.verdict == "missed"]
    assert missed == ["Growth over all restarts: cgroups: live"]


def test_a_lost_a_doubled_and_a_wrong_result_each_count():
    complaints = []
    tally = Tally(complaints.append)
    found = [(0, "a"), (2, "c"), (2, "c"), (3, "x"), (9, "z")]
    tally.match("tasks", "task", dict(enumerate("abcd")), found)
    tally.once_each("runs", "run", ["a", "b", "c"], "a\nb\nb\n")
    assert complaints == [
        "lost: task 1",
        "doubled: task 2, 2 times",
        "wrong: task 3: 'x', not 'd'",
        "wrong: task 9, which nobody asked for",
        "doubled: run b, 2 times",
        "lost: run c",
    ]
    assert tally.faults == {"lost": 2, "doubled": 2, "wrong": 2}


def test_the_gauges_see_their_own_clusters_leaks_and_no_others(tmp_path):
    ours, theirs = Home(tmp_path / "ours"), Home(tmp_path / "theirs")
    ours.create()
    before, others_before = read_gauges(ours), read_gauges(theirs)
    with subprocess.Popen(["cat"], cwd=ours.path, stdin=subprocess.PIPE), open(os.devnull):
        hoard = b"x" * 50_000_000
        after, others_after = read_gauges(ours), read_gauges(theirs)
    assert after["memory: client"] - before["memory: client"] > len(hoard) / 2e6
    assert after["descriptors: client"] > before["descriptors: client"]
    assert (before.get("processes: others"), after["processes: others"]) == (None, 1)
    assert others_after.keys() == others_before.keys()


def test_a_run_that_was_cut_short_is_judged_from_its_samples(new_terminal, tmp_path):
    sample = Sample(at_s=20, gauges={}, faults={"lost": 1})
    (tmp_path / "samples.jsonl").write_bytes(msgspec.json.encode(sample))
    report = new_terminal().json(f"{BENCH} --judge --out {tmp_path}", cwd=CLONE)
    assert [f["name"] for f in report["figures"] if f["verdict"] == "missed"] == ["Results lost"]
    assert "The run did not reach its end." in report["notes"]


@pytest.mark.slow
def test_two_rounds_of_the_soak_lose_nothing_and_claim_no_flatness(new_terminal, tmp_path):
    options = f"--minutes 0 --round-s 0 --load 1 --out {tmp_path}"
    report = new_terminal().json(f"{BENCH} {options}", cwd=CLONE)
    figures = {figure["name"]: figure for figure in report["figures"]}
    assert [name for name, figure in figures.items() if figure["verdict"] == "missed"] == []
    assert figures["Restarts of a daemon"]["median"] == 2
    assert figures["Checked: calls"]["median"] == 120
    assert figures["Growth of mounts: launcher"]["verdict"] == "not measured"
