"""Loading images on demand. `burst.py` and `cold_start.py` hold the parts."""

import asyncio

import click

from benchmarks import burst, cold_start
from benchmarks.harness import sandboxes
from benchmarks.harness.cluster import Cluster, private_cluster
from benchmarks.harness.report import Report
from benchmarks.harness.timing import CPU_COUNT, STEP_TIMEOUT_S
from dsec.units import MIB

PARTS = ("burst", "cold", "warm")
# A start and a read are short, and so noisy.
_SHORT_SAMPLES_A_ROUND = 2


@click.command(context_settings={"show_default": True})
@click.option("--images", type=click.IntRange(1, 200), default=20, help="Images in the burst.")
@click.option("--size", type=click.IntRange(2, 10_000), default=100, help="MiB in each of them.")
@click.option(
    "--pick",
    type=click.Choice(["folders", "files"]),
    default="folders",
    help="What the tenth that a task reads is made of.",
)
@click.option("--concurrency", type=click.IntRange(1), default=CPU_COUNT, help="Tasks at a time.")
@click.option("--unread", type=click.IntRange(200, 100_000), default=2000, help="MiB, at most.")
@click.option("--rounds", type=click.IntRange(1, 100), default=3, help="Samples of the burst.")
@click.option("--only", type=click.Choice(PARTS), help="Measure just this.")
def benchmark(
    images: int, size: int, pick: str, concurrency: int, unread: int, rounds: int, only: str | None
) -> Report:
    """A burst over cold images beside skopeo and tar, cold starts, and warm reads."""
    report, samples = Report(), rounds * _SHORT_SAMPLES_A_ROUND

    async def warm(cluster: Cluster) -> None:
        async with sandboxes.bounded_client(cluster, 3 * STEP_TIMEOUT_S) as client:
            await cold_start.warm_reads(client, cluster, report, samples)

    for part in [only] if only else PARTS:
        click.echo(f"measuring {part}", err=True)
        with private_cluster() as cluster:
            if part == "burst":
                shape = burst.Shape(images, size * MIB, pick == "folders", concurrency)
                burst.measure(cluster, report, shape, rounds)
            elif part == "cold":
                asyncio.run(cold_start.cold_starts(cluster, report, unread * MIB, samples))
            else:
                asyncio.run(warm(cluster))
    return report
