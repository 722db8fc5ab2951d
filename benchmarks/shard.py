"""What a shard costs its real controller and its real PostgreSQL. The nodes are SIMULATED."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import click
import uvloop

from benchmarks.harness.postgres import Server, postgres
from benchmarks.harness.report import Report
from benchmarks.harness.simulated import SimulatedNode
from benchmarks.harness.timing import STEP_TIMEOUT_S, Stopwatch, wait_until
from benchmarks.harness.usage import cpu_seconds, peak_memory_bytes, with_descendants
from dsec import api
from dsec.cluster.backup import make_standby
from dsec.home import Home
from dsec.spec import InteractiveSpec
from dsec.states import State
from dsec.units import GIB
from libdsec.control.readiness import Readiness
from libdsec.control.tasks import compact_ids, key_of
from libdsec.transport.asynchronous import AsyncConnection
from libdsec.transport.endpoint import Endpoint

SHARD_NODES, SHARD_SANDBOXES = 160, 380_000
MAX_CONTROLLER_MB = 2000
MIN_PER_CPU_S = 5000
MAX_TAKEOVER_S = 10
# Each has one request under way.
TRAINERS = 8
# A controller that goes wrong must not take the machine with it.
_MAX_ADDRESS_SPACE_BYTES = 6 * GIB


@dataclass
class Shard:
    server: Server
    database: str
    homes: list[Home]
    controllers: list[subprocess.Popen[bytes]]

    def cpu_seconds(self) -> tuple[float, float]:
        """Of both controllers, and of all the server's processes, ended ones too."""
        stat = Path(f"/proc/{self.server.pid}/stat").read_text().rpartition(")")[2].split()
        server_s = (int(stat[13]) + int(stat[14])) / os.sysconf("SC_CLK_TCK")
        for pid in with_descendants([self.server.pid]):
            with suppress(OSError):
                server_s += cpu_seconds(pid)
        return sum(cpu_seconds(each.pid) for each in self.controllers), server_s

    def check_rows(self, live: int, ended: int) -> None:
        counts = self.server.sql(
            self.database,
            "SELECT (SELECT count(*) FROM attempts WHERE ended_at IS NULL AND started_at > 0),"
            " (SELECT count(*) FROM tasks WHERE state = 'COMPLETED'), count(*) FROM attempts",
        )
        if counts != [(live, ended, live + ended)]:
            raise click.ClickException(f"{live} should run and {ended} have ended, not {counts}")


@dataclass
class Trainers:
    """They wait for each sandbox's ticket as libdsec does, and stop the oldest first."""

    controller: AsyncConnection
    batch: int
    live: deque[tuple[str, ...]] = field(default_factory=deque)

    async def run(self, count: int, *, replace: bool) -> None:
        turns = iter(range(count // self.batch))

        async def train() -> None:
            async with aclosing(Readiness(self.controller)) as readiness:
                for _ in turns:
                    await self._create(readiness)
                    if replace:
                        stop = api.Steering(action="stop", ids=self.live.popleft())
                        await self.controller.call(api.STEER, stop)

        async with asyncio.timeout(STEP_TIMEOUT_S):
            await asyncio.gather(*(train() for _ in range(TRAINERS)))

    async def _create(self, readiness: Readiness) -> None:
        request = api.Creation(
            specs=[InteractiveSpec(name="rollout", labels={"run": "shard"})],
            sandboxes=[api.WantedSandbox()] * self.batch,
            together=True,
        )
        tasks = [key_of(each.id) for each in await self.controller.call(api.CREATE, request)]
        for ready in [readiness.watch(task) for task in tasks]:
            if not (isinstance(info := await ready, api.SandboxInfo) and info.ticket):
                raise click.ClickException(f"a sandbox did not start: {info}")
        self.live.append(compact_ids(tasks))


@contextmanager
def running_shard() -> Iterator[Shard]:
    with ExitStack() as stack:
        server = stack.enter_context(postgres())
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="dsec-bench-"))
        primary, standby = Home(Path(folder, "primary")), Home(Path(folder, "standby"))
        shard = Shard(server, server.new_database(), [primary, standby], [])
        primary.create()
        store = f'[store]\nlocation = "{folder}/store"\n'
        primary.config.write_text(store + server.config(shard.database))

        def start(home: Home) -> None:
            bound = ["prlimit", f"--as={_MAX_ADDRESS_SPACE_BYTES}"]
            program = [sys.executable, "-m", "dsec.dsecctld.main", "--home", str(home.path)]
            shard.controllers.append(
                process := stack.enter_context(subprocess.Popen(bound + program))
            )
            stack.callback(process.kill)
            wait_until(lambda: home.socket.exists() or process.poll() is not None, "a controller")
            if process.returncode is not None:
                raise click.ClickException("a controller did not start")

        start(primary)
        make_standby(primary, standby.path, None)
        start(standby)
        yield shard


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(STEP_TIMEOUT_S):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def measure(report: Report, shard: Shard, node_count: int, live: int, batch: int) -> None:
    nodes = [SimulatedNode(f"simulated{number:03}") for number in range(1, node_count + 1)]
    replaced = max(live // 4 // batch, 1) * batch
    # The targets are for the whole shard.
    is_whole = node_count >= SHARD_NODES and live >= SHARD_SANDBOXES

    def add(name: str, unit: str, value: float, **target: float) -> None:
        label = f"{live:,} on {node_count} simulated nodes: {name}"
        report.add(label, unit, [value], **target if is_whole else {})

    async with (
        aclosing(AsyncConnection(Endpoint(shard.homes[0].url, ""))) as primary,
        aclosing(AsyncConnection(Endpoint(shard.homes[1].url, ""), retry_s=120)) as standby,
        asyncio.TaskGroup() as group,
    ):
        links = [group.create_task(n.run([home.socket for home in shard.homes])) for n in nodes]
        await until(lambda: all(node.caught_up_in for node in nodes))
        trainers = Trainers(primary, batch)
        with Stopwatch() as filling:
            await trainers.run(live, replace=False)
        add("filling, by the clock", "creations/s", live / filling.seconds)

        # The window pays for writing out its own pages, and for none of the filling's.
        await asyncio.to_thread(shard.server.sql, shard.database, "CHECKPOINT")
        before = shard.cpu_seconds()
        with Stopwatch() as turnover:
            await trainers.run(replaced, replace=True)
            await until(lambda: sum(len(node.attempts) for node in nodes) == live)
        await asyncio.to_thread(shard.server.sql, shard.database, "CHECKPOINT")
        controller_s, server_s = (b - a for a, b in zip(before, shard.cpu_seconds(), strict=True))
        rate = replaced / (controller_s + server_s)
        add("creations, and as many ends", "per CPU second", rate, at_least=MIN_PER_CPU_S)
        add("the same by the clock", "per second", replaced / turnover.seconds)
        add("controller's CPU for one of each", "µs", 1e6 * controller_s / replaced)
        add("PostgreSQL's CPU for one of each", "µs", 1e6 * server_s / replaced)
        peak_mb = peak_memory_bytes(shard.controllers[0].pid) / 1e6
        add("controller's peak memory", "MB", peak_mb, at_most=MAX_CONTROLLER_MB)

        epoch, standby_s = nodes[0].caught_up_in, cpu_seconds(shard.controllers[1].pid)
        with Stopwatch() as catching_up:
            with Stopwatch() as takeover:
                shard.controllers[0].kill()
                await standby.call(api.QOS, api.Nothing())
            await until(lambda: all(node.caught_up_in > epoch for node in nodes))
        add("from a kill until the standby serves", "s", takeover.seconds, at_most=MAX_TAKEOVER_S)
        add("until it has heard every node", "s", catching_up.seconds)
        add("its CPU until then", "s", cpu_seconds(shard.controllers[1].pid) - standby_s)
        peak_mb = peak_memory_bytes(shard.controllers[1].pid) / 1e6
        add("its peak memory", "MB", peak_mb, at_most=MAX_CONTROLLER_MB)

        await _check_nothing_lost(standby, nodes, live, live + replaced)
        await asyncio.to_thread(shard.check_rows, live, replaced)
        for task in links:
            task.cancel()


async def _check_nothing_lost(
    controller: AsyncConnection, nodes: list[SimulatedNode], live: int, created: int
) -> None:
    known = sum(node.task_count for node in await controller.call(api.NODES, api.Nothing()))
    held, started = sum(len(n.attempts) for n in nodes), sum(n.start_count for n in nodes)
    waiting = await controller.call(api.SANDBOXES, api.SandboxQuery(states=(State.PENDING,)))
    if (known, held, started, waiting.sandboxes) != (live, live, created, []):
        raise click.ClickException(
            f"of {live} sandboxes the standby knows {known} and the nodes hold {held};"
            f" {started} started for {created} creations"
        )


@click.command(context_settings={"show_default": True})
@click.option("--nodes", type=click.IntRange(1, 1000), default=SHARD_NODES, help="Simulated.")
@click.option(
    "--sandboxes", type=click.IntRange(1, 1_000_000), default=SHARD_SANDBOXES, help="Live at once."
)
@click.option("--batch", type=click.IntRange(1, 32_768), default=500, help="Of one request.")
@click.option("--tenth/--no-tenth", default=True, help="Whether to measure a tenth of it first.")
def benchmark(nodes: int, sandboxes: int, batch: int, tenth: bool) -> Report:
    """A controller, its standby and PostgreSQL, under 160 simulated nodes."""
    if sandboxes > 10_000 * nodes:
        raise click.BadParameter("a node holds 10,000 at most", param_hint="--sandboxes")
    report, load = Report(), os.getloadavg()[0]
    for part in (10, 1) if tenth else (1,):
        live = max(sandboxes // part // batch, 1) * batch
        with running_shard() as shard:
            uvloop.run(measure(report, shard, -(-nodes // part), live, batch))
    report.notes += [
        "The nodes are SIMULATED: they speak the real link, by Unix socket, and run no sandbox.",
        f"{TRAINERS} trainers each create {batch:,} sandboxes, wait for every ticket, and stop the"
        f" {batch:,} oldest, until a quarter has been replaced.",
        "Figures by the clock include the CPU that nodes and trainers take from the same machine."
        f" Its load was {load:.1f} at the start, and {os.getloadavg()[0]:.1f} at the end.",
    ]
    return report
