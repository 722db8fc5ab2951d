"""No-op tasks under HyperQueue, with no isolation, journal or output. `enclosure` runs this."""

import sys
import time
from pathlib import Path

from hyperqueue import Job
from hyperqueue.cluster import LocalCluster, WorkerConfig

from benchmarks.harness.timing import CPU_COUNT
from benchmarks.peers.xargs import NO_OP


def sweep(cluster: LocalCluster, folder: Path, task_count: int) -> float:
    """Until a task that follows all the others has run: the client polls only once a second."""
    client, job, done = cluster.client(), Job(default_workdir=folder), folder / "done"
    tasks = [job.program(NO_OP, stdout=None, stderr=None) for _ in range(task_count)]
    job.program(["touch", str(done)], deps=tasks, stdout=None, stderr=None)
    started_s = time.time()
    client.wait_for_jobs([client.submit(job)], raise_on_error=True)
    return done.stat().st_mtime - started_s


def main(folder: Path, task_count: int) -> None:
    with LocalCluster(str(folder), WorkerConfig(cores=CPU_COUNT)) as cluster:
        sweep(cluster, folder, CPU_COUNT)  # The worker has joined once this is done.
        print(sweep(cluster, folder, task_count))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
