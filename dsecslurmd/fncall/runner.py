"""Runs a single call in a worker: its language's commands, and the result that they come to."""

import asyncio
import errno
import os
import resource
from collections.abc import Awaitable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from dsec import calls
from dsec.backends.agent.messages import Bounds, Exit, Kind, Spawn
from dsec.backends.fncall.worker import Files, Worker, as_warm
from dsec.backends.interface import CALL_FOLDER, CALL_USER
from dsec.config import Language
from dsec.dsecslurmd.desk import shell
from dsec.dsecslurmd.desk.setting import Setting
from dsec.errors import DSecError, InvalidRequest, LimitExceeded
from dsec.languages import PROGRAM, find_language
from dsec.plan import Plan
from dsec.units import KIB, format_size

_COMPILER_OUTPUT_BYTES = 256 * KIB


class Runner:
    def __init__(
        self,
        worker: Worker,
        setting: Setting,
        languages: Mapping[str, Language],
        preload: tuple[str, ...],
        memory_bytes: int,
    ) -> None:
        self._worker = worker
        self._setting = setting
        self._languages = languages
        self._preload = preload
        self._confinement = worker.sandbox.confinement(CALL_USER, CALL_FOLDER)
        # As at a judge, a compiled program may recurse as deeply as its memory allows.
        (plan := Plan()).lower_rlimit(resource.RLIMIT_STACK, memory_bytes)
        self._deep = replace(self._confinement, plan=bytes(plan) + self._confinement.plan)
        # An earlier daemon may have left one that is still loading.
        self._warming = asyncio.create_task(_error_of(worker.stop_interpreter()))

    async def build(self, call: calls.Build) -> calls.Built:
        language = await self._language(call)
        if not language.build:
            return calls.Built()
        spawn = self._spawn(language.build, language.build_timeout_s, _COMPILER_OUTPUT_BYTES)
        result = await self._result(_files(language.file, call), spawn)
        if result.exit_code:
            return calls.Built(failure=replace(result, compile_failed=True))
        try:
            return calls.Built(program=await self._program())
        except LimitExceeded as error:
            said = f"{error}\n".encode()
            stderr = calls.Output(data=said, head_bytes=len(said), total_bytes=len(said))
            return calls.Built(
                failure=calls.Result(exit_code=1, stderr=stderr, compile_failed=True)
            )

    async def run(self, call: calls.FnCall) -> calls.Result:
        language = await self._language(call)
        files = _files(PROGRAM if language.build else language.file, call)
        spawn = self._spawn(
            (*language.run, *call.args), call.timeout_s, call.output_bytes, call.stdin
        )
        if language.build:
            spawn = replace(spawn, confinement=self._deep)
        if not language.warm:
            return await self._result(files, spawn)
        interpreter, env = language.run[:-1], spawn.env
        spawn = as_warm(spawn, CALL_FOLDER, (f"{CALL_FOLDER}/{language.file}", *call.args), {})
        if self._worker.interpreter == interpreter:
            with suppress(BrokenPipeError):
                return await self._result(files, spawn)
        # It outlasts a call that is cancelled, or callers with little patience would never get one.
        warming = self._worker.warm_up(interpreter, self._preload, env)
        self._warming = asyncio.create_task(_error_of(warming))
        if error := await asyncio.shield(self._warming):
            raise error
        return await self._result(files, spawn)

    async def _language(self, call: calls.Build | calls.FnCall) -> Language:
        """Once no interpreter is loading."""
        if not self._warming.done():
            await asyncio.shield(self._warming)
        return find_language(call.language, self._languages)

    def _spawn(
        self,
        argv: tuple[str, ...],
        timeout_s: float | None,
        kept_bytes: int | None,
        stdin: bytes = b"",
    ) -> Spawn:
        most_bytes = self._setting.output_bytes
        kept_bytes = most_bytes if kept_bytes is None else min(kept_bytes, most_bytes)
        tail_bytes = kept_bytes // 2
        return Spawn(
            kind=Kind.CALL,
            programs=shell.PROGRAMS if argv[0] == "bash" else argv[:1],
            arguments=argv[1:],
            env=self._setting.defaults.variables,
            confinement=self._confinement,
            bounds=Bounds(
                timeout_s=timeout_s or 0, head_bytes=kept_bytes - tail_bytes, tail_bytes=tail_bytes
            ),
            stdin=stdin,
        )

    async def _result(self, files: Files, spawn: Spawn) -> calls.Result:
        key, sandbox = os.urandom(8).hex(), self._worker.sandbox
        baseline = self._setting.baseline(spawn.bounds.timeout_s)
        try:
            ended = await self._worker.call(key, files, spawn, calls.CHUNK_BYTES)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise _explained(error) from None
        except BaseException:
            sandbox.agent.stop(key)
            raise
        if ended.setup_error:
            ended = without_interpreters_death(ended, sandbox.oom_kills().own > baseline.oom_kills)
        if ended.setup_error:
            raise _explained(ended.setup_error)
        return await self._setting.result(key, ended, baseline, alone=True)

    async def _program(self) -> bytes:
        program, agent = b"", self._worker.sandbox.agent
        while True:
            try:
                status, data = await agent.read_file(
                    f"{CALL_FOLDER}/{PROGRAM}", len(program), False
                )
            except OSError as error:
                raise InvalidRequest(
                    f"its build made no file {PROGRAM!r}: {error.strerror}"
                ) from None
            if max(status.size_bytes, len(program)) > calls.MAX_PROGRAM_BYTES:
                raise LimitExceeded(f"the program is over {format_size(calls.MAX_PROGRAM_BYTES)}")
            program += data
            if not data or len(program) == status.size_bytes:
                return program


def without_interpreters_death(ended: Exit, passed_its_memory: bool) -> Exit:
    """When a call fills the memory, the kernel may kill the interpreter in its place."""
    return replace(ended, setup_error=None) if passed_its_memory else ended


async def _error_of(work: Awaitable[None]) -> DSecError | OSError | None:
    try:
        await work
    except (DSecError, OSError) as error:
        return error
    return None


def _files(main: str, call: calls.Build | calls.FnCall) -> Files:
    if main in call.files:
        raise InvalidRequest(f"files: {main!r} is the name of the code itself")
    files = {main: call.code} | call.files
    return [(f"{CALL_FOLDER}/{name}", data, 0o755) for name, data in files.items()]


def _explained(error: OSError) -> DSecError:
    complaint = f"can't {error.filename or 'start the call'}: {error.strerror}"
    if error.errno == errno.ENOENT:
        return InvalidRequest(f"{complaint}; the image must have the language's programs")
    is_callers = error.errno in (
        errno.EEXIST,
        errno.ENOTDIR,
        errno.ENAMETOOLONG,
        errno.E2BIG,
        errno.EACCES,
    )
    return (InvalidRequest if is_callers else DSecError)(complaint)
