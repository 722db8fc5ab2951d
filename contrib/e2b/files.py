"""The service `filesystem.Filesystem`, and `/files`. Each acts with its user's rights."""

import errno
import os
import posixpath
from collections.abc import AsyncIterator
from contextlib import aclosing
from datetime import UTC, datetime
from typing import NamedTuple

from aiohttp import BodyPartReader, web

from dsec.calls import CHUNK_BYTES
from dsec.contrib import as_user
from dsec.contrib.e2b.guests import Gateway
from dsec.contrib.e2b.wire import Message, read_unary, unsupported, user_of
from dsec.serving import json_response
from libdsec import DSecError, InvalidRequest, Sandbox

_FIELDS = ("%p", "%y", "%Y", "%s", "%m", "%M", "%u", "%g", "%T@", "%l")
_PRINT = "-printf '" + "".join(rf"{each}\0" for each in _FIELDS) + "'"
_STAT = f'find "$1" -maxdepth 0 {_PRINT}'
_LIST = f'find "${{1%/}}/" -mindepth 1 -maxdepth "$2" {_PRINT}'
_MAKE = f'mkdir -p "${{1%/*}}/" && mkdir "$1" && {_STAT}'
_MOVE = f'[ ! -e "$1" ] || mkdir -p "${{2%/*}}/"; mv -T "$1" "$2" && shift && {_STAT}'
_TYPES = {"d": "FILE_TYPE_DIRECTORY", "f": "FILE_TYPE_FILE"}


class Request(Message):
    path: str = ""
    depth: int = 1
    source: str = ""
    destination: str = ""


class _Visit(NamedTuple):
    sandbox: Sandbox
    user: str | None

    async def absolute(self, path: str) -> str:
        if not path.startswith("/"):
            said = await self.run(r'printf "%s\0%s" "$PWD" "$HOME"', path)
            folder, _, home = said.partition("\0")
            is_in_home = path.partition("/")[0] == "~"
            path = home + path[1:] if is_in_home else posixpath.join(folder, path)
        return posixpath.normpath(path)

    async def run(self, script: str, *arguments: str) -> str:
        said = await as_user.script(self.sandbox, script, *arguments, user=self.user)
        return said.decode(errors="replace")


async def download(gateway: Gateway, http: web.Request) -> web.StreamResponse:
    visit = await _visit(gateway, http)
    path = await visit.absolute(http.query.get("path", ""))
    response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
    try:
        async with aclosing(as_user.read(visit.sandbox, path, visit.user)) as pieces:
            async for piece in pieces:
                await response.prepare(http)
                await response.write(piece)
    except (DSecError, OSError):
        if not response.prepared:
            raise
        if http.transport:
            http.transport.abort()  # Or a part of the file would pass for the whole.
    return response


async def upload(gateway: Gateway, http: web.Request) -> web.Response:
    visit, written = await _visit(gateway, http), []
    if any(name.lower().startswith("x-metadata-") for name in http.headers):
        raise unsupported("a file's metadata")

    async def write(name: str | None, pieces: AsyncIterator[bytes]) -> None:
        if not name:
            raise InvalidRequest("the upload names no path")
        path = await visit.absolute(name)
        await as_user.write(visit.sandbox, path, pieces, visit.user)
        written.append({"name": posixpath.basename(path), "type": "file", "path": path})

    if http.content_type != "multipart/form-data":
        await write(http.query.get("path"), http.content.iter_chunked(CHUNK_BYTES))
        return json_response(written)
    try:
        async for part in await http.multipart():
            if isinstance(part, BodyPartReader) and part.name == "file":
                await write(http.query.get("path") or _file_name(part), _pieces(part))
    except ValueError as error:
        raise InvalidRequest(f"bad multipart upload: {error}") from None
    return json_response(written)


async def stat(gateway: Gateway, http: web.Request) -> web.Response:
    visit, request = await _asked(gateway, http)
    try:
        return _one_entry(await visit.run(_STAT, await visit.absolute(request.path)))
    except NotADirectoryError as error:
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), error.filename) from None


async def list_folder(gateway: Gateway, http: web.Request) -> web.Response:
    visit, request = await _asked(gateway, http)
    said = await visit.run(_LIST, await visit.absolute(request.path), str(max(request.depth, 1)))
    return json_response({"entries": _entries(said)})


async def make_folder(gateway: Gateway, http: web.Request) -> web.Response:
    visit, request = await _asked(gateway, http)
    path = await visit.absolute(request.path)
    try:
        return _one_entry(await visit.run(_MAKE, path))
    except FileExistsError:
        await visit.run(_STAT, f"{path}/")  # It is no success if that is a file.
        raise


async def move(gateway: Gateway, http: web.Request) -> web.Response:
    visit, request = await _asked(gateway, http)
    paths = [await visit.absolute(path) for path in (request.source, request.destination)]
    return _one_entry(await visit.run(_MOVE, *paths))


async def remove(gateway: Gateway, http: web.Request) -> web.Response:
    visit, request = await _asked(gateway, http)
    if not request.path:
        raise InvalidRequest("say which path to remove")
    await visit.run('rm -rf "$1"', await visit.absolute(request.path))
    return json_response({})


async def _visit(gateway: Gateway, http: web.Request) -> _Visit:
    if "signature" in http.query:
        raise unsupported("upload_url and download_url")
    return _Visit((await gateway.enter(http))[1], user_of(http))


async def _asked(gateway: Gateway, http: web.Request) -> tuple[_Visit, Request]:
    return await _visit(gateway, http), await read_unary(http, Request)


def _file_name(part: BodyPartReader) -> str:
    """`part.filename` would drop a path's first slash."""
    _, found, rest = part.headers.get("Content-Disposition", "").partition('; filename="')
    return rest.removesuffix('"').replace("%22", '"').replace("\\\\", "\\") if found else ""


async def _pieces(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        yield await part.read_chunk(CHUNK_BYTES)


def _one_entry(said: str) -> web.Response:
    return json_response({"entry": _entries(said)[0]})


def _entries(said: str) -> list[dict[str, object]]:
    words, width = said.split("\0")[:-1], len(_FIELDS)
    rows = sorted(words[at : at + width] for at in range(0, len(words), width))
    return [
        {
            "name": posixpath.basename(path),
            "path": path,
            "type": _TYPES.get(followed, "FILE_TYPE_SYMLINK" if kind == "l" else _TYPES["f"]),
            "size": size,
            "mode": int(mode, 8),
            "permissions": letters,
            "owner": owner,
            "group": group,
            "modifiedTime": datetime.fromtimestamp(float(changed_at), UTC),
            "isSymlink": kind == "l",
            "symlinkTarget": target or None,
        }
        for path, kind, followed, size, mode, letters, owner, group, changed_at, target in rows
    ]
