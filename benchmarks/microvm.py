"""What sharing layers and giving memory back save, and how much sooner a restore is than a boot."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click

from benchmarks.harness import guests, sandboxes
from benchmarks.harness.cluster import Cluster, private_cluster
from benchmarks.harness.guests import Memory
from benchmarks.harness.report import Report, ratios
from benchmarks.harness.scratch import scratch
from benchmarks.harness.suites import SUITES
from benchmarks.harness.timing import STEP_TIMEOUT_S, Stopwatch, interleave
from dsec.units import MIB
from libdsec import DSecClient, DSecMicroVMRunArgs, Sandbox

ARGS = DSecMicroVMRunArgs(container_image="suite", memory_limit_mb=512, ttl_running_stop=1800)
# What differs from the defaults.
SETTINGS = {
    "neither": "dax_layer_bytes = 0\nreclaim_after_s = 0",
    "DAX": "reclaim_after_s = 0",
    "reclaim": "dax_layer_bytes = 0",
}
SAMPLE_S = 2


@contextmanager
def cluster_with(image: Path, settings: str) -> Iterator[Cluster]:
    with private_cluster(f"[vm]\n{settings}") as cluster:
        cluster.run("dimage", "import", image, ARGS.container_image)
        yield cluster


async def first_output_s(cluster: Cluster) -> float:
    async with sandboxes.bounded_client(cluster, STEP_TIMEOUT_S) as client:
        with Stopwatch() as watch:
            sandbox = await client.run_microvm(ARGS)
            result = await sandbox.exec(["echo", "up"])
        if result.stdout != "up\n":
            raise click.ClickException(f"a first command gave {result}")
        await sandbox.stop()
    cluster.wait_for_no_sandbox()
    return watch.seconds


def measure_starts(report: Report, image: Path, rounds: int) -> None:
    def timed(cluster: Cluster) -> float:
        return asyncio.run(first_output_s(cluster))

    with cluster_with(image, "template_cache_bytes = 0") as cold, cluster_with(image, "") as warm:
        for cluster in (cold, warm):
            timed(cluster)  # It fetches the layers, and leaves the template.
        seconds = interleave(
            {"boot": partial(timed, cold), "restore": partial(timed, warm)}, rounds
        )
    for name, samples in seconds.items():
        report.add(f"First output after a {name}", "s", samples)
    report.add("Restore, as fast as a boot", "times", ratios(*seconds.values()), at_least=10)


async def run_suite(sandbox: Sandbox, script: str) -> None:
    result = await sandbox.exec(["sh", "-c", script])
    if result.exit_code or " passed" not in result.stdout:
        raise click.ClickException(f"the suite gave {result.stdout[-2000:]}{result.stderr[-2000:]}")


async def memory_through(cluster: Cluster, script: str, count: int, wait_s: float) -> list[Memory]:
    """From the start of the suites, until `wait_s` after the last has ended."""
    async with sandboxes.bounded_client(cluster, 4 * STEP_TIMEOUT_S) as client:
        started = await start_guests(client, count)
        suites = asyncio.ensure_future(run_suites(started, script, wait_s))
        samples, due = [], time.monotonic()
        while not suites.done():
            samples.append(await asyncio.to_thread(guests.memory_of, cluster))
            await asyncio.wait([suites], timeout=(due := due + SAMPLE_S) - time.monotonic())
        suites.result()
    return samples


async def start_guests(client: DSecClient, count: int) -> list[Sandbox]:
    # The one that boots has used more memory than the rest.
    await (await client.run_microvm(ARGS)).stop()
    return [sandbox async for sandbox in client.run_containers(ARGS, count)]


async def run_suites(started: list[Sandbox], script: str, wait_s: float) -> None:
    await asyncio.gather(*(run_suite(sandbox, script) for sandbox in started))
    await asyncio.sleep(wait_s)


def measure_memory(report: Report, image: Path, script: str, count: int, wait_s: float) -> None:
    peaks, means = {}, {}
    for name, settings in SETTINGS.items():
        with cluster_with(image, settings) as cluster:
            samples = asyncio.run(memory_through(cluster, script, count, wait_s))
        peak = max(samples, key=sum)
        peaks[name], means[name] = sum(peak), statistics.mean(map(sum, samples))
        report.add(f"With {name}: peak", "MiB", [peaks[name] / MIB])
        report.add(f"With {name}: mean over time", "MiB", [means[name] / MIB])
        parts = ", ".join(f"{key} {size / MIB:,.0f}" for key, size in peak._asdict().items())
        report.notes.append(f"With {name}, {SAMPLE_S * len(samples)} s. MiB at the peak: {parts}.")
        click.echo(report.notes[-1], err=True)
    saved = 100 * (1 - peaks["DAX"] / peaks["neither"])
    report.add("DAX lowers the peak by", "%", [saved], at_least=40.2)
    saved = 100 * (1 - means["reclaim"] / means["neither"])
    report.add("Reclaim lowers the mean by", "%", [saved], at_least=21.2)


@click.command(context_settings={"show_default": True})
@click.option("--suite", type=click.Choice(list(SUITES)), default="rust", help="What guests run.")
@click.option("--guests", "count", type=click.IntRange(1, 64), default=8, help="Guests at once.")
@click.option("--wait", type=click.FloatRange(0, 600), default=120, help="Idle seconds after.")
@click.option("--rounds", type=click.IntRange(1, 100), default=5, help="Samples of each start.")
@click.option("--only", type=click.Choice(["starts", "memory"]), help="Leave out the other.")
def benchmark(suite: str, count: int, wait: float, rounds: int, only: str | None) -> Report:
    """MicroVMs' memory with and without DAX and reclaim, and a restore beside a boot."""
    report = Report()
    with scratch("bench") as folder:
        SUITES[suite].write_image(image := folder / "root.tar")
        if only != "memory":
            measure_starts(report, image, rounds)
        if only != "starts":
            measure_memory(report, image, SUITES[suite].script, count, wait)
    return report
