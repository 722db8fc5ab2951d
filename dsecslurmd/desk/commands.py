"""A sandbox's commands. Each has a key, and runs once however often it is asked for.

A key is in the ledger before its command starts, and the agent keeps the command until its answer
is there too. So at every moment one of the two knows that it has run.
"""

import asyncio
import logging
import shlex
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from dsec import calls
from dsec.backends.agent.channel import AgentLost
from dsec.backends.agent.messages import Bounds, Kind
from dsec.dsecslurmd.desk import http, shell
from dsec.dsecslurmd.desk.failures import as_failure
from dsec.dsecslurmd.desk.ledger import Answer, Book, Line
from dsec.dsecslurmd.desk.setting import Setting
from dsec.dsecslurmd.idleness import Idleness
from dsec.errors import (
    Conflict,
    DSecError,
    InvalidRequest,
    LimitExceeded,
    NotFound,
    StorageFailed,
    from_code,
)

# In one sandbox. More commands than the first wait their turn; more than the others are refused.
MAX_RUNNING = 128
MAX_BACKGROUND = 128
MAX_UNFINISHED = 16384
# How long a forwarded connection waits for its reader.
_CONNECTION_PATIENCE_S = 600

_encode = msgspec.msgpack.Encoder().encode

log = logging.getLogger(__name__)


class _Work(NamedTuple):
    """What differs between the kinds of call that have a key."""

    # For the history. None leaves it out.
    label: str | None
    launch: Callable[[Line], Awaitable[object]]
    timeout_s: float | None = None
    in_background: bool = False
    # Gives the answer, where that is not the result of a process.
    conclude: Callable[[], Awaitable[object]] | None = None
    # Held while it runs. A shell's commands wait here, where they can still be withdrawn.
    queue: asyncio.Lock | None = None


class _Unfinished:
    __slots__ = ("answer", "cancelled", "has_company", "launched")

    def __init__(self) -> None:
        self.launched = asyncio.Event()
        self.answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self.cancelled = self.has_company = False


class Commands:
    def __init__(
        self, setting: Setting, book: Book, idleness: Idleness, tasks: asyncio.TaskGroup
    ) -> None:
        self.setting = setting
        self.book = book
        # File calls take it in the order that they came.
        self.writing = asyncio.Lock()
        self._agent = setting.sandbox.agent
        self._idleness = idleness
        self._tasks = tasks
        self._unfinished: dict[str, _Unfinished] = {}
        self._running: set[_Unfinished] = set()
        self._turns = asyncio.Semaphore(MAX_RUNNING)
        self._background_count = 0
        self._shell_queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def recover(self) -> None:
        """Take over the commands that the last daemon left running."""

        async def already_launched(line: Line) -> None:
            pass

        for line in self.book.unfinished_processes():
            if await self._agent.has(line.key):
                self._begin(line, _Work(None, already_launched, in_background=True))
            else:
                self.book.erase(line)

    async def close(self) -> None:
        """Once the sandbox is gone, wait until nothing more will be written to its folder."""
        if self._unfinished:
            await asyncio.wait([each.answer for each in self._unfinished.values()])

    async def run(self, call: calls.Run) -> Answer:
        async def launch(line: Line) -> None:
            spawn = await self.setting.spawn(call.command, line.number)
            await self.setting.start(
                call.key, replace(spawn, stdin=call.stdin) if call.stdin else spawn
            )

        work = _Work(_label(call.command), launch, call.command.timeout_s)
        return await _answer_of(self._once(call.key, work))

    async def start(self, call: calls.Start) -> Answer | None:
        async def launch(line: Line) -> None:
            spawn = await self.setting.spawn(call.command, line.number, call.patience_s)
            spawn = replace(spawn, keeps_stdin_open=True, terminal=call.terminal)
            await self.setting.start(call.key, spawn)

        work = _Work(_label(call.command), launch, call.command.timeout_s, in_background=True)
        return await _failure_to_launch(self._once(call.key, work))

    async def open_shell(self, call: calls.OpenShell) -> Answer | None:
        async def launch(line: Line) -> None:
            command = replace(call.command, script=shell.OPENING_SCRIPT)
            spawn = replace(
                await self.setting.spawn(command, line.number),
                kind=Kind.SHELL,
                programs=shell.OPENING_PROGRAMS,
                bounds=Bounds(),
                stdin=shell.GREETING.encode(),
                keeps_stdin_open=True,
            )
            await self.setting.start(call.key, spawn)
            # An empty command takes in what the shell says as it starts, and shows that it runs.
            probe = f"{call.key}\n"
            with suppress(BrokenPipeError):
                await self._say(probe, call.key, "", line.number, Bounds())
                await self._agent.wait(probe)
                self._agent.release(probe)

        return await _failure_to_launch(
            self._once(call.key, _Work(None, launch, in_background=True))
        )

    async def run_in_shell(self, call: calls.RunInShell) -> Answer:
        async def launch(line: Line) -> None:
            try:
                bounds = self.setting.bounds(call.timeout_s)
                await self._say(call.key, call.shell, call.script, line.number, bounds)
            except BrokenPipeError:
                raise Conflict(
                    f"the shell has exited{await self._last_words(call.shell)}"
                ) from None

        queue = self._shell_queues.setdefault(call.shell, asyncio.Lock())
        work = _Work(call.script, launch, call.timeout_s, queue=queue)
        return await _answer_of(self._once(call.key, work))

    async def _say(
        self, key: str, shell_key: str, script: str, number: int, bounds: Bounds
    ) -> None:
        mark = 2 * number
        text, question = shell.command_text(script, mark), shell.status_question(mark + 1)
        await self._agent.run_in_shell(key, shell_key, bounds, mark, text, question)

    async def _last_words(self, shell_key: str) -> str:
        with suppress(DSecError):
            result = await self.result(shell_key)
            said = result.stderr.data.decode(errors="replace").strip()
            return f" with code {result.exit_code}" + (f": {said}" if said else "")
        return ""

    async def request(self, call: calls.Http) -> Answer:
        exchange = http.Exchange(self._agent, call)
        work = _Work(None, lambda line: exchange.send(), call.timeout_s, conclude=exchange.response)
        return await _answer_of(self._once(call.key, work))

    async def connect(self, call: calls.Connect) -> Answer | None:
        async def launch(line: Line) -> None:
            bounds = self.setting.bounds(None, _CONNECTION_PATIENCE_S)
            try:
                await self._agent.connect(call.key, bounds, call.port, b"")
            except OSError as error:
                raise OSError(error.errno, error.strerror, f"port {call.port}") from None

        work = _Work(None, launch, in_background=True)
        return await _failure_to_launch(self._once(call.key, work))

    async def send_input(self, call: calls.Input) -> Answer:
        screen, was_begun = self.setting.screen(), self.knows(call.key)

        async def send() -> None:
            if was_begun:
                raise DSecError("the node restarted, and may have sent only a part of the input")
            await screen.send(call.events)

        work = _Work(None, lambda line: asyncio.sleep(0), conclude=send)
        return await _answer_of(self._once(call.key, work))

    async def wait(self, key: str) -> Answer:
        if unfinished := self._unfinished.get(key):
            return await _answer_of(unfinished)
        line = self.book.find(key)
        if line is None or line.answer is None:
            raise NotFound(f"the sandbox has no command with the key {key!r}")
        return line.answer

    async def result(self, key: str) -> calls.Result:
        answer = await self.wait(key)
        data = await answer.load()
        if answer.failed:
            failure = msgspec.msgpack.decode(data, type=calls.Failure)
            raise from_code(failure.code, failure.message)
        try:
            return msgspec.msgpack.decode(data, type=calls.Result)
        except msgspec.ValidationError:
            raise InvalidRequest(f"the key {key!r} is not that of a command") from None

    def knows(self, key: str) -> bool:
        return key in self._unfinished or self.book.find(key) is not None

    def is_unfinished(self, key: str) -> bool:
        return key in self._unfinished

    async def launched(self, key: str) -> None:
        """Wait until the agent has the command, if it is on its way there."""
        if unfinished := self._unfinished.get(key):
            await unfinished.launched.wait()

    async def kill(self, key: str) -> None:
        if unfinished := self._unfinished.get(key):
            unfinished.cancelled = True
            if unfinished in self._running or unfinished.launched.is_set():
                await unfinished.launched.wait()
                self._agent.stop(key)
                await _answer_of(unfinished)

    def _once(self, key: str, work: _Work) -> "_Unfinished | Answer":
        if key == calls.SCRIPT_KEY:
            raise InvalidRequest("a command's key can't be empty")
        if unfinished := self._unfinished.get(key):
            return unfinished
        line = self.book.find(key)
        if line and line.answer:
            return line.answer
        if work.in_background and self._background_count >= MAX_BACKGROUND:
            raise LimitExceeded(f"a sandbox may have {MAX_BACKGROUND} shells and started commands")
        if len(self._unfinished) >= MAX_UNFINISHED:
            raise LimitExceeded(f"a sandbox may have {MAX_UNFINISHED} commands waiting")
        if line is None:
            baseline = self.setting.baseline(work.timeout_s)
            line = self.book.begin(key, work.label, baseline, time.time(), work.conclude is None)
        return self._begin(line, work)

    def _begin(self, line: Line, work: _Work) -> _Unfinished:
        unfinished = self._unfinished[line.key] = _Unfinished()
        self._background_count += work.in_background
        self._tasks.create_task(self._see_through(line, work, unfinished))
        return unfinished

    async def _see_through(self, line: Line, work: _Work, unfinished: _Unfinished) -> None:
        """It belongs to the sandbox and not to a caller, so it goes on when they all leave."""
        try:
            turn = nullcontext() if work.in_background else self._turns
            async with work.queue or nullcontext(), turn:
                # One that will end by itself keeps the sandbox in use, for its caller's return.
                with self._idleness if work.timeout_s and not work.in_background else nullcontext():
                    answer = await self._perform(line, work, unfinished)
        except (DSecError, OSError) as error:
            answer = Answer(True, _encode(as_failure(error)))
        except Exception as error:
            log.exception("%s: unexpected error in the command %r", self.book.sandbox, line.key)
            answer = Answer(True, _encode(as_failure(DSecError(f"internal error: {error!r}"))))
        del self._unfinished[line.key]
        self._running.discard(unfinished)
        self._background_count -= work.in_background
        unfinished.answer.set_result(answer)
        unfinished.launched.set()

    async def _perform(self, line: Line, work: _Work, unfinished: _Unfinished) -> Answer:
        if not work.in_background:
            self._running.add(unfinished)
            for each in self._running if len(self._running) > 1 else ():
                each.has_company = True
        try:
            if unfinished.cancelled:
                raise Conflict("the command was killed before it started")
            await work.launch(line)
        except (DSecError, OSError) as error:
            if not isinstance(error, AgentLost):
                self.book.erase(line)
            raise
        unfinished.launched.set()

        summary: dict[str, Any] = {}
        try:
            if work.conclude:
                outcome = await work.conclude()
            else:
                ended = await self._agent.wait(line.key, calls.CHUNK_BYTES)
                summary = {"exit_code": ended.code, "duration_s": ended.duration_s}
                alone = not (work.in_background or unfinished.has_company)
                outcome = result = await self.setting.result(line.key, ended, line.baseline, alone)
                summary |= {name: getattr(result, name) for name in _SUMMED_UP}
        except (DSecError, OSError) as error:
            if isinstance(error, AgentLost):
                raise
            outcome = as_failure(error)
        failed, data = isinstance(outcome, calls.Failure), _encode(outcome)
        try:
            answer = await self.book.finish(line, failed, data, _encode(summary))
        except StorageFailed as error:
            # The agent keeps the command, so a repeat still finds it.
            log.warning("%s: %s", self.book.sandbox, error)
            return Answer(failed, data)
        self._agent.release(line.key)
        return answer


_SUMMED_UP = ("exit_code", "timed_out", "oom_killed")


def _label(command: calls.Command) -> str:
    return shlex.join(command.argv) if command.script is None else command.script


async def _answer_of(found: _Unfinished | Answer) -> Answer:
    return found if isinstance(found, Answer) else await asyncio.shield(found.answer)


async def _failure_to_launch(found: _Unfinished | Answer) -> Answer | None:
    if isinstance(found, Answer):
        return None
    await found.launched.wait()
    return found.answer.result() if found.answer.done() and found.answer.result().failed else None
