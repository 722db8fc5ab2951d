"""Refuses an update after which a job would wait for itself. A new job never does."""

from bisect import bisect_left
from collections.abc import Iterator

from dsec.errors import InvalidRequest
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.model import Job
from dsec.scheduler.namesakes import Name, name_of


def check(cluster: Cluster, job: Job, wanted: Job) -> None:
    """As in Slurm, it counts even if another dependency of an any-of could be met."""
    new_name = job.user, job.project, wanted.name
    # For each name, how many of its oldest jobs have been reached.
    reached: dict[Name, int] = {}

    def awaited_by(waiter: Job) -> Iterator[int]:
        terms, name = (wanted, new_name) if waiter is job else (waiter, name_of(waiter))
        for dependency in terms.dependencies.on:
            if dependency.kind != "singleton":
                yield dependency.job_id
                continue
            if name == new_name and job.id < waiter.id:
                yield job.id
            ids = cluster.watches.namesakes.ids.get(name, [])
            start, end = reached.get(name, 0), bisect_left(ids, waiter.id)
            reached[name] = max(start, end)
            yield from (other for other in ids[start:end] if other != job.id)

    seen: set[int] = set()
    stack = [job]
    while stack:
        waiter = stack.pop()
        for job_id in awaited_by(waiter):
            if job_id == job.id:
                through = "" if waiter is job else f", since job {waiter.id} waits for it"
                raise InvalidRequest(
                    f"circular dependency: job {job.id} would never start{through}"
                )
            if job_id in cluster.jobs and job_id not in seen:
                seen.add(job_id)
                stack.append(cluster.jobs[job_id])
