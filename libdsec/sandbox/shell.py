"""A shell that lives from one command to the next."""

from contextlib import suppress
from typing import Self

from dsec import calls
from dsec.errors import SandboxEnded
from libdsec import checks
from libdsec.sandbox.channel import Channel
from libdsec.sandbox.command import CommandResult, launch, result_from


class Shell:
    """Comes from `Sandbox.open_shell`. It keeps its folder, variables and functions."""

    def __init__(self, channel: Channel, key: str) -> None:
        self._channel = channel
        self._key = key

    def __repr__(self) -> str:
        return f"<Shell {self._key!r} in sandbox {self._channel.id}>"

    @property
    def key(self) -> str:
        """`open_shell(key=...)` finds this shell again by it."""
        return self._key

    async def run(
        self, cmd: str, timeout: float | None = None, *, key: str | None = None
    ) -> CommandResult:
        """Run `cmd` after those sent before it. Raises `Conflict` once the shell has exited."""
        call = calls.RunInShell(
            key=checks.key_or_random(key),
            shell=self._key,
            script=checks.text("cmd", cmd),
            timeout_s=checks.timeout_s(timeout),
        )
        return result_from(await launch(self._channel, call, calls.Result, keyed=key is not None))

    async def close(self) -> None:
        """Kill the shell and all that it started. Closing twice is harmless."""
        with suppress(SandboxEnded):
            await self._channel.do(calls.Kill(key=self._key))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
