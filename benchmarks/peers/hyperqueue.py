"""No-op tasks under HyperQueue, with no isolation, journal or output. `enclosure` runs this."""

import sys
from pathlib import Path

from hyperqueue import Job
from hyperqueue.cluster import LocalCluster, WorkerConfig

from benchmarks.harness.timing import CPU_COUNT, Stopwatch
from benchmarks.peers.xargs import NO_OP


def sweep(cluster: LocalCluster, folder: Path, task_count: int) -> float:
    client, job = cluster.client(), Job(default_workdir=folder)
    for _ in range(task_count):
        job.program(NO_OP, stdout=None, stderr=None)
    with Stopwatch() as watch:
        client.wait_for_jobs([client.submit(job)], raise_on_error=True)
    return watch.seconds


def main(folder: Path, task_count: int) -> None:
    with LocalCluster(str(folder), WorkerConfig(cores=CPU_COUNT)) as cluster:
        sweep(cluster, folder, CPU_COUNT)  # The worker has joined once this is done.
        print(sweep(cluster, folder, task_count))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
