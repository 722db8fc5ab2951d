"""The unfinished jobs of one user in one project that share a name, for "singleton"."""

from bisect import bisect_left, insort

from dsec.scheduler.model import Job

Name = tuple[str, str, str]


def name_of(job: Job) -> Name:
    return job.user, job.project, job.name


class Namesakes:
    def __init__(self) -> None:
        # In order.
        self.ids: dict[Name, list[int]] = {}
        # Those that have a task placed.
        self._running: dict[Name, set[int]] = {}

    def enter(self, job: Job) -> None:
        insort(self.ids.setdefault(name_of(job), []), job.id)

    def leave(self, job: Job) -> None:
        ids = self.ids[name := name_of(job)]
        del ids[bisect_left(ids, job.id)]
        if not ids:
            del self.ids[name]
        self.set_running(job, False)

    def set_running(self, job: Job, running: bool) -> None:
        name = name_of(job)
        if running:
            self._running.setdefault(name, set()).add(job.id)
        elif ids := self._running.get(name):
            ids.discard(job.id)
            if not ids:
                del self._running[name]

    def turn(self, name: Name) -> int | None:
        """The oldest, unless another one runs."""
        if name not in self.ids:
            return None
        oldest = self.ids[name][0]
        return oldest if self._running.get(name, set()) <= {oldest} else None
