"""Interactive sandboxes for a benchmark, in which a wrong answer never becomes a figure."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager

import click

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.timing import STEP_TIMEOUT_S, Stopwatch
from libdsec import DSecClient, DSecContainerRunArgs, Sandbox

# So that thousands of sandboxes with the default limits fit a small host. Tight limits would fit
# too, but then a command's time would be that of its CPU quota.
ROOMY_CONFIG = "[node]\ncpu_overcommit = 100000\nmemory_overcommit = 100000\n"
ROOMY_NOTE = (
    "Each sandbox has the default limits, 1 CPU and 1G, and the node's overcommit ratios are "
    "raised to admit them all."
)
# The idle timeout ends them even if the benchmark is killed.
ARGS = DSecContainerRunArgs(container_image="host", name="bench", ttl_running_stop=1800)


@asynccontextmanager
async def bounded_client(cluster: Cluster, timeout_s: float) -> AsyncIterator[DSecClient]:
    try:
        async with asyncio.timeout(timeout_s), DSecClient(cluster.home.url) as client:
            yield client
    except TimeoutError:
        raise click.ClickException(f"the benchmark took over {timeout_s:g} s") from None


async def create(client: DSecClient, timeout_s: float = STEP_TIMEOUT_S) -> Sandbox:
    return await client.run_container(ARGS, timeout=timeout_s)


async def stop_all(client: DSecClient, cluster: Cluster) -> None:
    await client.stop(name=ARGS.name)
    await asyncio.to_thread(cluster.wait_for_no_sandbox)


async def expect(sandbox: Sandbox, script: str, stdout: str = "") -> None:
    result = await sandbox.run_shell(script)
    if (result.exit_code, result.stdout) != (0, stdout):
        raise click.ClickException(f"`{script}` in sandbox {sandbox.id} gave {result}")


async def time_each(actions: Iterable[Callable[[], Awaitable[object]]]) -> list[float]:
    """Their seconds, one at a time."""
    seconds = []
    for action in actions:
        with Stopwatch() as watch:
            await action()
        seconds.append(watch.seconds)
    return seconds
