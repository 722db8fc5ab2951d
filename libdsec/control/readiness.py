"""Waits for any number of queued tasks with a few long polls."""

import asyncio
import copy

from dsec import api
from dsec.errors import DSecError
from libdsec.control.tasks import TaskKey, compact_ids
from libdsec.transport.asynchronous import AsyncConnection
from libdsec.transport.retry import WAIT_RETRY_S

# Each poll asks about all that wait, and a newcomer starts another, since cancelling one would
# cost its connection. The more are in flight, the shorter the next: the last bounds how long a
# newcomer goes unasked for.
_WAITS_S = (20, 2, 0.25, 0.05)
# While many wait, answers are worth collecting: this long for each, up to a bound.
_PAUSE_PER_TASK_S = 1e-4
_MAX_PAUSE_S = 0.1

Ready = asyncio.Future[api.SandboxInfo | DSecError]


class Readiness:
    def __init__(self, controller: AsyncConnection) -> None:
        self._controller = controller
        self._waiting: dict[TaskKey, list[Ready]] = {}
        self._polls: set[asyncio.Task[None]] = set()
        self._newest: asyncio.Task[None] | None = None
        # No poll in flight asks about all that wait.
        self._needs_poll = False

    async def aclose(self) -> None:
        self._fail_all(DSecError("the client is closed"))
        for poll in self._polls:
            poll.cancel()
        await asyncio.gather(*self._polls, return_exceptions=True)

    async def wait(self, task: TaskKey) -> api.SandboxInfo:
        """The task, once it runs or has ended."""
        ready = self.watch(task)
        try:
            info = await ready
        finally:
            self.forget(task, ready)
        if isinstance(info, DSecError):
            raise copy.copy(info)
        return info

    def watch(self, task: TaskKey) -> Ready:
        loop = asyncio.get_running_loop()
        ready: Ready = loop.create_future()
        self._waiting.setdefault(task, []).append(ready)
        if not self._needs_poll:
            self._needs_poll = True
            loop.call_soon(self._start_poll)
        return ready

    def forget(self, task: TaskKey, ready: Ready) -> None:
        if ready in (waiters := self._waiting.get(task, [])):
            waiters.remove(ready)
            if not waiters:
                del self._waiting[task]

    def _start_poll(self) -> None:
        if self._needs_poll and len(self._polls) < len(_WAITS_S):
            self._needs_poll = False
            if self._waiting:
                ids, wait_s = compact_ids(self._waiting), _WAITS_S[len(self._polls)]
                self._newest = asyncio.create_task(self._poll(ids, wait_s))
                self._newest.add_done_callback(self._poll_ended)
                self._polls.add(self._newest)

    async def _poll(self, ids: tuple[str, ...], wait_s: float) -> None:
        query = api.Readiness(ids=ids, wait_s=wait_s)
        for info in await self._controller.call(api.READY, query, retry_s=WAIT_RETRY_S):
            for ready in self._waiting.pop((info.job_id, info.index), ()):
                if not ready.done():
                    ready.set_result(info)
        pause_s = min(len(self._waiting) * _PAUSE_PER_TASK_S, _MAX_PAUSE_S)
        await asyncio.sleep(pause_s if pause_s > 0.002 else 0)

    def _poll_ended(self, poll: asyncio.Task[None]) -> None:
        self._polls.discard(poll)
        error = DSecError("the client is closed") if poll.cancelled() else poll.exception()
        if poll is self._newest:
            self._needs_poll = True
            if error:
                self._fail_all(error if isinstance(error, DSecError) else DSecError(repr(error)))
        self._start_poll()

    def _fail_all(self, error: DSecError) -> None:
        waiting, self._waiting = self._waiting, {}
        for waiters in waiting.values():
            for ready in waiters:
                if not ready.done():
                    ready.set_result(error)
