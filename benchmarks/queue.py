"""Whether a long queue slows the commands or the tasks, and what it costs in memory."""

import json
import sys
from functools import partial

import click

from benchmarks.harness.cluster import Cluster, private_cluster
from benchmarks.harness.report import Report, ratios
from benchmarks.harness.timing import Stopwatch, interleave, run
from benchmarks.harness.usage import peak_memory_bytes

ARRAY_TASKS = 32_768
PYTHON_START = 'python -c "import click"'
MAX_PYTHON_STARTS = 3
MIN_SPEED_KEPT = 0.9
MAX_CONTROLLER_MB = 300
# A long queue is this many jobs.
BACKLOG_JOBS = 10
# The commands are quick and noisy, so they get more samples than a sweep.
COMMAND_SAMPLES_PER_ROUND = 3


def cancel(cluster: Cluster, job_ids: list[str]) -> None:
    cluster.run("dcancel", *job_ids)
    cluster.wait_for_no_sandbox()


def time_commands(cluster: Cluster) -> dict[str, float]:
    """One sample of each. The tasks that start sleep, so the node is full and the CPUs are free."""
    with Stopwatch() as python:
        run([sys.executable, "-c", "import click"], cwd=cluster.workdir)
    with Stopwatch() as dsub:
        job_id = cluster.submit(f"--array=0-{ARRAY_TASKS - 1}", "--wrap=sleep 600")
    with Stopwatch() as dq:
        folded = cluster.run("dq")
    with Stopwatch() as dq_r:
        unfolded = cluster.run("dq", "-r")
    if f"-{ARRAY_TASKS - 1}]" not in folded or unfolded.count(f"{job_id}_") != ARRAY_TASKS:
        raise click.ClickException(f"dq or dq -r did not show the whole array:\n{folded}")
    cancel(cluster, [job_id])
    watches = {PYTHON_START: python, "dsub": dsub, "dq": dq, "dq -r": dq_r}
    return {name: watch.seconds for name, watch in watches.items()}


def measure_commands(report: Report, cluster: Cluster, rounds: int) -> None:
    time_commands(cluster)  # Python compiles what it imports on the first run.
    samples = [time_commands(cluster) for _ in range(rounds * COMMAND_SAMPLES_PER_ROUND)]
    seconds = {name: [sample[name] for sample in samples] for name in samples[0]}
    for name, values in seconds.items():
        report.add(name, "ms", (1000 * value for value in values))
    for name, target in (("dsub", MAX_PYTHON_STARTS), ("dq", MAX_PYTHON_STARTS), ("dq -r", None)):
        starts = ratios(seconds[name], seconds[PYTHON_START])
        report.add(f"{name} over Python's start", "times", starts, at_most=target)
    report.notes.append(f"dsub submits an array of {ARRAY_TASKS:,} tasks, and dq prints it.")


def submit_no_ops(cluster: Cluster, task_count: int, job_count: int = 1) -> list[str]:
    sizes = [(task_count + number) // job_count for number in range(job_count)]
    flags = ["--image=host", "--wrap=true"]
    return [cluster.submit(f"--array=1-{size}", *flags) for size in sizes if size]


def time_head_of_queue(cluster: Cluster, node: str, task_count: int, queued: int) -> float:
    """Seconds for the oldest `task_count` of `queued` tasks, every one of them free to start."""
    cluster.run("dctl", "drain", node)
    [head] = submit_no_ops(cluster, task_count)
    backlog = submit_no_ops(cluster, queued - task_count, BACKLOG_JOBS)
    cluster.run("dctl", "undrain", node)
    with Stopwatch() as watch:
        cluster.wait_for_job(head)
    if backlog:
        cancel(cluster, backlog)
    cluster.check_completed(head, task_count)
    return watch.seconds


def measure_throughput(
    report: Report, cluster: Cluster, node: str, task_count: int, queued: int, rounds: int
) -> None:
    short, long = f"With {task_count:,} waiting", f"With {queued:,} waiting"
    sample = partial(time_head_of_queue, cluster, node, task_count)
    seconds = interleave(
        {short: partial(sample, task_count), long: partial(sample, queued)}, rounds
    )
    for label, samples in seconds.items():
        report.add(label, "tasks/s", (task_count / value for value in samples))
    kept = ratios(seconds[short], seconds[long])
    report.add("Speed with the long queue over the short", "times", kept, at_least=MIN_SPEED_KEPT)


def fill_queue(cluster: Cluster, node: str, queued: int) -> None:
    """Arrays, and one manifest of the same size, as its rows cost more than indices do."""
    cluster.run("dctl", "drain", node)
    row_count = queued // BACKLOG_JOBS
    manifest = cluster.workdir / "rows.jsonl"
    manifest.write_text("".join(f'{{"seed": {seed}}}\n' for seed in range(row_count)))
    cluster.submit("--manifest", manifest, "--wrap=true")
    submit_no_ops(cluster, queued - row_count, BACKLOG_JOBS - 1)
    cluster.run("dctl", "undrain", node)
    cluster.run("dq")


def add_peak_memory(report: Report, cluster: Cluster, queued: int) -> None:
    peak_mb = peak_memory_bytes(cluster.daemon_pids()["dsecctld"]) / 1e6
    name = f"Peak memory of dsecctld, {queued:,} queued"
    report.add(name, "MB", [peak_mb], at_most=MAX_CONTROLLER_MB)


@click.command(context_settings={"show_default": True})
@click.option("--tasks", type=click.IntRange(1, 100_000), default=2000, help="The short queue.")
@click.option("--long", type=click.IntRange(2, 2_000_000), default=320_000, help="The long one.")
@click.option(
    "--full", type=click.IntRange(10, 2_000_000), default=1_000_000, help="One for memory alone."
)
@click.option("--rounds", type=click.IntRange(1, 100), default=5, help="Samples of each figure.")
def benchmark(tasks: int, long: int, full: int, rounds: int) -> Report:
    """dsub, dq, throughput and the controller's memory, with up to a million tasks queued."""
    if long <= tasks:
        raise click.BadParameter("it must be more than --tasks", param_hint="--long")
    report = Report()
    with private_cluster() as cluster:
        node = json.loads(cluster.run("dsec", "status", "--json"))["nodes"][0]["name"]
        measure_commands(report, cluster, rounds)
        measure_throughput(report, cluster, node, tasks, long, rounds)
        add_peak_memory(report, cluster, long)
        fill_queue(cluster, node, full)
        add_peak_memory(report, cluster, full)
    return report
