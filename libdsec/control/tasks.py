"""Looks up and steers tasks. Concurrent calls about single tasks share requests."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Literal, get_args

from msgspec.structs import replace

from dsec import api
from dsec.errors import NotFound
from dsec.indices import IndexSet
from libdsec.control.merging import Merger
from libdsec.transport.asynchronous import AsyncConnection

# A job's id and an index, which is 0 where the job has no array.
TaskKey = tuple[int, int]
Action = Literal["stop", "pause", "resume"]

# This many ids fit a query string even if no two share a job.
_IDS_PER_REQUEST = 4096
_STEERED_PER_REQUEST = 16384


def key_of(task_id: str) -> TaskKey:
    job_id, _, index = task_id.partition("_")
    return int(job_id), int(index or 0)


def compact_ids(tasks: Iterable[TaskKey]) -> tuple[str, ...]:
    jobs: defaultdict[int, list[int]] = defaultdict(list)
    for job_id, index in tasks:
        jobs[job_id].append(index)
    return tuple(f"{job_id}_[{IndexSet(indices)}]" for job_id, indices in jobs.items())


class Tasks:
    def __init__(self, controller: AsyncConnection) -> None:
        self._controller = controller
        self._lookups = Merger(self._look_up_all)
        self._steerings = {
            action: Merger(partial(self._steer_all, action)) for action in get_args(Action)
        }

    async def aclose(self) -> None:
        await self._lookups.aclose()
        for merger in self._steerings.values():
            await merger.aclose()

    async def find(self, query: api.SandboxQuery) -> list[api.SandboxInfo]:
        found: list[api.SandboxInfo] = []
        while True:
            page = await self._controller.call(api.SANDBOXES, query)
            found += page.sandboxes
            if not page.cursor:
                return found
            query = replace(query, cursor=page.cursor)

    async def look_up(self, task: TaskKey) -> api.SandboxInfo:
        """Only for a task that is the caller's: a refusal would fail all that share the request."""
        if info := await self._lookups.ask(task, 1 / _IDS_PER_REQUEST):
            return info
        raise NotFound(f"there is no task {task[0]}_{task[1]}")

    async def stop(self, *tasks: TaskKey) -> None:
        await self.steer("stop", *tasks)

    async def steer(self, action: Action, *tasks: TaskKey) -> None:
        if tasks:
            await self._steerings[action].ask(tasks, len(tasks) / _STEERED_PER_REQUEST)

    async def _look_up_all(self, tasks: list[TaskKey]) -> list[api.SandboxInfo | None]:
        found = await self.find(api.SandboxQuery(ids=compact_ids(tasks)))
        by_task = {(info.job_id, info.index): info for info in found}
        return [by_task.get(task) for task in tasks]

    async def _steer_all(self, action: Action, groups: list[tuple[TaskKey, ...]]) -> list[None]:
        ids = compact_ids(task for group in groups for task in group)
        await self._controller.call(api.STEER, api.Steering(action=action, ids=ids))
        return [None] * len(groups)
