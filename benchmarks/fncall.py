"""How many clean calls a second FnCall makes, and how long one takes."""

import asyncio
import statistics
import subprocess
from collections.abc import Callable
from functools import partial

import click

from benchmarks import sweep
from benchmarks.harness import sandboxes
from benchmarks.harness.cluster import Cluster, private_cluster
from benchmarks.harness.packages import install_packages
from benchmarks.harness.report import Report, ratios
from benchmarks.harness.timing import STEP_TIMEOUT_S, Stopwatch, interleave
from benchmarks.peers import xargs
from examples.humaneval import evaluate
from libdsec import CommandResult, DSecClient, DSecFnCallArgs

# The one that the image `host` has.
PYTHON = "/usr/bin/python3"
# Each with how many times as fast as a new interpreter it must be.
PROGRAMS = {
    "Python": (DSecFnCallArgs(code="print(6 * 7)"), 5),
    "NumPy": (DSecFnCallArgs(code="import numpy; print(numpy.prod([6, 7]))", preload="numpy"), 20),
}
# A new interpreter is so much slower that it gets this share of the calls.
PEERS_SHARE = 20
WARM_UP_CALLS = 200


def checked(result: CommandResult) -> None:
    if (result.exit_code, result.stdout) != (0, "42\n"):
        raise click.ClickException(f"a call gave {result}")


async def burst(client: DSecClient, args: DSecFnCallArgs, count: int) -> None:
    for result in await asyncio.gather(*(client.call(args) for _ in range(count))):
        checked(result)


async def seconds_each(cluster: Cluster, args: DSecFnCallArgs, count: int) -> float:
    async with sandboxes.bounded_client(cluster, STEP_TIMEOUT_S) as client:
        await burst(client, args, WARM_UP_CALLS)
        with Stopwatch() as watch:
            await burst(client, args, count)
    return watch.seconds / count


async def latencies_ms(cluster: Cluster, args: DSecFnCallArgs, count: int) -> list[float]:
    async def one() -> None:
        checked(await client.call(args))

    async with sandboxes.bounded_client(cluster, STEP_TIMEOUT_S) as client:
        await one()
        return [1000 * seconds for seconds in await sandboxes.time_each([one] * count)]


def each_of(count: int, run: Callable[[], float]) -> Callable[[], float]:
    return lambda: run() / count


def measure_calls(report: Report, cluster: Cluster, count: int, rounds: int, queue: bool) -> None:
    contenders: dict[str, Callable[[], float]] = {}
    few = max(count // PEERS_SHARE, 1)
    for name, (args, _) in PROGRAMS.items():
        contenders[name] = lambda args=args: asyncio.run(seconds_each(cluster, args, count))  # type: ignore[misc]
        bare = partial(
            xargs.sweep, ["env", "OMP_NUM_THREADS=1", PYTHON, "-c", str(args.code)], range(few)
        )
        contenders[f"{name} by python -c"] = each_of(few, bare)
    if queue:
        contenders["HyperQueue's no-ops"] = each_of(count, sweep.prepare_peer("hyperqueue", count))
    seconds = interleave(contenders, rounds)
    for name, samples in seconds.items():
        report.add(name, "calls/s", (1 / sample for sample in samples))
    for name, (_, target) in PROGRAMS.items():
        speedups = ratios(seconds[f"{name} by python -c"], seconds[name])
        report.add(f"{name}, over python -c", "times", speedups, at_least=target)
    speedups = ratios(seconds.get("HyperQueue's no-ops", []), seconds["Python"])
    report.add("Python, over HyperQueue", "times", speedups, at_least=1)
    for name, (args, _) in PROGRAMS.items():
        samples = asyncio.run(latencies_ms(cluster, args, max(count // 4, 2)))
        report.add(f"{name}, one at a time: median", "ms", [statistics.median(samples)])
        report.add(f"{name}, one at a time: p99", "ms", [statistics.quantiles(samples, n=100)[98]])
    report.notes.append(
        f"{count:,} calls at once from one client, to a pool that is warm. Each answer is checked."
        " python -c runs the same code under xargs -P, with no sandbox."
    )


def measure_humaneval(report: Report, cluster: Cluster, count: int, rounds: int) -> None:
    problems = evaluate.load_problems()
    rows = evaluate.make_rows(problems, evaluate.reference_completions(problems))[:count]
    evaluate.write_json_lines(manifest := cluster.workdir / "humaneval.jsonl", rows)

    def graded() -> float:
        with Stopwatch() as watch:
            job_id = cluster.submit("--wait", *evaluate.job_flags(manifest, backend="fncall"))
        cluster.check_completed(job_id, len(rows))
        cluster.wait_for_no_sandbox()
        return watch.seconds

    seconds = interleave({"FnCall": graded, "xargs": partial(sweep.grade_bare, rows)}, rounds)
    report.add("HumanEval: dsub --backend fncall", "s", seconds["FnCall"])
    report.add("HumanEval: bare xargs -P", "s", seconds["xargs"])
    report.add("HumanEval, over xargs", "times", ratios(*seconds.values()), at_most=1)
    report.notes.append("HumanEval is timed from a cold start until `dsub --wait` returns.")


@click.command(context_settings={"show_default": True})
@click.option("--calls", type=click.IntRange(1, 100_000), default=4000, help="Calls in a burst.")
@click.option("--rounds", type=click.IntRange(1, 100), default=5, help="Samples of each figure.")
@click.option("--hyperqueue/--no-hyperqueue", default=True, help="Run that peer.")
def benchmark(calls: int, rounds: int, hyperqueue: bool) -> Report:
    """Warm calls beside python -c and HyperQueue, and HumanEval beside xargs."""
    if subprocess.run([PYTHON, "-c", "import numpy"], capture_output=True, check=False).returncode:
        install_packages(["python3-numpy"])
    report = Report()
    with private_cluster() as cluster:
        measure_humaneval(report, cluster, calls, rounds)
        measure_calls(report, cluster, calls, rounds, hyperqueue)
    return report
