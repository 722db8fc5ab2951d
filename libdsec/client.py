"""The way into a cluster from Python."""

import asyncio
import os
from collections.abc import Sequence
from typing import Self, Unpack

from dsec import api
from dsec.errors import InvalidRequest
from libdsec.job import Job
from libdsec.submission import SubmitOptions, build_submission
from libdsec.transport.asynchronous import AsyncConnection
from libdsec.transport.endpoint import find_endpoint


class DSecClient:
    """A client of the cluster at `url`; by default, of the one that the commands would use.

    Use it with `async with`, or between `open()` and `close()`, on one event loop.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._endpoint = find_endpoint(url, token)
        self._connection: AsyncConnection | None = None

    @property
    def url(self) -> str:
        return self._endpoint.url

    async def open(self) -> None:
        """Connect, or raise `Unavailable` if no cluster is there."""
        if self._connection is None:
            self._connection = AsyncConnection(self._endpoint)
        try:
            await self._connection.call(api.HEALTH, api.Nothing())
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """Disconnect. Jobs go on."""
        connection, self._connection = self._connection, None
        if connection:
            await connection.aclose()

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def submit(
        self,
        script: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        **options: Unpack[SubmitOptions],
    ) -> Job:
        """Queue a job as `dsub` does. On return it is on the controller's disk."""
        controller = self._controller()
        submission = await asyncio.to_thread(build_submission, script, args, **options)
        if submission.test_only:
            raise InvalidRequest("test_only makes no job to return; call check() for that")
        submitted = await controller.call(api.SUBMIT, submission)
        assert submitted.job_id is not None
        return self.job(submitted.job_id)

    async def check(
        self,
        script: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        **options: Unpack[SubmitOptions],
    ) -> int:
        """`dsub --test-only`: raise what `submit` would, or return the number of tasks."""
        controller = self._controller()
        options["test_only"] = True
        submission = await asyncio.to_thread(build_submission, script, args, **options)
        return (await controller.call(api.SUBMIT, submission)).task_count

    def job(self, id: int | str) -> Job:  # noqa: A002
        """The job with this id, whoever submitted it. Await it to check that it exists."""
        if not (str(id).isascii() and str(id).isdecimal()):
            raise InvalidRequest(f"{id!r} is not a job's id; write it like 12")
        return Job(int(id), self._controller)

    def _controller(self) -> AsyncConnection:
        if self._connection is None:
            raise InvalidRequest("the client is not open; use `async with`, or await its open()")
        return self._connection
