"""What a live sandbox costs its host, with thousands of them on one node."""

import asyncio
import os
import random
import statistics
import time
from functools import partial

import click

from benchmarks.harness import host, sandboxes
from benchmarks.harness.cluster import Cluster, private_cluster
from benchmarks.harness.report import Report, ratios
from benchmarks.harness.sandboxes import create, expect, time_each
from benchmarks.harness.usage import cpu_seconds, with_descendants
from dsec.errors import DSecError
from dsec.units import GIB, format_size
from libdsec import DSecClient, Sandbox

TARGET_SANDBOXES = 3200
MAX_MB_EACH = 1.5
MAX_IDLE_CPU_PERCENT = 2
MAX_SLOWDOWN = 1.5
FEW = 10
ROUNDS, COMMANDS_IN_A_ROUND = 5, 100
TIMEOUT_S = 1200
# For the spare sandbox to go, and the kernel to free what ended commands held.
SETTLE_S = 7

# The signs of strain. The climb ends at the first.
STEP_TIMEOUT_S = 60
MIN_AVAILABLE_BYTES = GIB
MIN_FREE_PIDS = 4096
MAX_STALL_PERCENT = 5
STRAINED_SLOWDOWN = 5
# Several times the target, so that a step never takes the host's last memory.
STEP_BYTES_EACH = 5_000_000


class Fleet:
    """Live sandboxes, each with a secret in a file at the same path."""

    def __init__(self, client: DSecClient) -> None:
        self._client = client
        self.members: list[tuple[Sandbox, str]] = []

    async def grow_to(self, count: int) -> None:
        outcomes = await asyncio.gather(
            *(self._add() for _ in range(count - len(self.members))), return_exceptions=True
        )
        for error in filter(None, outcomes):
            raise error

    async def _add(self) -> None:
        sandbox, secret = await create(self._client, STEP_TIMEOUT_S), os.urandom(8).hex()
        await expect(sandbox, f"echo {secret} >/root/state")
        self.members.append((sandbox, secret))

    async def check_states(self) -> None:
        for sandbox, secret in self.members:
            await expect(sandbox, "cat /root/state", f"{secret}\n")

    async def command_ms(self, rounds: int) -> list[float]:
        """The median of each round. Sandboxes are drawn at random, so most are cold in a crowd."""
        medians = []
        for number in range(rounds):
            drawn = random.Random(number).choices(self.members, k=COMMANDS_IN_A_ROUND)
            seconds = await time_each(partial(expect, sandbox, "true") for sandbox, _ in drawn)
            medians.append(1000 * statistics.median(seconds))
        return medians


def strain(adding: int) -> str | None:
    available_bytes = host.meminfo()["MemAvailable"]
    if available_bytes < MIN_AVAILABLE_BYTES + adding * STEP_BYTES_EACH:
        return f"only {format_size(available_bytes)} of memory is available"
    if host.free_pids() < MIN_FREE_PIDS + 2 * adding:
        return "the host is running out of pids"
    if host.memory_stall_percent() > MAX_STALL_PERCENT:
        return "the host's processes are waiting for memory"
    return None


async def climb(fleet: Fleet, count: int, step: int, few_ms: float) -> str | None:
    """Why it stopped short, if it did."""
    while (size := len(fleet.members)) < count:
        goal = min((size // step + 1) * step, count)
        if sign := strain(goal - size):
            return sign
        try:
            await fleet.grow_to(goal)
        except (DSecError, TimeoutError) as error:
            return f"a sandbox did not come: {error}"
        (command_ms,) = await fleet.command_ms(1)
        click.echo(f"{goal:,} sandboxes: a command takes {command_ms:.2f} ms", err=True)
        if command_ms > STRAINED_SLOWDOWN * few_ms and goal < count:
            return f"a command takes {command_ms / few_ms:.1f} times as long as with {FEW}"
    return None


async def idle_cpu_percent(cluster: Cluster, sandbox_count: int, idle_s: float) -> float:
    pids = with_descendants(cluster.daemon_pids().values())
    if len(pids) < sandbox_count:
        raise click.ClickException(f"found {len(pids)} processes for {sandbox_count} sandboxes")
    before = {pid: (cpu_seconds(pid), time.monotonic()) for pid in pids}
    await asyncio.sleep(idle_s)
    return 100 * sum(
        (cpu_seconds(pid) - used_s) / (time.monotonic() - at_s)
        for pid, (used_s, at_s) in before.items()
    )


def add_memory(report: Report, before: dict[str, int], after: dict[str, int], added: int) -> None:
    # A part that shrank, as a cache does on a full host, must not pay for the others.
    parts = {name: max(after[name] - before[name], 0) / added / 1e6 for name in before}
    total_mb = [sum(parts.values())]
    if after["processes"] < before["processes"]:
        total_mb = []
        report.notes.append("Other processes gave up memory meanwhile; measure on a quiet host.")
    report.add("Host memory for each", "MB", total_mb, at_most=MAX_MB_EACH)
    for name, size_mb in parts.items():
        report.add(f"of which {name}", "MB", [size_mb])
    report.notes.append(
        f"Memory is the growth of all that /proc/meminfo does not count as free, from {FEW} "
        "sandboxes on, caches included. So it holds the kernel's share, the daemons' and this "
        "client's, and whatever else grew on the host meanwhile. A part that shrank counts as 0."
    )


async def measure(cluster: Cluster, count: int, step: int, idle_s: float) -> Report:
    report = Report()
    async with sandboxes.bounded_client(cluster, TIMEOUT_S + idle_s) as client:
        fleet = Fleet(client)
        await fleet.grow_to(FEW)
        await fleet.command_ms(1)  # Warms the caches.
        few_ms = await fleet.command_ms(ROUNDS)
        await asyncio.sleep(SETTLE_S)
        memory_before = host.memory_in_use()

        sign = await climb(fleet, count, step, statistics.median(few_ms))
        if (size := len(fleet.members)) == FEW:
            raise click.ClickException(f"stopped at {FEW} sandboxes: {sign}")
        if sign:
            report.notes.append(f"The climb stopped at {size:,} sandboxes: {sign}.")
        await asyncio.sleep(SETTLE_S)
        idle_percent = await idle_cpu_percent(cluster, size, idle_s)
        memory_after = host.memory_in_use()
        many_ms = await fleet.command_ms(ROUNDS)
        await fleet.check_states()
        await sandboxes.stop_all(client, cluster)

    report.add("Live, and read back their state", "sandboxes", [size], at_least=TARGET_SANDBOXES)
    add_memory(report, memory_before, memory_after, size - FEW)
    report.add("Idle CPU of them all", "% of a core", [idle_percent], at_most=MAX_IDLE_CPU_PERCENT)
    report.add(f"A no-op among {FEW}", "ms", few_ms)
    report.add(f"A no-op among {size:,}", "ms", many_ms)
    report.add(
        f"Its time over that among {FEW}", "times", ratios(many_ms, few_ms), at_most=MAX_SLOWDOWN
    )
    report.notes += [
        f"Idle CPU is that of both daemons and every process below them, over {idle_s:g} s.",
        sandboxes.ROOMY_NOTE,
    ]
    return report


@click.command(context_settings={"show_default": True})
@click.option(
    "--sandboxes",
    "count",
    type=click.IntRange(FEW + 1, 20_000),
    default=TARGET_SANDBOXES,
    help="Where the climb ends.",
)
@click.option("--step", type=click.IntRange(1, 1000), default=200, help="Sandboxes in a step.")
@click.option("--idle-s", type=click.FloatRange(0.1, 600), default=30, help="How long they idle.")
def benchmark(count: int, step: int, idle_s: float) -> Report:
    """Memory, idle CPU and command latency with 3,200 live sandboxes on one node."""
    with private_cluster(sandboxes.ROOMY_CONFIG) as cluster:
        return asyncio.run(measure(cluster, count, step, idle_s))
