"""What busy `be` sandboxes add to the steps of `ls` ones that share their CPUs."""

import asyncio
import json
import os
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import click

from benchmarks.harness import sandboxes
from benchmarks.harness.cluster import Cluster, private_cluster
from benchmarks.harness.report import Report, ratios
from benchmarks.harness.timing import CPU_COUNT, STEP_TIMEOUT_S, run
from dsec import api
from libdsec import Sandbox
from libdsec.transport.blocking import Connection

MAX_MEDIAN_GROWTH_PERCENT = 5
MAX_P99_GROWTH_PERCENT = 15
MIN_IDLE_CPU_PERCENT = 90
STEP_S, PERIOD_S = 0.01, 0.05
# Well above what the steps take, so that none waits for its own quota.
LS_CPUS = 0.5
# For every program to start before the first step.
LEAD_S = 0.5
# The one that the host image shows too.
PYTHON = "/usr/bin/python3"
# How many loops each has.
LOADS = {"alone": 0, "half": max(CPU_COUNT // 2, 1), "all": CPU_COUNT}

WORK = """
import json, os, sys, time
def work(size):
    for _ in range(size):
        pass
"""
CALIBRATE = f"""{WORK}
def once():
    before = time.process_time()
    work(10**6)
    return time.process_time() - before
print(round(10**6 * {STEP_S} / sorted(once() for _ in range(9))[4]))
"""
AT_START = f"""{WORK}
start, (count, size, place) = float(sys.argv[1]), map(int, sys.argv[2:])
cpus = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, [cpus[place % len(cpus)]])
if time.monotonic() > start:
    sys.exit("it started too late; measure on a quiet host")
time.sleep(max(start - time.monotonic(), 0))
before, steps = time.process_time(), []
"""
REPORT = "print(json.dumps([time.process_time() - before, steps]))"
# A step counts from when it was due, so the wait for a CPU is part of it.
STEPPER = f"""{AT_START}
for number in range(count):
    due = start + number * {PERIOD_S}
    time.sleep(max(due - time.monotonic(), 0))
    work(size)
    steps.append(time.monotonic() - due)
{REPORT}
"""
LOOP = f"""{AT_START}
while time.monotonic() < start + count * {PERIOD_S}:
    work(1000)
{REPORT}
"""

# Runs a command, and gives its output.
Place = Callable[[list[str]], Awaitable[str]]


@dataclass(frozen=True)
class Contender:
    # One of each for every CPU.
    steppers: list[Place]
    loops: list[Place]


@dataclass(frozen=True)
class Sample:
    steps_ms: list[float]
    loops_cpu_s: float
    # What the steps left of the CPUs that the loops could use.
    idle_cpu_s: float


async def in_sandbox(sandbox: Sandbox, argv: list[str]) -> str:
    result = await sandbox.exec(argv)
    if result.exit_code:
        raise click.ClickException(f"a program in sandbox {sandbox.id} failed: {result.stderr}")
    return result.stdout


async def on_host(argv: list[str]) -> str:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*argv, stdout=pipe, stderr=pipe)
    stdout, stderr = await process.communicate()
    if process.returncode:
        raise click.ClickException(f"a program on the host failed: {stderr.decode()}")
    return stdout.decode()


async def take_sample(contender: Contender, loop_count: int, steps: int, size: int) -> Sample:
    arguments = [str(time.monotonic() + LEAD_S), str(steps), str(size)]
    programs = {STEPPER: contender.steppers, LOOP: contender.loops[:loop_count]}
    outputs = await asyncio.gather(
        *(
            place([PYTHON, "-I", "-c", text, *arguments, str(cpu)])
            for text, places in programs.items()
            for cpu, place in enumerate(places)
        )
    )
    cpu_s, steps_s = zip(*map(json.loads, outputs), strict=True)
    return Sample(
        steps_ms=[1000 * max(together) for together in zip(*steps_s[:CPU_COUNT], strict=True)],
        loops_cpu_s=sum(cpu_s[CPU_COUNT:]),
        idle_cpu_s=loop_count * steps * PERIOD_S - sum(cpu_s[:loop_count]),
    )


async def measure(cluster: Cluster, rounds: int, steps: int) -> dict[tuple[str, str], list[Sample]]:
    size = int(run([PYTHON, "-I", "-c", CALIBRATE]))
    timeout_s = STEP_TIMEOUT_S + 2 * len(LOADS) * rounds * (steps * PERIOD_S + LEAD_S)
    async with sandboxes.bounded_client(cluster, timeout_s) as client:
        ls = replace(
            sandboxes.ARGS, latency_class="ls", cpu_cores_limit=LS_CPUS, memory_limit_mb=128
        )
        steppers = [await client.run_container(ls) for _ in range(CPU_COUNT)]
        loops = [await sandboxes.create(client) for _ in range(CPU_COUNT)]
        contenders = {
            "DSec": Contender(
                [partial(in_sandbox, sandbox) for sandbox in steppers],
                [partial(in_sandbox, sandbox) for sandbox in loops],
            ),
            "No classes": Contender([on_host] * CPU_COUNT, [on_host] * CPU_COUNT),
        }
        samples: dict[tuple[str, str], list[Sample]] = {
            (name, load): [] for name in contenders for load in LOADS
        }
        for number in range(rounds):
            # The order turns, so that a slow spell of the machine favours none.
            for name, load in reversed(samples) if number % 2 else samples:
                samples[name, load].append(
                    await take_sample(contenders[name], LOADS[load], steps, size)
                )
            click.echo(f"round {number + 1} of {rounds}", err=True)
        await sandboxes.stop_all(client, cluster)
    return samples


def stolen_seconds() -> float:
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def medians_ms(samples: list[Sample]) -> list[float]:
    return [statistics.median(sample.steps_ms) for sample in samples]


def p99_ms(samples: list[Sample]) -> list[float]:
    """One figure, since a single round has too few steps for it."""
    steps_ms = [step for sample in samples for step in sample.steps_ms]
    return statistics.quantiles(steps_ms, n=100, method="inclusive")[-1:]


def add_figures(report: Report, name: str, samples: dict[tuple[str, str], list[Sample]]) -> None:
    def target(percent: int) -> int | None:
        return percent if name == "DSec" else None

    alone = samples[name, "alone"]
    report.add(f"{name}: a step alone, median", "ms", medians_ms(alone))
    report.add(f"{name}: a step alone, p99", "ms", p99_ms(alone))
    for load in ("half", "all"):
        loaded, where = samples[name, load], f"{name}, loops on {load} of the CPUs"
        for what, figure, most in (
            ("median", medians_ms, MAX_MEDIAN_GROWTH_PERCENT),
            ("p99", p99_ms, MAX_P99_GROWTH_PERCENT),
        ):
            growth = [100 * (ratio - 1) for ratio in ratios(figure(loaded), figure(alone))]
            report.add(f"{where}: {what} grows", "%", growth, at_most=target(most))
        shares = [100 * sample.loops_cpu_s / sample.idle_cpu_s for sample in loaded]
        report.add(f"{where}: they get", "% of idle", shares, at_least=target(MIN_IDLE_CPU_PERCENT))


@click.command(context_settings={"show_default": True})
@click.option("--rounds", type=click.IntRange(1, 100), default=8, help="Samples of each load.")
@click.option("--steps", type=click.IntRange(2, 10_000), default=50, help="Steps in a sample.")
def benchmark(rounds: int, steps: int) -> Report:
    """The step time of `ls` sandboxes beside busy `be` ones, and the same without classes."""
    with private_cluster(sandboxes.ROOMY_CONFIG) as cluster:
        with Connection(cluster.home.url) as controller:
            (node,) = controller.call(api.NODES, api.Nothing())
        stolen_before_s = stolen_seconds()
        samples = asyncio.run(measure(cluster, rounds, steps))
        stolen_s = stolen_seconds() - stolen_before_s
    report = Report()
    for name in dict.fromkeys(name for name, _ in samples):
        add_figures(report, name, samples)
    report.notes += [
        f"One `ls` sandbox for each CPU computes for about {1000 * STEP_S:g} ms in every "
        f"{1000 * PERIOD_S:g}. Each program is pinned, so every loop shares its CPU with one. "
        "They step together, and a step lasts from when it was due until the last is done.",
        'Each loop is a `be` sandbox. "No classes" is the same programs as plain processes.',
        f"p99 is over all {rounds * steps:,} steps. In force on this node: {node.latency_classes}.",
    ]
    if stolen_s:
        report.notes.append(
            f"A hypervisor took {stolen_s:.2f} s of CPU meanwhile, which moves p99."
        )
    return report
