"""A submitted job: wait for it, read its results and output, or cancel it."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from contextlib import aclosing, suppress
from typing import Any, Self

from msgspec.structs import replace

from dsec import api
from dsec.errors import DSecError, InvalidRequest
from dsec.states import State
from libdsec.output import NODE_RETRY_S, Call, Sleep, read_output
from libdsec.transport.asynchronous import AsyncConnection
from libdsec.transport.endpoint import Endpoint
from libdsec.transport.retry import WAIT_RETRY_S


class Job:
    """Comes from `DSecClient.submit` or `DSecClient.job`. Its waits outlast a restart."""

    def __init__(self, job_id: int, controller: Callable[[], AsyncConnection]) -> None:
        self._id = job_id
        self._controller = controller

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self.progress().__await__()
        return self

    @property
    def id(self) -> int:
        return self._id

    async def progress(self) -> api.Progress:
        """How many tasks are in each state now."""
        return await self._controller().call(api.PROGRESS, api.ProgressQuery(job_id=self.id))

    async def wait(self, timeout: float | None = None) -> api.Progress:
        """Return once every task has ended, however it ended.

        After `timeout` seconds this raises `TimeoutError`, and the job goes on.
        """
        if timeout is not None and timeout <= 0:
            if (progress := await self.progress()).done:
                return progress
        else:
            query = api.ProgressQuery(job_id=self.id, wait_s=api.MAX_WAIT_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    while True:
                        controller = self._controller()
                        progress = await controller.call(api.PROGRESS, query, retry_s=WAIT_RETRY_S)
                        if progress.done:
                            return progress
        raise TimeoutError(f"job {self.id} has not ended after {timeout} seconds, and goes on")

    async def results(self, columns: Iterable[str] = ()) -> AsyncGenerator[api.TaskInfo]:
        """Each task as it ends, from the first, with these `columns` of its manifest row."""
        query = api.ResultsQuery(job_id=self.id, columns=_names(columns), wait_s=api.MAX_WAIT_S)
        while True:
            page = await self._controller().call(api.RESULTS, query, retry_s=WAIT_RETRY_S)
            for task in page.tasks:
                yield task
            if page.done:
                return
            query = replace(query, after=page.after)

    async def tasks(
        self, states: Iterable[State] = (), columns: Iterable[str] = ()
    ) -> list[api.TaskInfo]:
        """The tasks as they are now, in order of index: all, or those in `states`."""
        query = api.TaskQuery(
            ids=(str(self.id),), states=tuple(map(State, _names(states))), columns=_names(columns)
        )
        tasks: list[api.TaskInfo] = []
        while True:
            page = await self._controller().call(api.TASKS, query)
            tasks += page.tasks
            if not page.cursor:
                return tasks
            query = replace(query, cursor=page.cursor)

    async def output(self, index: int | None = None, *, stderr: bool = False) -> bytes:
        """What a task's latest attempt has written so far. A job with no array needs no `index`.

        Past the cluster's limit on kept output, this is the head and the tail, joined.
        """
        if index is None:
            job = await self._controller().call(api.JOB, api.JobRef(job_id=self.id))
            if job.spec.array is not None:
                raise InvalidRequest(f"job {self.id} is an array; give the index of a task")
        task = api.TaskRef(job_id=self.id, index=index or 0)
        reading = read_output(task, "stderr" if stderr else "stdout", follow=False)
        pieces: list[bytes] = []
        answer: object = None
        while True:
            try:
                step = reading.send(answer)
            except StopIteration:
                return b"".join(pieces)
            answer = None
            if isinstance(step, Call):
                answer = await self._answer(step)
            elif isinstance(step, Sleep):
                await asyncio.sleep(step.duration_s)
            elif isinstance(step, bytes):
                pieces.append(step)

    async def cancel(self) -> int:
        """Cancel the unfinished tasks, and return how many. `wait()` returns once they are gone."""
        steering = api.Steering(action="cancel", ids=(str(self.id),))
        return (await self._controller().call(api.STEER, steering)).task_count

    async def _answer(self, call: Call) -> object:
        try:
            if call.ticket is None:
                return await self._controller().call(call.route, call.request)
            endpoint = Endpoint(call.ticket.url, call.ticket.token)
            async with aclosing(AsyncConnection(endpoint, retry_s=NODE_RETRY_S)) as node:
                return await node.call(call.route, call.request)
        except DSecError as error:
            return error


def _names(names: Iterable[str]) -> tuple[str, ...]:
    """A lone string is one name, not one for each letter."""
    return (names,) if isinstance(names, str) else tuple(names)
