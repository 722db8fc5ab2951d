"""Snapshots that the controller orders, and those that sandboxes ask for from inside."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Protocol

from dsec import link
from dsec.api import ErrorReply, SnapshotInfo
from dsec.backends.agent.channel import AgentLost
from dsec.backends.agent.launcher import PROGRAM
from dsec.backends.agent.protocol import Agent
from dsec.dsecslurmd.guard import Guard
from dsec.dsecslurmd.variables import TOOLS_FOLDER
from dsec.errors import DSecError, SandboxEnded
from dsec.ids import AttemptId
from dsec.spec import NO_RULES
from dsec.stacks import Packed, Packing
from dsec.units import format_size

# A sandbox may ask this often at once, and after that once in each interval.
_BURST, _INTERVAL_S = 10, 1.0
_MAX_NAME_BYTES = 1024

log = logging.getLogger(__name__)


class _Attempt(Protocol):
    guard: Guard

    async def snapshot(self, packing: Packing) -> Packed: ...


class Snapshots:
    def __init__(self, tasks: asyncio.TaskGroup, report: Callable[[link.Report], None]) -> None:
        self._tasks = tasks
        self._report = report
        self._under_way: set[str] = set()
        self._asked: dict[str, tuple[link.AskSnapshot, asyncio.Future[link.SnapshotAnswer]]] = {}

    def obey(self, order: link.Snapshot, attempt: _Attempt | None) -> None:
        """`attempt` is None if the node has no such attempt."""
        if order.snapshot_id not in self._under_way:
            self._under_way.add(order.snapshot_id)
            self._tasks.create_task(self._take(order, attempt))

    def answered(self, answer: link.SnapshotAnswer) -> None:
        if (asked := self._asked.get(answer.request_id)) and not asked[1].done():
            asked[1].set_result(answer)

    def ask_again(self) -> None:
        for request, _ in self._asked.values():
            self._report(request)

    def serve_dsnap(self, attempt: AttemptId, agent: Agent, most: int) -> asyncio.Task[None]:
        """The socket inside exists before any later request to the agent is answered."""
        return self._tasks.create_task(self._serve(attempt, agent, agent.await_dsnap(), most))

    async def _take(self, order: link.Snapshot, attempt: _Attempt | None) -> None:
        packed, failure = None, None
        try:
            if attempt is None:
                raise SandboxEnded("the sandbox has ended")
            packed = await attempt.snapshot(order.packing)
        except DSecError as error:
            failure = ErrorReply(code=error.code, message=str(error))
        except Exception as error:
            # A fault in one snapshot must not end the daemon.
            log.exception("%s: unexpected error in a snapshot", order.attempt)
            failure = ErrorReply(code=DSecError.code, message=f"internal error: {error!r}")
        self._under_way.remove(order.snapshot_id)
        rules = attempt.guard.rules if attempt else NO_RULES
        self._report(
            link.Snapshotted(
                snapshot_id=order.snapshot_id, packed=packed, rules=rules, error=failure
            )
        )

    async def _serve(
        self, attempt: AttemptId, agent: Agent, asking: Awaitable[tuple[int, bytes]], most: int
    ) -> None:
        count, due = 0, 0.0
        try:
            while True:
                number, name = await asking
                due = max(due, time.monotonic() - _BURST * _INTERVAL_S) + _INTERVAL_S
                await asyncio.sleep(due - time.monotonic())
                if (count := count + 1) > most:
                    code, text = 1, f"dsnap: a sandbox may ask at most {most} times"
                elif len(name) > _MAX_NAME_BYTES or b"\0" in name:
                    code, text = 1, "dsnap: that is not a name"
                else:
                    code, text = await self._ask(attempt, name.decode(errors="replace"))
                agent.answer_dsnap(number, code, text + "\n")
                asking = agent.await_dsnap()
        except AgentLost:
            pass
        except OSError as error:
            log.warning("%s: can't serve dsnap: %s", attempt, error.strerror)

    async def _ask(self, attempt: AttemptId, name: str) -> tuple[int, str]:
        request = link.AskSnapshot(request_id=os.urandom(16).hex(), attempt=attempt, name=name)
        _, answered = self._asked[request.request_id] = (
            request,
            asyncio.get_running_loop().create_future(),
        )
        try:
            self._report(request)
            answer = await answered
        finally:
            del self._asked[request.request_id]
        if answer.snapshot:
            return 0, _summary(answer.snapshot)
        return 1, f"dsnap: {answer.error.message if answer.error else 'refused'}"


async def install_dsnap(agent: Agent) -> None:
    """The agent's own program, which needs nothing from the image, acts as `dsnap` by that name."""
    await agent.write_file(f"{TOOLS_FOLDER}/dsnap", _program(), 0o755, (0, 0))


@cache
def _program() -> bytes:
    return PROGRAM.read_bytes()


def _summary(snapshot: SnapshotInfo) -> str:
    dropped = snapshot.dropped
    lines = [f"Packed {snapshot.name} ({format_size(snapshot.size_bytes)})"]
    lines += [f"Dropped {path!r}: {reason}" for path, reason in dropped.paths.items()]
    if more := dropped.count - len(dropped.paths):
        lines.append(f"Dropped {more} more")
    return "\n".join(lines)
