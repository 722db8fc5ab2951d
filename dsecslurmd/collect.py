"""Copies the files that `--collect` names out of a sandbox, into a tar archive."""

import asyncio
import errno
import posixpath
import stat
import tarfile
from collections.abc import AsyncIterator
from fnmatch import fnmatchcase
from typing import IO

from dsec.backends.agent.messages import FileStatus
from dsec.backends.agent.protocol import Agent
from dsec.config import Limits
from dsec.dsecslurmd.verdict import PLATFORM_ERRNOS
from dsec.errors import LimitExceeded
from dsec.units import format_size

# Bounds the search, which a task could otherwise make endless.
_MAX_ENTRIES_SEARCHED = 1_000_000
_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")


class Collector:
    """A glob is as in a shell, with `**`. A folder that matches brings all the files below it."""

    def __init__(self, agent: Agent, workdir: str, limits: Limits, archive: IO[bytes]) -> None:
        self._agent = agent
        self._workdir = workdir
        self._limits = limits
        self._archive = archive
        self._names: set[str] = set()
        self._size_bytes = 0
        self._entries_searched = 0

    @property
    def count(self) -> int:
        return len(self._names)

    async def collect(self, globs: tuple[str, ...]) -> None:
        """Past a limit it raises `LimitExceeded`, and the archive holds what came before."""
        try:
            for glob in globs:
                parts = [
                    part for part in posixpath.normpath(glob).split("/") if part not in ("", ".")
                ]
                start = "/" if glob.startswith("/") else self._workdir
                async for path in self._search(start, parts):
                    await self._add(posixpath.normpath(path))
        finally:
            self._archive.write(bytes(2 * tarfile.BLOCKSIZE))

    async def _search(self, start: str, parts: list[str]) -> AsyncIterator[str]:
        """Paths that may be regular files. Symlinks are followed only where a glob names them."""
        todo = [(start, parts)]
        while todo:
            path, rest = todo.pop()
            if rest and not set("*?[") & set(rest[0]):
                todo.append((posixpath.join(path, rest[0]), rest[1:]))
                continue
            if not rest:
                yield path
            elif rest[0] == "**":
                todo.append((path, rest[1:]))
                if len(rest) == 1:
                    continue
            for name, status in sorted(await self._entries(path), reverse=True):
                child, is_folder = posixpath.join(path, name), stat.S_ISDIR(status.mode)
                if child in _KERNEL_FOLDERS or not (is_folder or stat.S_ISREG(status.mode)):
                    continue
                if not rest or rest[0] == "**":
                    todo += [(child, rest)] if is_folder or not rest else []
                elif fnmatchcase(name, rest[0]) and (name[0] != "." or rest[0][0] == "."):
                    todo.append((child, rest[1:]))

    async def _entries(self, path: str) -> list[tuple[str, FileStatus]]:
        entries: list[tuple[str, FileStatus]] = []
        try:
            page, position = await self._agent.list_folder(path, 0)
            while page:
                entries += page
                self._entries_searched += len(page)
                if self._entries_searched > _MAX_ENTRIES_SEARCHED:
                    raise LimitExceeded(f"--collect searched over {_MAX_ENTRIES_SEARCHED} entries")
                page, position = await self._agent.list_folder(path, position)
        except OSError as error:
            if error.errno in PLATFORM_ERRNOS:
                raise
        return entries

    async def _add(self, path: str) -> None:
        name = path.removeprefix(self._workdir.rstrip("/") + "/").lstrip("/")
        if name in self._names:
            return
        try:
            status, data = await self._agent.read_file(path, follow=False)
        except OSError as error:
            if error.errno in PLATFORM_ERRNOS:
                raise
            return
        self._size_bytes += status.size_bytes
        if self._size_bytes > self._limits.collect_bytes:
            limit = format_size(self._limits.collect_bytes)
            raise LimitExceeded(f"the collected files are over the limit of {limit}")
        if self.count >= self._limits.collect_files:
            raise LimitExceeded(f"over the limit of {self._limits.collect_files} collected files")
        member = tarfile.TarInfo(name)
        member.size, member.mode, member.mtime = (
            status.size_bytes,
            status.mode & 0o777,
            status.mtime_ns // 10**9,
        )
        self._archive.write(member.tobuf())
        copied = 0
        while data := data[: member.size - copied]:
            copied += await asyncio.to_thread(self._archive.write, data)
            if copied < member.size:
                _, data = await self._agent.read_file(path, copied, follow=False)
        if copied < member.size:
            # Only a file in a shared folder can change now.
            raise OSError(errno.ESTALE, "it shrank while it was read", f"collect {path}")
        self._archive.write(bytes(-member.size % tarfile.BLOCKSIZE))
        self._names.add(name)
