"""What unread data costs a cold start, and what a warm read costs beside a local folder's."""

import os
import shutil
import sysconfig
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.harness import sandboxes
from benchmarks.harness.cluster import Cluster
from benchmarks.harness.report import Report, ratios
from benchmarks.harness.sandboxes import ARGS, expect
from benchmarks.harness.timing import STEP_TIMEOUT_S, Stopwatch, run
from benchmarks.harness.usage import tree_bytes
from benchmarks.layers import in_turns
from dsec.units import MIB, format_size
from libdsec import DSecClient

_FILE_BYTES = 20 * MIB
_READ_ALL = "find . -type f -print0 | xargs -0 cat >/dev/null"


def pack_unread(cluster: Cluster, name: str, size_bytes: int) -> None:
    """Each block is its own, so that no two chunks are equal, but they compress to little."""
    (folder := cluster.workdir / name).mkdir()
    for number in range(size_bytes // _FILE_BYTES):
        blocks = (os.urandom(16).ljust(4096) for _ in range(_FILE_BYTES // 4096))
        (folder / str(number)).write_bytes(b"".join(blocks))
    cluster.run("dimage", "pack", folder, name, "--at=/unread")
    shutil.rmtree(folder)


def drop_pages(*folders: Path) -> None:
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def cold_starts(cluster: Cluster, report: Report, size_bytes: int, rounds: int) -> None:
    sizes = {"large": size_bytes, "small": size_bytes // 10}
    for name, size in sizes.items():
        pack_unread(cluster, name, size)
    cluster.run(
        "dimage",
        "import",
        run([Path(__file__).parents[1] / "scripts/debian-root"]).strip(),
        "debian",
    )
    cache, listed_mib = cluster.home.node("node1").layer_server, defaultdict(list)

    async def sample_ms(name: str) -> float:
        cluster.run("dsec", "down", "--force")
        for folder in (cache, cluster.home.store / "traces"):
            shutil.rmtree(folder, ignore_errors=True)
        cluster.run("dsec", "up")
        os.sync()
        drop_pages(cluster.home.store)
        args = replace(ARGS, container_image="debian", toolkits=[f"{name}:latest"])
        async with sandboxes.bounded_client(cluster, STEP_TIMEOUT_S) as client:
            await expect(await sandboxes.create(client), "true")
            with Stopwatch() as watch:
                await expect(sandbox := await client.run_container(args), "echo ready", "ready\n")
            # Once without the tree, for the data of `find` itself.
            await expect(sandbox, "find /dev/null -ls >/dev/null")
            before_bytes = tree_bytes(cache)
            await expect(sandbox, "find / -xdev -ls >/dev/null")
            listed_mib[name].append((tree_bytes(cache) - before_bytes) / MIB)
        return 1000 * watch.seconds

    samples = await in_turns({name: partial(sample_ms, name) for name in sizes}, rounds)
    for name, size in sizes.items():
        report.add(f"Cold first output, with {format_size(size)} unread", "ms", samples[name])
    report.add("The first over the second", "times", ratios(*samples.values()), at_most=1.2)
    report.add("Fetched by listing the whole tree", "MiB", listed_mib["large"], at_most=0)
    report.notes.append(
        "A cold start is of Debian's minimal system under a layer of unread data, on a node that"
        " has just started with no cache and no trace, from a folder that is not in the page cache."
    )


async def warm_reads(client: DSecClient, cluster: Cluster, report: Report, rounds: int) -> None:
    files = cluster.workdir / "files"
    shutil.copytree(sysconfig.get_path("purelib"), files, symlinks=True)
    cluster.run("dimage", "pack", files, "files", "--at=/layer")
    flags = ["--image=host", "--toolkit=files:latest", f"--bind={files}:/local", "--mem=4G"]
    sandbox = await client.attach(cluster.submit(*flags, "--time=10", "--wrap=sleep 600"))
    await expect(sandbox, f"cd /layer && {_READ_ALL}")
    os.sync()
    forget = (
        "import os, sys\nfor top, _, names in os.walk(sys.argv[1]):\n for name in names:\n"
        "  fd = os.open(f'{top}/{name}', 0); os.posix_fadvise(fd, 0, 0, 4); os.close(fd)"
    )

    async def sample_ms(folder: str, from_disk: bool) -> float:
        if from_disk:
            await expect(sandbox, f'python3 -c "{forget}" {folder}')
            drop_pages(cluster.home.node("node1").layer_server)
        with Stopwatch() as watch:
            await expect(sandbox, f"cd {folder} && {_READ_ALL}")
        return 1000 * watch.seconds

    # In this order, so that both have come into the page cache by being read. Files that were just
    # written lie there in larger folios.
    for source, from_disk in (("the node's disk", True), ("the page cache", False)):
        contenders = {
            "a layer": partial(sample_ms, "/layer", from_disk),
            "a local folder": partial(sample_ms, "/local", from_disk),
        }
        samples = await in_turns(contenders, rounds)
        for name, milliseconds in samples.items():
            report.add(f"Reading {name} from {source}", "ms", milliseconds)
        name = f"From {source}: the first over the second"
        report.add(name, "times", ratios(*samples.values()), at_most=1.1)
    report.notes.append(
        f"A warm read is of every file of this Python's packages, {format_size(tree_bytes(files))}."
        " The local folder is bound into the same sandbox."
    )
