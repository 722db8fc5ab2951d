"""Turns a client's command into what the agent starts, and the agent's answer into a result."""

import errno
import math
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from dsec import calls
from dsec.backends.agent.messages import Bounds, Cause, Exit, Spawn
from dsec.backends.interface import PLATFORM_FOLDER, Sandbox, Screen
from dsec.dsecslurmd.desk import shell
from dsec.dsecslurmd.faults import Faults
from dsec.dsecslurmd.logins import Login, find_login
from dsec.dsecslurmd.verdict import NODE_RAN_OUT, was_starved
from dsec.errors import DSecError, InvalidRequest, SandboxEnded, Starved, StorageFailed

# The kernel refuses an argument of 128 KiB, and a character may take four bytes.
_MAX_SCRIPT_ARGUMENT = 30_000
# A command may have removed the folder, so this is a result and no failure of the platform.
_BAD_FOLDER = {errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG}
_CANNOT_EXECUTE = 126


class Defaults(NamedTuple):
    login: Login
    workdir: str
    variables: dict[str, str]


class Baseline(NamedTuple):
    """The sandbox's counters when a command started."""

    oom_kills: int
    # Only for a command with a timeout, and only where a cgroup counts it.
    cpu_seconds: float | None


@dataclass(frozen=True, kw_only=True)
class Setting:
    sandbox: Sandbox
    defaults: Defaults
    cpu_millis: int
    output_bytes: int
    on_node_shortage: Callable[[], None]
    disk_problem: Callable[[float], str]
    faults: Faults
    paused_s: Callable[[], float]

    def check_disk(self, since: float = math.inf) -> None:
        """Call after a failure inside, which on a full disk is the platform's."""
        if problem := self.disk_problem(since):
            raise StorageFailed(problem)

    async def start(self, key: str, spawn: Spawn) -> None:
        try:
            await self.sandbox.agent.spawn(key, spawn)
        except OSError as error:
            if error.errno == errno.ESHUTDOWN:
                raise SandboxEnded("the sandbox has ended: its script has") from None
            raise DSecError(f"the command could not be started: {error.strerror}") from None

    def screen(self) -> Screen:
        if screen := self.sandbox.screen:
            return screen
        raise InvalidRequest("only a full VM has a screen, a keyboard and a mouse")

    def path(self, path: str) -> str:
        if "\0" in path:
            raise InvalidRequest(f"{path!r} is not a path: it holds a NUL")
        if path.partition("/")[0] == "~":
            path = self.defaults.variables.get("HOME", "/") + path[1:]
        return posixpath.join(self.defaults.workdir, path)

    def bounds(self, timeout_s: float | None, patience_s: float = 0) -> Bounds:
        half = self.output_bytes // 2
        return Bounds(
            timeout_s=timeout_s or 0, head_bytes=half, tail_bytes=half, patience_s=patience_s
        )

    def baseline(self, timeout_s: float | None) -> Baseline:
        kills = self._own_oom_kills()
        return Baseline(kills, self.sandbox.usage().cpu_seconds if timeout_s else None)

    async def spawn(self, command: calls.Command, number: int, patience_s: float = 0) -> Spawn:
        """`number` is the command's own within the sandbox."""
        login, workdir, variables = self.defaults
        if command.user:
            login = await find_login(self.sandbox, command.user)
            variables = variables | login.variables
        workdir = self.path(command.cwd) if command.cwd else workdir
        programs: tuple[str, ...]
        if command.script is not None:
            programs, script = shell.PROGRAMS, command.script
            if len(script) > _MAX_SCRIPT_ARGUMENT:
                path = f"{PLATFORM_FOLDER}/command-{number}"
                text = f"command -p rm -f {path} 2>/dev/null; {script}"
                await self.sandbox.agent.write_file(path, text.encode(), 0o644, login.user.owner)
                script = f". {path}"
            arguments: tuple[str, ...] = ("-c", script)
        elif command.argv:
            programs, arguments = command.argv[:1], command.argv[1:]
        else:
            raise InvalidRequest("the command is empty")
        return Spawn(
            programs=programs,
            arguments=arguments,
            env=variables | command.env,
            confinement=self.sandbox.confinement(login.user, workdir),
            bounds=self.bounds(command.timeout_s, patience_s),
        )

    async def result(self, key: str, ended: Exit, baseline: Baseline, alone: bool) -> calls.Result:
        """`alone` says that no other command ran beside it, whose kill it could be blamed for."""
        await self.sandbox.count()
        killed = self._own_oom_kills() > baseline.oom_kills
        if error := ended.setup_error:
            complaint = f"can't {error.filename}: {error.strerror}"
            if error.errno not in _BAD_FOLDER:
                raise DSecError(f"the command could not be started: {complaint}")
            text = f"{complaint}\n".encode()
            said = calls.Output(data=text, head_bytes=len(text), total_bytes=len(text))
            return calls.Result(exit_code=_CANNOT_EXECUTE, stderr=said)
        if ended.code:
            self.check_disk(ended.started_at)
        timed_out = ended.cause is Cause.TIMEOUT
        if timed_out and not killed:
            await self._check_starvation(ended, baseline)
        agent = self.sandbox.agent
        return calls.Result(
            exit_code=ended.code,
            stdout=await agent.whole_output(key, "stdout", ended.stdout, self.output_bytes),
            stderr=await agent.whole_output(key, "stderr", ended.stderr, self.output_bytes),
            timed_out=timed_out,
            oom_killed=killed and (alone or ended.code != 0),
            duration_s=ended.duration_s,
        )

    async def _check_starvation(self, ended: Exit, baseline: Baseline) -> None:
        if baseline.cpu_seconds is not None:
            used_s = (self.sandbox.usage().cpu_seconds or 0) - baseline.cpu_seconds
            if was_starved(ended, used_s, self.cpu_millis):
                raise Starved("the command spent most of its timeout waiting for a busy CPU")
        if await self.faults.took_the_time(ended, self.paused_s()):
            raise Starved("the command spent most of its timeout waiting for the store")

    def _own_oom_kills(self) -> int:
        kills = self.sandbox.oom_kills()
        if kills.node:
            self.on_node_shortage()
            raise SandboxEnded(f"the sandbox has ended: {' '.join(NODE_RAN_OUT)}")
        return kills.own
