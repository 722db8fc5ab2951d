"""Paces the rounds and the restarts, writes a sample after each round, and clears up."""

import asyncio
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from random import Random

import click
import msgspec

from benchmarks.harness import sandboxes
from benchmarks.harness.cluster import Cluster, private_cluster
from benchmarks.harness.report import Report
from benchmarks.harness.scratch import disk_folder
from benchmarks.harness.timing import STEP_TIMEOUT_S
from benchmarks.soak.gauges import read_gauges
from benchmarks.soak.interactive import RESIDENT
from benchmarks.soak.restarts import KILLS, NODE, RESTARTS, Restart
from benchmarks.soak.rounds import Rounds
from benchmarks.soak.tally import Tally
from benchmarks.soak.verdict import Sample, judge
from dsec import api
from dsec.qos.cgroups import noted_tops
from libdsec.transport.asynchronous import AsyncConnection
from libdsec.transport.endpoint import find_endpoint
from tests.support.leftovers import leftovers

# The caches are small enough to fill in the first half, so that their bounds are what is tried.
# A node that restarts slowly is not lost, since its tasks would then rightly run twice.
CONFIG = f"""{sandboxes.ROOMY_CONFIG}
mounted_layers = 8
layer_cache_bytes = "4M"
[controller]
node_timeout_s = {STEP_TIMEOUT_S}
[retention]
history_s = {STEP_TIMEOUT_S}
"""
# Restarts end after this share of the run, so that new daemons have warmed up by the half.
_RESTLESS_SHARE = 1 / 3
# Pieces begin in this share of a round. The rest is for them to end, and for the spare to go.
_SPREAD_SHARE = 0.5
# Several times what all of its processes need.
_MAX_MEMORY_MB = 2000
_SAMPLES = "samples.jsonl"


@dataclass(frozen=True, kw_only=True)
class Pace:
    duration_s: float
    round_s: float
    load: int
    restart_every: int
    seed: int


def _in_turn(seed: int) -> Iterator[Restart]:
    """Every kind comes once before any comes again."""
    random = Random(seed)
    while True:
        yield from random.sample(RESTARTS, len(RESTARTS))


async def _run_rounds(
    cluster: Cluster, rounds: Rounds, tally: Tally, pace: Pace, out: Path
) -> None:
    began, turns, restart_count = time.monotonic(), _in_turn(pace.seed), 0
    for number in count():
        at_s = time.monotonic() - began
        # The first round has no restart, so that its sample shows what later ones leave.
        is_closing = number > 0 and at_s >= pace.duration_s
        is_due = number % pace.restart_every == 0 and at_s < _RESTLESS_SHARE * pace.duration_s
        restarts = KILLS if is_closing else [next(turns)] if number and is_due else []
        await rounds.work(number, _SPREAD_SHARE * pace.round_s, restarts)
        await rounds.rest()
        restart_count += len(restarts)
        sample = Sample(
            at_s=time.monotonic() - began,
            gauges=read_gauges(cluster.home),
            restarts=restart_count,
            checked=dict(tally.checked),
            faults=dict(tally.faults),
            is_closing=is_closing,
        )
        _record(out, sample, restarts)
        if is_closing:
            return
        await asyncio.sleep(began + at_s + pace.round_s - time.monotonic())


def _record(out: Path, sample: Sample, restarts: list[Restart]) -> None:
    with (out / _SAMPLES).open("ab") as file:
        file.write(msgspec.json.encode(sample) + b"\n")
    memory_mb = sum(mb for name, mb in sample.gauges.items() if name.startswith("memory: "))
    click.echo(
        f"{sample.at_s / 60:5.1f} min: {sum(sample.checked.values()):,} checked,"
        f" {sum(sample.faults.values()):,} faults, {memory_mb:.1f} MB"
        + "".join(f"; restarted {each}" for each in restarts),
        err=True,
    )
    if memory_mb > _MAX_MEMORY_MB:
        raise click.ClickException(f"its processes hold over {_MAX_MEMORY_MB} MB")


async def _soak(cluster: Cluster, pace: Pace, out: Path) -> None:
    def complain(text: str) -> None:
        click.echo(text, err=True)
        with (out / "faults.txt").open("a") as file:
            print(time.strftime("%F %T"), text, file=file)

    # The last round to begin in time, and the closing one, may each take its whole patience.
    bounded = sandboxes.bounded_client(cluster, pace.duration_s + 3 * STEP_TIMEOUT_S)
    controller = AsyncConnection(find_endpoint(cluster.home.url, None))
    async with bounded as client, aclosing(controller):
        await controller.call(api.HEALTH, api.HealthQuery())
        tally = Tally(complain)
        rounds = Rounds(cluster, client, controller, tally, pace.seed)
        await rounds.prepare(pace.load)
        await _run_rounds(cluster, rounds, tally, pace, out)
        await client.stop(name=RESIDENT)
        await asyncio.to_thread(cluster.wait_for_no_sandbox)


def _measure(pace: Pace, out: Path) -> Report:
    with private_cluster(CONFIG) as cluster:
        try:
            asyncio.run(_soak(cluster, pace, out))
            tops = noted_tops(cluster.home.node(NODE).cgroups)
            cluster.run("dsec", "down")
            left = leftovers(cluster.home, tops)
        finally:
            shutil.copytree(cluster.home.logs, out / "logs", dirs_exist_ok=True)
    report = _judge_saved(out)
    report.add("Left after dsec down", "", [len(left)], at_most=0)
    report.notes += [f"Left: {line}" for line in left]
    return report


def _judge_saved(out: Path) -> Report:
    try:
        samples = msgspec.json.Decoder(Sample).decode_lines((out / _SAMPLES).read_bytes())
    except (OSError, msgspec.DecodeError) as error:
        raise click.ClickException(f"{out} has no samples to judge: {error}") from None
    report = judge(samples)
    logs = [path.read_text(errors="replace") for path in out.glob("logs/*")]
    errors = [len(re.findall(r"^(\S+ \S+ (ERROR|CRITICAL) |Traceback)", log, re.M)) for log in logs]
    report.add("Errors in the daemons' logs", "lines", [sum(errors)] if logs else [], at_most=0)
    if not samples[-1].is_closing:
        report.notes.append("The run did not reach its end.")
    report.notes.append(f"The samples, any faults and the daemons' logs are in {out}.")
    return report


@click.command(context_settings={"show_default": True})
@click.option("--minutes", type=click.FloatRange(0, 1440), default=60, help="How long it runs.")
@click.option(
    "--round-s",
    type=click.FloatRange(0, 120),
    default=20,
    help="A round begins this often, or when the last has come to rest.",
)
@click.option(
    "--load", type=click.IntRange(1, 16), default=3, help="Pieces of each kind in a round."
)
@click.option(
    "--restart-every",
    type=click.IntRange(1),
    default=2,
    help="Rounds from one restart to the next, in the first third of the run.",
)
@click.option("--seed", default=1, help="Decides the work, and the moments of the restarts.")
@click.option(
    "--out",
    type=click.Path(file_okay=False),
    help="The folder for samples and logs.  [default: a new one in /var/tmp]",
)
@click.option("--judge", "only_judge", is_flag=True, help="Run nothing; report on what --out has.")
def benchmark(
    *,
    minutes: float,
    round_s: float,
    load: int,
    restart_every: int,
    seed: int,
    out: str | None,
    only_judge: bool,
) -> Report:
    """An hour of mixed load with restarts: no result is lost, and nothing grows."""
    if only_judge:
        if out is None:
            raise click.ClickException("--judge needs the --out folder of an earlier run")
        return _judge_saved(Path(out))
    folder = Path(out or tempfile.mkdtemp(prefix="dsec-soak-", dir=disk_folder()))
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / _SAMPLES).exists():
        raise click.ClickException(f"{folder} has the samples of an earlier run; name another")
    click.echo(f"If it is cut short: scripts/bench soak --judge --out {folder}", err=True)
    pace = Pace(
        duration_s=60 * minutes, round_s=round_s, load=load, restart_every=restart_every, seed=seed
    )
    return _measure(pace, folder)
