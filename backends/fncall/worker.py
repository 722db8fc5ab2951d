"""A container that takes calls, one at a time."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from dsec.backends.agent.messages import Bounds, Confinement, Exit, Kind, Spawn
from dsec.backends.interface import CALL_FOLDER, CALL_USER, CLEARED_FOLDERS, Sandbox
from dsec.errors import InvalidRequest, Unsupported
from dsec.frames import pack, string_list
from dsec.plan import Plan
from dsec.units import KIB, format_duration

# Each is a path, its content and its mode.
Files = Iterable[tuple[str, bytes, int]]

_INTERPRETER_KEY = "\x01interpreter"
_SOURCE = Path(__file__).with_name("interpreter.py").read_text()
_READY = b"\0ready\n"
WARMING_S = 300
_KEPT_BYTES = 16 * KIB
_FOLDERS = pack(string_list(CLEARED_FOLDERS))
_UNCONFINED = Confinement(b"", CALL_USER.uid)


class Worker:
    def __init__(self, sandbox: Sandbox) -> None:
        if sandbox.id_count <= CALL_USER.uid:
            raise Unsupported("FnCall needs a user of its own inside, so a range in /etc/subuid")
        self.sandbox = sandbox
        # The command of the interpreter that is warm, if one is known to be.
        self.interpreter: tuple[str, ...] = ()

    async def warm_up(
        self,
        command: tuple[str, ...],
        modules: tuple[str, ...],
        env: dict[str, str],
    ) -> None:
        """Start this Python in place of any other. `InvalidRequest` says why it did not start.

        It runs as root meanwhile, so no call may come before this has ended.
        """
        agent, self.interpreter = self.sandbox.agent, ()
        # First, or it would import what the last call left.
        await self.clear()
        await self.stop_interpreter()
        spawn = Spawn(
            kind=Kind.INTERPRETER,
            programs=command[:1],
            arguments=(*command[1:], "-c", _SOURCE, str(CALL_USER.uid), *modules),
            env=env,
            confinement=self.sandbox.confinement(self.sandbox.user, CALL_FOLDER),
            bounds=Bounds(tail_bytes=_KEPT_BYTES),
            keeps_stdin_open=True,
        )
        kills = self.sandbox.oom_kills().own
        await agent.spawn(_INTERPRETER_KEY, spawn)
        what = f"{command[0]} can't " + (f"load {', '.join(modules)}" if modules else "start")
        try:
            async with asyncio.timeout(WARMING_S):
                is_ready = await self._is_ready()
        except TimeoutError:
            await self.stop_interpreter()
            raise InvalidRequest(f"{what} in {format_duration(WARMING_S)}") from None
        if not is_ready:
            said = (await agent.wait(_INTERPRETER_KEY, _KEPT_BYTES)).stderr.data
            cause = said.decode(errors="replace").strip().rpartition("\n")[2][:300]
            if self.sandbox.oom_kills().own > kills:
                cause = "it passed the memory limit"
            raise InvalidRequest(f"{what}: {cause or 'it exited'}")
        self.interpreter = command

    async def clear(self, files: Files = ()) -> None:
        """Take away all of the last call, and put these files there."""
        await self.sandbox.agent.clear(_clearing(files))

    async def call(self, key: str, files: Files, spawn: Spawn, output_bytes: int) -> Exit:
        """`clear`, and then run. It raises `BrokenPipeError` if the interpreter has died."""
        return await self.sandbox.agent.call(key, _clearing(files), spawn, output_bytes)

    async def stop_interpreter(self) -> None:
        agent = self.sandbox.agent
        with suppress(ProcessLookupError):
            agent.stop(_INTERPRETER_KEY)
            await agent.wait(_INTERPRETER_KEY)
            agent.release(_INTERPRETER_KEY)

    async def _is_ready(self) -> bool:
        heard, offset, has_ended = b"", 0, False
        while not has_ended:
            chunk = await self.sandbox.agent.read_output(_INTERPRETER_KEY, "stdout", offset, 60)
            heard = heard[-len(_READY) :] + chunk.data
            offset, has_ended = chunk.offset + len(chunk.data), chunk.end
            if _READY in heard:
                return True
        return False


def as_warm(spawn: Spawn, folder: str, argv: tuple[str, ...], env: dict[str, str]) -> Spawn:
    """The same as a fork of the interpreter, with this `sys.argv`, and these variables added."""
    settings = (folder, str(len(argv)), *argv, *map("=".join, env.items()))
    return replace(spawn, programs=(), arguments=settings, env={}, confinement=_UNCONFINED)


def _clearing(files: Files) -> bytes:
    plan = Plan()
    for path, data, mode in files:
        if (folder := path.rpartition("/")[0]) not in CLEARED_FOLDERS:
            plan.make_folders(folder, CALL_USER.owner)
        plan.make_file(path, data, mode, CALL_USER.owner)
    return _FOLDERS + pack(bytes(plan))
