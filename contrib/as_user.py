"""Reads and writes files with one user's rights, where the file calls of `Sandbox` have root's.

They are commands, so the image needs /bin/sh, cat and mkdir.
"""

import asyncio
import errno
import os
import posixpath
from collections.abc import AsyncGenerator, AsyncIterable

from libdsec import CommandResult, DSecError, Process, Sandbox

# Fixed, so that no user of the sandbox can plant a `cat` for root, and so that errors can be read.
_VARIABLES = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C"}
# What one call carries with room to spare.
INLINE_BYTES = 8 * 2**20
# Someone may have put a pipe in a file's place.
_TIMEOUT_S = 600
# To cat, a path of "-" would be its input.
_READ = 'case $1 in -) set ./-; esac; exec cat -- "$1"'
_WRITE = '{ [ -e "$2" ] || mkdir -p -- "$2"; } && cat > "$1"'
_ERRNOS = {os.strerror(number): number for number in errno.errorcode} | {
    "Directory nonexistent": errno.ENOTDIR  # dash's own words
}


async def script(
    sandbox: Sandbox, text: str, path: str, *more: str, user: str | None, stdin: bytes = b""
) -> bytes:
    """Run shell `text` with `path` as $1. Returns its output, or raises its `OSError`."""
    argv = _argv(text, path, *more)
    result = await sandbox.exec(argv, _TIMEOUT_S, env=_VARIABLES, user=user, stdin=stdin)
    _check(result, path)
    if result.truncated:
        raise OSError(errno.EFBIG, "the answer is longer than the cluster keeps", path)
    return result.stdout_bytes


async def read(sandbox: Sandbox, path: str, user: str | None) -> AsyncGenerator[bytes]:
    async with await _start(sandbox, _READ, path, user=user) as process:
        async for piece in process.stdout:
            yield piece
        _check(await process.wait(), path)
        if process.dropped_bytes:
            raise DSecError(f"{path} was read too slowly, and a part of it was skipped")


async def write(
    sandbox: Sandbox, path: str, content: bytes | AsyncIterable[bytes], user: str | None
) -> None:
    """Missing folders are made."""
    folder = posixpath.dirname(path) or "."
    if isinstance(content, bytes) and len(content) <= INLINE_BYTES:
        await script(sandbox, _WRITE, path, folder, user=user, stdin=content)
        return
    async with await _start(sandbox, _WRITE, path, folder, user=user) as process:
        _check(await feed(process, content), path)


async def feed(process: Process, content: bytes | AsyncIterable[bytes]) -> CommandResult:
    """Give it all its input, of which it need not read all, and wait for its end."""
    # Begun first, or a process that writes much would wait for a reader.
    result = asyncio.create_task(process.wait())
    try:
        if isinstance(content, bytes):
            await process.write(content)
        else:
            async for piece in content:
                await process.write(piece)
        await process.close_stdin()
        return await result
    finally:
        result.cancel()


async def _start(sandbox: Sandbox, text: str, *arguments: str, user: str | None) -> Process:
    return await sandbox.start(_argv(text, *arguments), _TIMEOUT_S, env=_VARIABLES, user=user)


def _argv(text: str, *arguments: str) -> list[str]:
    return ["/bin/sh", "-c", text, "sh", *arguments]


def _check(result: CommandResult, path: str) -> None:
    if result.timed_out:
        raise OSError(errno.ETIMEDOUT, f"not done after {_TIMEOUT_S} seconds", path)
    if result.exit_code:
        said = result.stderr.strip()
        cause = said.rpartition(": ")[2]
        if number := _ERRNOS.get(cause):
            raise OSError(number, os.strerror(number), path)
        raise OSError(errno.EIO, said or f"exit code {result.exit_code}", path)
