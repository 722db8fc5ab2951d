"""How fast a sweep goes, from the submission until the last sandbox is gone."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from benchmarks.harness.cluster import Cluster, private_cluster
from benchmarks.harness.packages import Missing, need_module, need_programs
from benchmarks.harness.report import Report, ratios
from benchmarks.harness.timing import Stopwatch, interleave
from benchmarks.harness.usage import cpu_seconds
from benchmarks.peers import enclosure, xargs
from examples.humaneval import evaluate

# Each peer's label, and how many times as fast as it DSec must be.
PEERS: dict[str, tuple[str, float | None]] = {
    "xargs": ("bare xargs -P", None),
    "bwrap": ("xargs -P over bubblewrap", 1),
    "slurm": ("Slurm", 4),
    "hyperqueue": ("HyperQueue", None),
}
SLURM_PROGRAMS = {
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "sbatch": "slurm-client",
    "munged": "munge",
}
MAX_HUMANEVAL_SLOWDOWN = 1.5
WARM_UP_TASKS = 20


def prepare_peer(name: str, task_count: int) -> Callable[[], float]:
    if name == "xargs":
        return partial(xargs.sweep, xargs.NO_OP, range(task_count))
    need_programs({"bwrap": "bubblewrap"})
    if name == "bwrap":
        return partial(xargs.sweep, xargs.BUBBLEWRAP + xargs.NO_OP, range(task_count))
    if name == "slurm":
        need_programs(SLURM_PROGRAMS)
    else:
        need_module("hyperqueue", "hyperqueue==0.27.0")
    return partial(enclosure.sweep, name, task_count)


class DSecSweep:
    """Called, it runs one job and gives its seconds. It keeps the daemons' CPU time beside."""

    def __init__(self, cluster: Cluster, task_count: int, *flags: str | Path) -> None:
        self.cluster, self.task_count, self.flags = cluster, task_count, flags
        self.cpu_ms_per_task: dict[str, list[float]] = defaultdict(list)

    def __call__(self) -> float:
        pids = self.cluster.daemon_pids()
        cpu_before = {daemon: cpu_seconds(pid) for daemon, pid in pids.items()}
        with Stopwatch() as watch:
            job_id = self.cluster.submit("--wait", *self.flags)
            self.cluster.wait_for_no_sandbox()
        for daemon, pid in pids.items():
            used_s = cpu_seconds(pid) - cpu_before[daemon]
            self.cpu_ms_per_task[daemon].append(1000 * used_s / self.task_count)
        self.cluster.check_completed(job_id, self.task_count)
        return watch.seconds


def no_op_sweep(cluster: Cluster, task_count: int) -> DSecSweep:
    return DSecSweep(cluster, task_count, "--image=host", f"--array=1-{task_count}", "--wrap=true")


def measure_no_ops(
    report: Report, cluster: Cluster, task_count: int, rounds: int, peers: list[str]
) -> None:
    dsec = no_op_sweep(cluster, task_count)
    contenders: dict[str, Callable[[], float]] = {"DSec": dsec}
    for name in peers:
        try:
            contenders[PEERS[name][0]] = prepare_peer(name, task_count)
        except Missing as error:
            report.notes.append(f"{PEERS[name][0]} was left out: {error.message}")
    seconds = interleave(contenders, rounds)

    for label, samples in seconds.items():
        report.add(f"No-ops: {label}", "tasks/s", (task_count / sample for sample in samples))
    for label, target in map(PEERS.__getitem__, peers):
        speedups = ratios(seconds.get(label, []), seconds["DSec"])
        report.add(f"DSec's speed over {label}", "times", speedups, at_least=target)
    for daemon, samples in dsec.cpu_ms_per_task.items():
        report.add(f"CPU of {daemon}", "ms/task", samples)
    report.notes.append(f"{task_count:,} no-ops, each under DSec in a fresh sealed sandbox.")


def grade_bare(rows: list[dict[str, str]]) -> float:
    """With no sandbox, so never with any rows but the reference solutions."""
    with tempfile.TemporaryDirectory(prefix="bench-grader-") as folder:
        inputs = [Path(folder, str(index)) for index in range(len(rows))]
        for path, row in zip(inputs, rows, strict=True):
            path.write_text(json.dumps(row))
        return xargs.sweep(["env", "DSEC_INPUT={}", "DSEC_RESULT={}.out", evaluate.GRADER], inputs)


def measure_humaneval(report: Report, cluster: Cluster, task_count: int, rounds: int) -> None:
    problems = evaluate.load_problems()
    rows = evaluate.make_rows(problems, evaluate.reference_completions(problems))[:task_count]
    manifest = cluster.workdir / "humaneval.jsonl"
    evaluate.write_json_lines(manifest, rows)
    dsec = DSecSweep(cluster, len(rows), *evaluate.job_flags(manifest))
    seconds = interleave({"DSec": dsec, "bare xargs -P": partial(grade_bare, rows)}, rounds)

    for label, samples in seconds.items():
        report.add(f"HumanEval: {label}", "s", samples)
    slowdowns = ratios(seconds["DSec"], seconds["bare xargs -P"])
    report.add("DSec's time over bare xargs -P", "times", slowdowns, at_most=MAX_HUMANEVAL_SLOWDOWN)
    report.notes.append(f"{len(rows)} HumanEval reference solutions, under the same grader.")


def parse_peers(_context: click.Context, _option: click.Parameter, text: str) -> list[str]:
    names = [] if text == "none" else list(dict.fromkeys(map(str.strip, text.split(","))))
    if unknown := [name for name in names if name not in PEERS]:
        raise click.BadParameter(f"no peer {unknown[0]!r}; there are {', '.join(PEERS)}")
    return names


@click.command(context_settings={"show_default": True})
@click.option("--tasks", type=click.IntRange(1, 100_000), default=2000, help="Tasks in a sweep.")
@click.option("--rounds", type=click.IntRange(1, 100), default=5, help="Samples of each figure.")
@click.option(
    "--peers", default=",".join(PEERS), callback=parse_peers, help="The no-ops' peers, or none."
)
@click.option("--only", type=click.Choice(["no-op", "humaneval"]), help="Run just this sweep.")
def benchmark(tasks: int, rounds: int, peers: list[str], only: str | None) -> Report:
    """No-op and HumanEval sweeps, beside xargs, bubblewrap, Slurm and HyperQueue."""
    report = Report()
    with private_cluster() as cluster:
        no_op_sweep(cluster, WARM_UP_TASKS)()
        if only != "humaneval":
            measure_no_ops(report, cluster, tasks, rounds, peers)
        if only != "no-op":
            measure_humaneval(report, cluster, tasks, rounds)
    return report
