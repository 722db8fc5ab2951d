"""Reads a task's output: from its node while it runs, and from the controller afterwards.

`read_output` does no I/O, so the blocking and the async client share it. It yields steps for its
caller to carry out, and one offset runs through both sources, so no byte is lost or doubled.
"""

from collections.abc import Generator
from typing import Any, NamedTuple

from msgspec import Struct

from dsec import api
from dsec.errors import DSecError, NotFound, Unauthenticated, Unavailable
from dsec.states import State
from dsec.units import KIB

# How long a node may be away before the controller is asked what became of the task.
NODE_RETRY_S = 2.0
# Between looks at a task that is neither live nor settled.
_POLL_S = 0.1
# A node that has more to give fills a chunk at least this far.
_FULL_CHUNK_BYTES = 64 * KIB
_KEPT = "its output can be read once it has ended"


class Call(NamedTuple):
    """Make this call, at the ticket's node or else the controller. Send back its reply or error."""

    route: api.Route[Any, Any]
    request: Struct
    ticket: api.Ticket | None = None


class Sleep(NamedTuple):
    duration_s: float


class Notice(NamedTuple):
    """Something that a reader should know about the bytes around it."""

    text: str


Step = Call | Sleep | Notice | bytes
Reading = Generator[Step, Any, None]


def read_output(task: api.TaskRef, stream: api.Stream, *, follow: bool) -> Reading:
    """The latest attempt's output so far; or, to `follow`, that and all up to the task's end."""
    reader = _Reader(task, stream, follow)
    yield from reader.read_attempt()
    while follow:
        detail: api.TaskDetail = yield from _ask(Call(api.TASK, task))
        # A node may still hand back an attempt that has not started.
        if detail.task.attempts > reader.attempt and detail.task.state is not State.CONFIGURING:
            reader.attempt, reader.offset = reader.attempt + 1, 0
            yield Notice(f"attempt {reader.attempt} begins")
            yield from reader.read_attempt()
        elif detail.task.state.is_final:
            return
        else:
            yield Sleep(_POLL_S * 5)


class _Reader:
    def __init__(self, task: api.TaskRef, stream: api.Stream, follow: bool) -> None:
        self._task = task
        self._stream: api.Stream = stream
        self._follow = follow
        self._wait_s = api.MAX_WAIT_S if follow else 0
        self._node_is_away = False
        # Zero until the controller says which is the latest.
        self.attempt = 0
        self.offset = 0

    def read_attempt(self) -> Reading:
        while True:
            query = api.OutputQuery(
                job_id=self._task.job_id,
                index=self._task.index,
                stream=self._stream,
                offset=self.offset,
                attempt=self.attempt,
                wait_s=self._wait_s,
            )
            chunk: api.OutputChunk = yield from _ask(Call(api.OUTPUT, query))
            self.attempt = chunk.attempt or self.attempt
            yield from self._take(chunk)
            if chunk.end:
                return
            if chunk.data:
                continue
            if chunk.ticket:
                if (yield from self._read_live(chunk.ticket)):
                    return
            elif not self._follow:
                if chunk.attempt:
                    raise Unavailable(f"the task's node can't be reached from here; {_KEPT}")
                return
            yield Sleep(_POLL_S)

    def _read_live(self, ticket: api.Ticket) -> Generator[Step, Any, bool]:
        """True if that was all that is wanted, and False if the controller has the next word."""
        gaps = short_chunks = 0
        ticket_is_new = True
        while True:
            query = api.LiveOutputQuery(
                stream=self._stream, offset=self.offset, wait_s=self._wait_s
            )
            try:
                chunk: api.OutputChunk = yield from _ask(Call(api.LIVE_OUTPUT, query, ticket))
            except NotFound:
                return False  # The sandbox has not come yet, or has gone.
            except (Unavailable, Unauthenticated) as error:
                problem = f"the task's node does not answer at {ticket.url}"
                if isinstance(error, Unauthenticated):
                    if not ticket_is_new:
                        return False  # It has expired.
                    problem = f"the task's node refuses a new ticket ({error})"
                if not self._follow:
                    raise Unavailable(f"{problem}; {_KEPT}") from None
                if not self._node_is_away:
                    yield Notice(f"{problem}; waiting for it")
                self._node_is_away = True
                return False
            self._node_is_away = ticket_is_new = False
            gaps += chunk.offset > self.offset
            short_chunks += len(chunk.data) < _FULL_CHUNK_BYTES
            yield from self._take(chunk)
            if chunk.end:
                return not self._follow
            # What is kept is a head, a gap and a tail. More than that was written since we began,
            # and a task that never stops writing would keep us here.
            if not self._follow and (not chunk.data or gaps == 2 or short_chunks == 2):
                return True

    def _take(self, chunk: api.OutputChunk) -> Reading:
        if chunk.offset > self.offset:
            yield Notice(f"{chunk.offset - self.offset:,} bytes were dropped here")
        if chunk.data:
            yield chunk.data
        self.offset = max(self.offset, chunk.offset + len(chunk.data))


def _ask(call: Call) -> Generator[Step, Any, Any]:
    answer = yield call
    if isinstance(answer, DSecError):
        raise answer
    return answer
