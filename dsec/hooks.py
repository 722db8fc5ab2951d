"""Runs a site's own program for a daemon, within a bound on its time and its output."""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Self

from dsec.units import KIB, format_duration

_KEPT_BYTES = 256 * KIB
_MAX_REASON_CHARACTERS = 300


class HookFailed(Exception):
    pass


async def run_hook(
    argv: Sequence[str],
    variables: Mapping[str, str],
    timeout_s: float,
    stdin: bytes = b"",
    *,
    inherit: bool = True,
) -> str:
    """Returns its standard output. What it leaves in the background lives on, if it succeeds."""
    with ExitStack() as stack:
        out, err = stack.enter_context(_Tail()), stack.enter_context(_Tail())
        source = stack.enter_context(open(os.memfd_create("stdin"), "w+b"))  # noqa: ASYNC230
        source.write(stdin)
        source.seek(0)
        try:
            process = await asyncio.create_subprocess_exec(
                *argv,
                stdin=source.fileno(),
                stdout=out.sink,
                stderr=err.sink,
                env={**os.environ, **variables} if inherit else dict(variables),
                start_new_session=True,
            )
        except OSError as error:
            raise HookFailed(f"can't run {argv[0]}: {error.strerror}") from None
        try:
            async with asyncio.timeout(timeout_s):
                code = await process.wait()
        except TimeoutError:
            raise HookFailed(f"{argv[0]} took more than {format_duration(timeout_s)}") from None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        if code:
            how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
            said = last_line(err.text()) or last_line(out.text())
            raise HookFailed(said or f"{argv[0]} {how}")
        return out.text()


class _Tail:
    """The end of what goes into a pipe. Nobody waits for that to close: a child may hold it."""

    def __enter__(self) -> Self:
        self._source, self.sink = os.pipe()
        self._kept = b""
        os.set_blocking(self._source, False)
        asyncio.get_running_loop().add_reader(self._source, self._read)
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.get_running_loop().remove_reader(self._source)
        os.close(self._source)
        os.close(self.sink)

    def text(self) -> str:
        self._read()
        return self._kept.decode(errors="replace")

    def _read(self) -> None:
        with suppress(BlockingIOError):
            self._kept = (self._kept + os.read(self._source, _KEPT_BYTES))[-_KEPT_BYTES:]


def last_line(text: str) -> str:
    line = "".join(text.strip().splitlines()[-1:]).strip()[:_MAX_REASON_CHARACTERS]
    return "".join(character if character.isprintable() else " " for character in line)
