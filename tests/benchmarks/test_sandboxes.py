import sys
from pathlib import Path

import pytest

from benchmarks import density
from benchmarks.harness import host
from benchmarks.harness.report import Report
from benchmarks.sandbox import p99

BENCH = f"{sys.executable} -m benchmarks"
CLONE = Path(__file__).parents[2]


def figures(terminal, arguments):
    report = terminal.json(f"{BENCH} {arguments} --json", cwd=CLONE)
    return {figure["name"]: figure for figure in report["figures"]}


def test_a_p99_is_a_sample_that_one_in_a_hundred_exceed():
    assert (p99(range(200, 0, -1)), p99([3, 1])) == (198, 3)


def test_a_cache_that_shrank_does_not_pay_for_sandboxes():
    report = Report()
    before, after = {"processes": 0, "cache": 10**9}, {"processes": 20 * 10**6, "cache": 0}
    density.add_memory(report, before, after, 10)
    assert (report.figures[0].median, report.figures[0].verdict) == (2, "missed")


def test_processes_that_shrank_give_no_figure():
    report = Report()
    density.add_memory(report, {"processes": 10**9}, {"processes": 0}, 10)
    assert report.figures[0].verdict == "not measured"


def test_a_step_that_could_take_the_hosts_memory_is_not_taken():
    assert "memory" in density.strain(host.meminfo()["MemTotal"] // density.STEP_BYTES_EACH)


@pytest.mark.slow
def test_a_small_sandbox_benchmark_gives_ratios_to_its_peers(new_terminal):
    found = figures(new_terminal(), "sandbox --samples 2 --rounds 1 --burst 3 --file-mib 1")
    ours, local = (found[f"No-op: {n}"] for n in ("DSec's run_shell", "local asyncio subprocess"))
    ratio = found["DSec's time over local asyncio subprocess"]
    assert (ratio["median"], ratio["at_most"]) == (
        pytest.approx(ours["median"] / local["median"]),
        2,
    )


@pytest.mark.slow
def test_a_small_climb_misses_the_target_count(new_terminal):
    found = figures(new_terminal(), "density --sandboxes 12 --idle-s 0.1")
    live = found["Live, and read back their state"]
    assert (live["median"], live["verdict"]) == (12, "missed")


@pytest.mark.slow
def test_a_small_shard_is_labelled_as_simulated_and_claims_no_target(new_terminal):
    found = figures(new_terminal(), "shard --nodes 10 --sandboxes 400 --batch 50 --no-tenth")
    rate = found["400 on 10 simulated nodes: creations, and as many ends"]
    assert (rate["median"] > 0, rate["verdict"]) == (True, None)
