"""What a trainer waits for: a new sandbox, a command, a burst, a file."""

import asyncio
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import chain, repeat

import click

from benchmarks.harness import sandboxes
from benchmarks.harness.cluster import Cluster, private_cluster
from benchmarks.harness.packages import need_programs
from benchmarks.harness.report import Report, ratios
from benchmarks.harness.sandboxes import create, expect, time_each
from benchmarks.harness.timing import STEP_TIMEOUT_S, Stopwatch
from benchmarks.peers import crun
from dsec.units import KIB, MIB
from libdsec import DSecClient, Sandbox

FIRST_OUTPUT, CRUN_RUN = "First output: DSec", "First output: crun run"
RUN_SHELL, LOCAL, CRUN_EXEC = (
    "No-op: DSec's run_shell",
    "No-op: local asyncio subprocess",
    "No-op: crun exec",
)
# What DSec's median may be, in times that of a peer.
TARGETS = [(FIRST_OUTPUT, CRUN_RUN, 1), (RUN_SHELL, LOCAL, 2), (RUN_SHELL, CRUN_EXEC, 1)]
SMALL_FILES, SMALL_FILE_BYTES = 1000, 4 * KIB
WARM_UP_SAMPLES = 5


async def first_output_s(client: DSecClient, cluster: Cluster) -> float:
    with Stopwatch() as watch:
        sandbox = await create(client)
        await expect(sandbox, "echo ready", "ready\n")
    # As with crun, the next one starts once this one is gone.
    await sandbox.stop()
    await asyncio.to_thread(cluster.wait_for_no_sandbox)
    return watch.seconds


async def run_locally(shell: str) -> None:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        shell, "-c", "true", stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe
    )
    await process.communicate()
    if process.returncode:
        raise click.ClickException(f"{shell} exited with {process.returncode}")


async def sample_dsec(
    client: DSecClient, cluster: Cluster, shell: str, count: int
) -> dict[str, list[float]]:
    seconds = {FIRST_OUTPUT: [await first_output_s(client, cluster) for _ in range(count)]}
    async with await create(client) as sandbox:
        in_turn = (partial(expect, sandbox, "true"), partial(run_locally, shell))
        both = await time_each(chain.from_iterable(repeat(in_turn, count)))
    await asyncio.to_thread(cluster.wait_for_no_sandbox)
    return seconds | {RUN_SHELL: both[0::2], LOCAL: both[1::2]}


async def sample_crun(shell: str, count: int) -> dict[str, list[float]]:
    seconds = await asyncio.to_thread(crun.sample, shell, count)
    return {CRUN_RUN: seconds["run"], CRUN_EXEC: seconds["exec"]}


def p99(samples: Iterable[float]) -> float:
    ordered = sorted(samples)
    return ordered[math.ceil(0.99 * len(ordered)) - 1]


async def measure_latency(
    report: Report, client: DSecClient, cluster: Cluster, count: int, rounds: int
) -> None:
    async with await create(client) as sandbox:
        shell = (await sandbox.run_shell('echo "${BASH:-/bin/sh}"')).stdout.strip()
    await sample_dsec(client, cluster, shell, WARM_UP_SAMPLES)
    contenders = [partial(sample_dsec, client, cluster, shell, count)]
    try:
        need_programs({"crun": "crun"})
        await sample_crun(shell, 1)
        contenders.append(partial(sample_crun, shell, count))
        if not crun.makes_cgroups():
            report.notes.append("crun made no cgroups here, which is in its favour.")
    except click.ClickException as error:
        report.notes.append(f"crun was left out: {error.message}")

    by_round: dict[str, list[list[float]]] = defaultdict(list)
    for number in range(rounds):
        for contender in reversed(contenders) if number % 2 else contenders:
            for name, seconds in (await contender()).items():
                by_round[name].append([1000 * each for each in seconds])
        click.echo(f"round {number + 1} of {rounds}", err=True)

    medians = {name: [*map(statistics.median, samples)] for name, samples in by_round.items()}
    for name in sorted(by_round):
        report.add(name, "ms", medians[name])
        report.add(f"{name}, p99", "ms", [p99(chain.from_iterable(by_round[name]))])
    for ours, peer, target in TARGETS:
        slowdowns = ratios(medians[ours], medians.get(peer, []))
        report.add(
            f"DSec's time over {peer.partition(': ')[2]}", "times", slowdowns, at_most=target
        )
    report.notes.append(
        f"First output is from the request until `{shell} -c 'echo ready'` has answered. A time is "
        f"the median of a round of {count:,}, and a p99 is of all {count * rounds:,}."
    )


async def measure_burst(
    report: Report, client: DSecClient, cluster: Cluster, count: int, rounds: int
) -> None:
    async def create_and_use() -> None:
        await expect(await create(client), "echo ready", "ready\n")

    rates = []
    for number in range(rounds):
        with Stopwatch() as watch:
            await asyncio.gather(*(create_and_use() for _ in range(count)))
        rates.append(count / watch.seconds)
        await sandboxes.stop_all(client, cluster)
        click.echo(f"burst {number + 1} of {rounds}: {watch.seconds:.3f} s", err=True)
    report.add(f"Burst of {count:,}, each to its first output", "sandboxes/s", rates)


async def move_one_file(sandbox: Sandbox, data: bytes) -> tuple[float, float]:
    with Stopwatch() as writing:
        await sandbox.write_file("/root/large", data)
    with Stopwatch() as reading:
        copy = await sandbox.read_file("/root/large")
    if copy != data:
        raise click.ClickException("a file came back changed")
    return writing.seconds, reading.seconds


async def measure_files(
    report: Report, client: DSecClient, cluster: Cluster, size_mib: int, rounds: int
) -> None:
    data, folder = os.urandom(size_mib * MIB), cluster.workdir / "small"
    folder.mkdir()
    files = {str(number): os.urandom(SMALL_FILE_BYTES) for number in range(SMALL_FILES)}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    samples = []
    for number in range(rounds):
        copy = cluster.workdir / f"copy{number}"
        async with await create(client) as sandbox:
            upload = partial(sandbox.upload, folder, "/root/small")
            download = partial(sandbox.download, "/root/small", copy)
            samples.append(
                (*await move_one_file(sandbox, data), *await time_each([upload, download]))
            )
        if {path.name: path.read_bytes() for path in copy.iterdir()} != files:
            raise click.ClickException("a folder came back changed")
    writes, reads, uploads, downloads = zip(*samples, strict=True)
    for verb, seconds in (("write_file", writes), ("read_file", reads)):
        report.add(f"{verb} of {size_mib} MiB", "MiB/s", (size_mib / each for each in seconds))
    for verb, seconds in (("upload", uploads), ("download", downloads)):
        name = f"{verb} of {SMALL_FILES:,} files of {SMALL_FILE_BYTES // KIB} KiB"
        report.add(name, "files/s", (SMALL_FILES / each for each in seconds))


@click.command(context_settings={"show_default": True})
@click.option("--samples", type=click.IntRange(1, 10_000), default=100, help="Times in a round.")
@click.option("--rounds", type=click.IntRange(1, 100), default=5, help="Samples of each figure.")
@click.option("--burst", type=click.IntRange(1, 3200), default=1000, help="Sandboxes in a burst.")
@click.option("--file-mib", type=click.IntRange(1, 512), default=128, help="The large file's size.")
@click.option("--only", type=click.Choice(["latency", "burst", "files"]), help="Measure just this.")
def benchmark(samples: int, rounds: int, burst: int, file_mib: int, only: str | None) -> Report:
    """Creation, commands and files through libdsec, beside crun and a local subprocess."""
    report = Report()
    parts = {
        "latency": (measure_latency, samples),
        "burst": (measure_burst, burst),
        "files": (measure_files, file_mib),
    }

    async def measure(cluster: Cluster) -> None:
        for name, (part, size) in parts.items():
            if only in (None, name):
                async with sandboxes.bounded_client(cluster, STEP_TIMEOUT_S) as client:
                    await part(report, client, cluster, size, rounds)

    with private_cluster(sandboxes.ROOMY_CONFIG) as cluster:
        asyncio.run(measure(cluster))
    report.notes.append(sandboxes.ROOMY_NOTE)
    return report
