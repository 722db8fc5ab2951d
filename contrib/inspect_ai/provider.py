"""One sandbox for each of Inspect's samples.

A failure of the platform stays a `DSecError`, so the sample is an error and gets no score.
"""

import asyncio
import errno
import os
import shlex
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from dsec.contrib import as_user
from dsec.contrib.inspect_ai.config import DSecConfig, run_args
from libdsec import DSecClient, InvalidRequest, Sandbox, SandboxEnded, State, Unsupported

_NAME = "inspect"
_CANNOT_EXECUTE = 126

# All samples share one, which closes with its loop.
_clients: WeakKeyDictionary[asyncio.AbstractEventLoop, DSecClient] = WeakKeyDictionary()


@sandboxenv(name="dsec")
class DSecSandboxEnvironment(SandboxEnvironment):
    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self.sandbox = sandbox

    @classmethod
    def config_files(cls) -> list[str]:
        """A Dockerfile is found so that it is refused, and the task not run on another image."""
        return [
            "compose.yaml",
            "compose.yml",
            "docker-compose.yaml",
            "docker-compose.yml",
            "Dockerfile",
        ]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> DSecConfig:
        return DSecConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: object) -> None:
        """A bad config, or no cluster, fails the task once and not each sample."""
        run_args(config)
        await _client()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: object, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        args = replace(run_args(config), name=_NAME, labels={"task": task_name})
        return {"default": cls(await (await _client()).run_container(args))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: object,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                await environment.as_type(cls).sandbox.stop()

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:  # noqa: A002
        count = await (await _client()).stop(*filter(None, [id]), name=_NAME)
        print(f"Stopped {count} of Inspect's sandboxes.")

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        words = ["dexec", "-t", *(["--user", user] if user else []), self.sandbox.id, "--", "bash"]
        return SandboxConnection(type="dsec", command=shlex.join(words), container=self.sandbox.id)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,  # noqa: A002
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """A command that timed out is never run again."""
        stdin = input.encode() if isinstance(input, str) else input or b""
        with _as_inspects_errors(user, *cmd):
            if len(stdin) <= as_user.INLINE_BYTES:
                result = await self.sandbox.exec(
                    cmd, timeout, cwd=cwd, env=env, user=user, stdin=stdin
                )
            else:
                process = await self.sandbox.start(cmd, timeout, cwd=cwd, env=env, user=user)
                async with process:  # Killed if the sample is cancelled.
                    result = await as_user.feed(process, stdin)
        if result.timed_out:
            message = f"the command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, result.stdout + result.stderr, reason="command")
        denied = os.strerror(errno.EACCES)
        if result.exit_code == _CANNOT_EXECUTE and result.stderr == f"{cmd[0]}: {denied}\n":
            raise PermissionError(errno.EACCES, denied, cmd[0])
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        if result.truncated:
            kept_bytes = max(len(result.stdout_bytes), len(result.stderr_bytes))
            raise OutputLimitExceededError(f"{kept_bytes} bytes", result.stdout + result.stderr)
        return ExecResult(
            success=result.exit_code == 0,
            returncode=result.exit_code,
            stdout=result.stdout_bytes[-limit:].decode(errors="replace"),
            stderr=result.stderr_bytes[-limit:].decode(errors="replace"),
        )

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _as_inspects_errors(user, file):
            data = contents.encode() if isinstance(contents, str) else contents
            await as_user.write(self.sandbox, file, data, user)

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        data = bytearray()
        with _as_inspects_errors(user, file):
            async with aclosing(as_user.read(self.sandbox, file, user)) as pieces:
                async for piece in pieces:
                    data += piece
                    if len(data) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
                        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
                        raise OutputLimitExceededError(limit, None)
        return data.decode() if text else bytes(data)


async def _client() -> DSecClient:
    loop = asyncio.get_running_loop()
    if loop not in _clients:
        await (client := DSecClient()).open()
        if _clients.setdefault(loop, client) is not client:
            await client.close()
    return _clients[loop]


@contextmanager
def _as_inspects_errors(user: str | None, *words: str) -> Iterator[None]:
    """For what the model may have caused, which Inspect shows it as a tool's error."""
    if any("\0" in word for word in words):
        raise ValueError("embedded null byte")
    try:
        yield
    except (InvalidRequest, Unsupported) as error:
        if user and repr(user) in str(error):
            raise SandboxUserUnsupportedError(str(error)) from None
        raise
    except SandboxEnded as error:
        if error.state is State.FAILED:  # It wrote past its disk bound.
            raise SandboxUnavailableError(str(error)) from None
        raise
