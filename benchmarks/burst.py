"""A burst of tasks over cold images: on demand, from a folder and from S3, and pulled whole."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.cold_start import drop_pages
from benchmarks.harness.cluster import Cluster
from benchmarks.harness.host import written_bytes
from benchmarks.harness.real_images import TASK, Image, plan_images, total_bytes
from benchmarks.harness.report import Report, ratios
from benchmarks.harness.s3 import BUCKET, Server
from benchmarks.harness.seaweedfs import seaweedfs
from benchmarks.harness.timing import CPU_COUNT, Stopwatch, interleave
from benchmarks.peers import skopeo
from dsec.store.keys import CHUNKS, LAYERS, OWNERS, TRACES
from dsec.store.opening import open_store
from dsec.store.threads import in_threads
from dsec.units import MIB, format_size

_TASKS_PER_IMAGE = 3
_PEER, _FOLDER, _S3 = "skopeo and tar", "on demand from a folder", "on demand from S3"
_LOCAL = "everything local"


class Shape(NamedTuple):
    image_count: int
    image_bytes: int
    by_folder: bool
    concurrency: int


def measure(cluster: Cluster, report: Report, shape: Shape, rounds: int) -> None:
    images = plan_images(shape.image_count, shape.image_bytes, shape.by_folder)
    with (
        skopeo.registry(cluster.workdir / "registry") as address,
        seaweedfs(cluster.workdir / "seaweedfs") as server,
    ):
        burst = _Burst(cluster, server, address, shape)
        burst.prepare(images)
        contenders: dict[str, Callable[[], float]] = {
            _PEER: burst.pulled_whole,
            _FOLDER: partial(burst.on_demand, _FOLDER),
            _S3: partial(burst.on_demand, _S3),
        }
        seconds = interleave(contenders, rounds) | {_LOCAL: burst.local_s}
        cluster.run("dsec", "down", "--force")

    written = burst.written_mib
    for name, samples in seconds.items():
        report.add(f"Burst: {name}", "s", samples)
    for name in (_FOLDER, _S3, _LOCAL):
        sooner, target = ratios(seconds[_PEER], seconds[name]), None if name == _LOCAL else 3
        report.add(f"Sooner than {_PEER}: {name}", "times", sooner, at_least=target)
    for name, samples in written.items():
        report.add(f"Written: {name}", "MiB", samples)
    for name in (_FOLDER, _S3) if all(written[_PEER]) else ():
        fewer = (100 * (1 - share) for share in ratios(written[name], written[_PEER]))
        report.add(f"Fewer bytes written: {name}", "%", fewer, at_least=80)
    report.notes.append(_describe(images, shape))


class _Burst:
    def __init__(self, cluster: Cluster, server: Server, address: str, shape: Shape) -> None:
        self._cluster, self._server, self._concurrency = cluster, server, shape.concurrency
        self._references = [f"{address}/image{number}" for number in range(shape.image_count)]
        # Each image's tasks are far apart, so that none waits for another's pull.
        self._tasks = self._references * _TASKS_PER_IMAGE
        self._configs = {_FOLDER: "", _S3: server.config(f"s3://{BUCKET}/store")}
        self.written_mib: dict[str, list[float]] = defaultdict(list)
        self.local_s: list[float] = []

    def prepare(self, images: list[Image]) -> None:
        cluster = self._cluster

        def publish(number: int) -> None:
            reference, layer = self._references[number], cluster.workdir / f"{number}.tar.gz"
            images[number].write(layer)
            skopeo.push(layer, reference)
            layer.unlink()
            cluster.run("dimage", "import", f"docker://{reference}", reference)

        click.echo(f"making and importing {len(images)} images", err=True)
        with ThreadPoolExecutor(CPU_COUNT) as pool:
            list(pool.map(publish, range(len(images))))
        rows = "".join(json.dumps({"image": reference}) + "\n" for reference in self._tasks)
        (cluster.workdir / "tasks.jsonl").write_text(rows)

        click.echo("copying the store to S3", err=True)
        folder = open_store(cluster.home)
        self._stop_and_use(_S3)
        (s3 := open_store(cluster.home)).mark()
        keys = [each.key for area in (OWNERS, CHUNKS, LAYERS) for each in folder.scan(area)]
        list(in_threads(lambda key: s3.publish(key, folder.read(key)), keys, s3.concurrency))

    def pulled_whole(self) -> float:
        self._cluster.run("dsec", "down", "--force")
        pulled = self._cluster.workdir / "pulled"
        work = partial(skopeo.burst, self._tasks, TASK, pulled, self._concurrency)
        seconds = self._cold(_PEER, self._cluster.workdir / "registry", work)
        shutil.rmtree(pulled)
        return seconds

    def on_demand(self, name: str) -> float:
        cluster = self._cluster
        self._stop_and_use(name)
        shutil.rmtree(cluster.home.node("node1").layer_server, ignore_errors=True)
        store = open_store(cluster.home)
        store.delete(*(listed.key for listed in store.scan(TRACES)))
        cluster.run("dsec", "up", "--cpus", str(self._concurrency))
        jobs: list[str] = []
        source = self._server.data if name == _S3 else cluster.home.store
        seconds = self._cold(name, source, lambda: jobs.append(self._run_job()))
        if name == _FOLDER:
            with Stopwatch() as watch:
                jobs.append(self._run_job())
            self.local_s.append(watch.seconds)
        for job in jobs:
            cluster.check_completed(job, len(self._tasks))
        return seconds

    def _run_job(self) -> str:
        array = f"--array=0-{len(self._tasks) - 1}%{self._concurrency}"
        stack = ("--manifest=tasks.jsonl", "--image={image}", "--chdir=/", "--mem=256M")
        job = self._cluster.submit(array, *stack, "--wrap", TASK)
        self._cluster.wait_for_job(job)
        return job

    def _cold(self, name: str, source: Path, work: Callable[[], None]) -> float:
        os.sync()
        drop_pages(source)
        before_bytes = written_bytes()
        with Stopwatch() as watch:
            work()
        os.sync()
        self.written_mib[name].append((written_bytes() - before_bytes) / MIB)
        return watch.seconds

    def _stop_and_use(self, name: str) -> None:
        self._cluster.run("dsec", "down", "--force")
        self._cluster.home.config.write_text(self._configs[name])


def _describe(images: list[Image], shape: Shape) -> str:
    size_bytes = sum(total_bytes(image.files) for image in images)
    share = sum(total_bytes(image.read) for image in images) / size_bytes
    return (
        f"The burst is {_TASKS_PER_IMAGE} tasks on each of {len(images)} images,"
        f" {shape.concurrency} at a time. An image is {format_size(size_bytes // len(images))} of"
        f" this machine's files, {sum(len(image.files) for image in images) // len(images):,} on"
        f" average, and no other has them. Its tasks read and check the same {share:.1%}:"
        f" {'folders' if shape.by_folder else 'single files'}, picked at random. The node has no"
        " cache and no trace, and no server's files are in the page cache. S3 is SeaweedFS; it and"
        " the registry are on loopback, and share the CPUs. The peer starts no sandbox. Everything"
        " local is the same job again. Bytes written are the whole machine's."
    )
