"""A command on its way in, and its result on the way out."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from dsec import calls
from dsec.errors import InvalidRequest
from libdsec import checks
from libdsec.sandbox.channel import Channel

_Reply = TypeVar("_Reply")


@dataclass(frozen=True, kw_only=True)
class CommandResult:
    """How a command ended. Failing and timing out are results, not errors."""

    # 128 plus the number of the signal, if one ended it.
    exit_code: int
    stdout_bytes: bytes = b""
    stderr_bytes: bytes = b""
    timed_out: bool = False
    oom_killed: bool = False
    # A stream was longer than the cluster keeps, and is its head and its tail, joined.
    truncated: bool = False
    # In seconds.
    duration: float = 0.0
    # A FnCall's code did not compile, and all of this is the compiler's.
    compile_failed: bool = False

    @cached_property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


def result_from(result: calls.Result) -> CommandResult:
    out, err = result.stdout, result.stderr
    return CommandResult(
        exit_code=result.exit_code,
        stdout_bytes=out.data,
        stderr_bytes=err.data,
        timed_out=result.timed_out,
        oom_killed=result.oom_killed,
        truncated=out.total_bytes > len(out.data) or err.total_bytes > len(err.data),
        duration=result.duration_s,
        compile_failed=result.compile_failed,
    )


def new_command(
    script: str | None,
    argv: tuple[str, ...],
    timeout: float | None,
    cwd: checks.StrPath | None,
    env: Mapping[str, str] | None,
    user: str | int | None,
) -> calls.Command:
    return calls.Command(
        script=script,
        argv=argv,
        cwd=None if cwd is None else checks.word("cwd", cwd),
        env={} if env is None else checks.pairs("env", env),
        user=None if user is None else checks.user("user", user),
        timeout_s=checks.timeout_s(timeout),
    )


def checked_argv(argv: object) -> tuple[str, ...]:
    if isinstance(argv, str | bytes) or not isinstance(argv, Iterable):
        raise InvalidRequest("argv must be a list, such as ['ls', '-l']; run_shell takes a string")
    words = tuple(
        word if word == "" else checks.word(f"argv[{place}]", word)
        for place, word in enumerate(argv)
    )
    if not (words and words[0]):
        raise InvalidRequest("argv names no program")
    return words


async def launch(
    channel: Channel,
    call: calls.Run | calls.Start | calls.OpenShell | calls.RunInShell,
    reply: type[_Reply],
    *,
    keyed: bool,
) -> _Reply:
    """If the caller is cancelled, only a command that it gave a key lives on, to be found again."""
    try:
        return await channel.call(call, reply)
    except asyncio.CancelledError:
        if not keyed:
            await channel.kill_orphan(call.key)
        raise
