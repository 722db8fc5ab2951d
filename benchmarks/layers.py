"""What layers save: a burst on a workspace, a stack's start, a new toolkit, a snapshot, a fork."""

import asyncio
import json
import os
import shutil
import statistics
import sysconfig
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import click

from benchmarks.harness import sandboxes
from benchmarks.harness.cluster import Cluster, private_cluster
from benchmarks.harness.report import Report, ratios
from benchmarks.harness.sandboxes import ARGS, expect
from benchmarks.harness.timing import STEP_TIMEOUT_S, Stopwatch, run
from benchmarks.harness.usage import tree_bytes
from dsec.units import MIB, format_size
from libdsec import DSecClient, DSecContainerRunArgs, Sandbox

_Sample = TypeVar("_Sample")

ROOT = Path(__file__).parent.parent
# The project is DSec itself. These are its largest dependencies, with their own.
SOURCES = ("commands", "dsecctld", "dsecslurmd", "libdsec", "scheduler", "tests", "docs")
DEPENDENCIES = """
    aiohappyeyeballs aiohttp aiosignal alembic annotated_types attr click frozenlist h11 idna mako
    markupsafe msgspec multidict propcache pydantic pydantic_core sqlalchemy sqlmodel tabulate tqdm
    uvloop yarl
"""
# Each task reads a part of the workspace, as one that runs a few tests does.
WORK = "cat /workspace/libdsec/*.py /workspace/packages/click/*.py | cksum"
CHANGES = "mkdir /changes && head -c 1000000 /dev/urandom | split -b 10000 - /changes/"
FORKS = 64


async def in_turns(
    contenders: Mapping[str, Callable[[], Awaitable[_Sample]]], rounds: int
) -> dict[str, list[_Sample]]:
    """Each one's samples. The order turns with each round, and a first round warms up."""
    samples = defaultdict(list)
    for number in range(rounds + 1):
        for name in reversed(list(contenders)) if number % 2 else contenders:
            samples[name].append(await contenders[name]())
    return {name: samples[name][1:] for name in contenders}


class Bench:
    def __init__(self, client: DSecClient, cluster: Cluster, report: Report, rounds: int) -> None:
        self.client, self.cluster, self.report, self.rounds = client, cluster, report, rounds
        self.project = cluster.workdir / "project"
        self.tools = cluster.workdir / "tools"
        self.stack = replace(ARGS, container_image="debian", workspace="project:latest")
        self.stack.toolkits = ["tools:latest"]

    def prepare(self) -> None:
        packages = Path(sysconfig.get_path("purelib"))
        for name in SOURCES:
            shutil.copytree(ROOT / name, self.project / name)
        for name in DEPENDENCIES.split():
            if (packages / name).is_dir():
                shutil.copytree(packages / name, self.project / "packages" / name)
        shutil.copytree(packages / "tqdm", self.tools / "opt/tools/tqdm")
        debian = run([ROOT / "scripts/debian-root"]).strip()
        for what, arguments in {
            "Import of Debian's minimal system": ("import", debian, "debian"),
            "Packing the workspace, once": ("pack", self.project, "project", "--at=/workspace"),
            "Packing the toolkit, once": ("pack", self.tools, "tools"),
        }.items():
            with Stopwatch() as watch:
                self.cluster.run("dimage", *arguments)
            self.report.add(what, "s", [watch.seconds])
        files = [path for path in self.project.rglob("*") if path.is_file()]
        self.report.notes.append(
            f"The workspace is DSec's source with its dependencies: {len(files):,} files,"
            f" {format_size(tree_bytes(self.project))}."
        )

    async def create(self, args: DSecContainerRunArgs) -> Sandbox:
        return await self.client.run_container(args, timeout=STEP_TIMEOUT_S)

    async def clear(self) -> None:
        await sandboxes.stop_all(self.client, self.cluster)

    async def burst(self, count: int) -> None:
        archive = self.tools.with_name("archive")
        archive.mkdir()
        run(["tar", "czf", archive / "project.tar.gz", "-C", self.project, "."])
        # On a layer too, so that no sandbox pays for getting the archive.
        self.cluster.run("dimage", "pack", archive, "tarball", "--at=/archive")
        answer = run(
            ["sh", "-c", WORK.replace("/workspace", ".")],
            cwd=self.project,
            env=os.environ | {"LC_ALL": "C"},
        )
        unpack = (
            "mkdir -p /workspace && tar xzf /archive/project.tar.gz --no-same-owner -C /workspace"
        )

        async def sample(args: DSecContainerRunArgs, script: str) -> tuple[float, float]:
            async def task() -> None:
                await expect(await self.create(args), f"export LC_ALL=C; {script}", answer)

            with Stopwatch() as watch:
                await asyncio.gather(*(task() for _ in range(count)))
            written_bytes = tree_bytes(self.cluster.home.node("node1").sandboxes)
            await self.clear()
            return watch.seconds, written_bytes / MIB

        base = replace(ARGS, container_image="debian")
        samples = await in_turns(
            {
                "on a layer": partial(sample, replace(base, workspace="project:latest"), WORK),
                "unpacking a tar.gz": partial(
                    sample, replace(base, toolkits=["tarball:latest"]), f"{unpack} && {WORK}"
                ),
            },
            self.rounds,
        )
        # As if each burst were the layer's first: once in the store, and once on the node.
        layer = json.loads(self.cluster.run("dimage", "show", "project", "--json"))
        once_mib = (layer["size_bytes"] + layer["stored_bytes"]) / MIB
        samples["on a layer"] = [(s, mib + once_mib) for s, mib in samples["on a layer"]]
        for at, (what, unit, target) in enumerate([("time", "s", 5), ("bytes written", "MiB", 10)]):
            ours, theirs = ([sample[at] for sample in each] for each in samples.values())
            for name, figures in zip(samples, (ours, theirs), strict=True):
                self.report.add(f"Burst of {count:,} {name}: {what}", unit, figures)
            name = f"Unpacking's {what} over the layer's"
            self.report.add(name, "times", ratios(theirs, ours), at_least=target)
        self.report.notes.append(
            "A burst lasts until every sandbox has read some of its workspace. Its bytes are what"
            " the sandboxes' folders hold by then, and for the layer also its copies in the store"
            " and on the node. Neither packing the layer nor making the tar.gz is timed with it."
        )

    async def start(self, count: int) -> None:
        async def first_output_ms(args: DSecContainerRunArgs) -> float:
            seconds = []
            for _ in range(count):
                with Stopwatch() as watch:
                    await expect(await self.create(args), "echo ready", "ready\n")
                seconds.append(watch.seconds)
                await self.clear()
            return 1000 * statistics.median(seconds)

        await self.compare(
            "First output",
            {
                "image, workspace and toolkit": partial(first_output_ms, self.stack),
                "the host image": partial(first_output_ms, ARGS),
            },
            at_most=1.25,
        )

    async def new_toolkit(self) -> None:
        args = replace(self.stack, workspace=self.project, toolkits=[self.tools])

        async def use(version: int) -> tuple[int, float]:
            (self.tools / "opt/tools/version").write_text(str(version))
            before = set(self.cluster.home.store.glob("layers/*/*"))
            with Stopwatch() as watch:
                await expect(await self.create(args), "cat /opt/tools/version", str(version))
            await self.clear()
            return len(set(self.cluster.home.store.glob("layers/*/*")) - before), watch.seconds

        built, seconds = zip(*[await use(n) for n in range(self.rounds + 1)][1:], strict=True)
        self.report.add("New toolkit version: layers built", "layers", built, at_most=1)
        self.report.add("New toolkit version: from the edit to first output", "s", seconds)

    async def pack(self) -> None:
        async def sample_ms(args: DSecContainerRunArgs, by_tar: bool) -> float:
            sandbox = await self.create(args)
            await expect(sandbox, CHANGES)
            with Stopwatch() as watch:
                if by_tar:
                    await expect(sandbox, "tar czf /tmp/changes.tar.gz -C / changes")
                    await self.create(args)
                else:
                    await sandbox.pack_diff("packed")
            if not by_tar:
                restored = await self.create(replace(ARGS, container_image="packed"))
                await expect(restored, "cat /changes/* | wc -c", "1000000\n")
            await self.clear()
            return 1000 * watch.seconds

        small, large = replace(ARGS, container_image="small"), self.stack
        self.cluster.run("dimage", "import", self.small_root(), "small")
        for size, args in (("a small image", small), ("Debian with the workspace", large)):
            contenders = {
                "pack_diff": partial(sample_ms, args, False),
                "tar czf and one creation": partial(sample_ms, args, True),
            }
            await self.compare(f"1 MB of changes on {size}", contenders, at_most=1)

    def small_root(self) -> Path:
        """A tarball of just the host's programs that the changes take, with their libraries."""
        names = ("sh", "cat", "gzip", "head", "mkdir", "split", "tar", "wc")
        programs = [f"/bin/{name}" for name in names]
        words = run(["ldd", *programs]).split()
        libraries = {word for word in words if word.startswith("/") and not word.endswith(":")}
        root = self.tools.with_name("small")
        for path in (*programs, *libraries):
            (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, root / path[1:])
        (root / "tmp").mkdir()
        run(
            [
                "tar",
                "cf",
                tarball := root.with_suffix(".tar"),
                "--owner=0",
                "--group=0",
                "-C",
                root,
                ".",
            ]
        )
        return tarball

    async def fork(self) -> None:
        async def by_hand(sandbox: Sandbox) -> list[Sandbox]:
            snapshot = await sandbox.pack_diff("packed", keep_all=True)
            args = replace(ARGS, container_image=snapshot.name)
            return [each async for each in self.client.run_containers(args, FORKS)]

        async def sample_ms(copy: Callable[[Sandbox], Awaitable[list[Sandbox]]]) -> float:
            sandbox = await self.create(self.stack)
            await expect(sandbox, CHANGES)
            with Stopwatch() as watch:
                copies = await copy(sandbox)
            await expect(copies[FORKS - 1], "cat /changes/* | wc -c", "1000000\n")
            await self.clear()
            return 1000 * watch.seconds

        contenders = {
            f"fork({FORKS})": partial(sample_ms, lambda sandbox: sandbox.fork(FORKS)),
            f"a snapshot and {FORKS} creations": partial(sample_ms, by_hand),
        }
        await self.compare("Copies", contenders, at_most=1.1)
        self.report.notes.append("A fork should cost the same as its parts; 1.1 allows for noise.")

    async def compare(
        self, topic: str, contenders: Mapping[str, Callable[[], Awaitable[float]]], at_most: float
    ) -> None:
        """The first against the second, in milliseconds."""
        samples = await in_turns(contenders, self.rounds)
        for name, milliseconds in samples.items():
            self.report.add(f"{topic}: {name}", "ms", milliseconds)
        name = f"{topic}: the first over the second"
        self.report.add(name, "times", ratios(*samples.values()), at_most=at_most)


PARTS = ("burst", "start", "toolkit", "pack", "fork")


@click.command(context_settings={"show_default": True})
@click.option("--burst", type=click.IntRange(1, 200), default=32, help="Sandboxes in a burst.")
@click.option("--samples", type=click.IntRange(1, 10_000), default=50, help="Starts in a round.")
@click.option("--rounds", type=click.IntRange(1, 100), default=5, help="Samples of each figure.")
@click.option("--only", type=click.Choice(PARTS), help="Measure just this.")
def benchmark(burst: int, samples: int, rounds: int, only: str | None) -> Report:
    """Workspaces, toolkits, snapshots and forks as layers, beside tar."""
    report = Report()

    async def measure(cluster: Cluster) -> None:
        async with sandboxes.bounded_client(cluster, 3 * STEP_TIMEOUT_S) as client:
            bench = Bench(client, cluster, report, rounds)
            await asyncio.to_thread(bench.prepare)
            parts: list[Callable[[], Awaitable[None]]] = [
                partial(bench.burst, burst),
                partial(bench.start, samples),
                bench.new_toolkit,
                bench.pack,
                bench.fork,
            ]
            for name, part in zip(PARTS, parts, strict=True):
                if only in (None, name):
                    click.echo(f"measuring {name}", err=True)
                    await part()

    with private_cluster(sandboxes.ROOMY_CONFIG) as cluster:
        asyncio.run(measure(cluster))
    report.notes.append(sandboxes.ROOMY_NOTE)
    return report
