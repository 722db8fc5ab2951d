"""E2B's errors, and the Connect protocol in its JSON form."""

import base64
import errno
import struct
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import msgspec
from aiohttp import web

from dsec.contrib.gateway import Body, decode
from dsec.units import MIB
from libdsec import DSecError, InvalidRequest, LimitExceeded, SandboxEnded, Unsupported

# Of a request that is not a file.
MAX_MESSAGE_BYTES = 16 * MIB
STREAM_TYPE = "application/connect+json"

_HEADER = struct.Struct(">BI")
_END_OF_STREAM = 2
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "already_exists",
    501: "unimplemented",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
    507: "resource_exhausted",
}
_STATUS_OF_ERRNO = {
    errno.ENOENT: 404,
    errno.EEXIST: 409,
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), 403),
    **dict.fromkeys((errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ENOTEMPTY), 400),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), 507),
}


class Message(msgspec.Struct, kw_only=True, rename="camel"):
    """The base of what clients send."""


def unsupported(what: str) -> Unsupported:
    return Unsupported(f"DSec's E2B gateway does not support {what}")


def describe(error: DSecError | OSError, *, inside: bool) -> tuple[int, str]:
    """Its HTTP status and text. `inside` is for the API of the daemon in a sandbox."""
    if isinstance(error, SandboxEnded):
        text = str(error) if "was not found" in str(error) else f"it was not found: {error}"
        return 502 if inside else 404, text
    if isinstance(error, Unsupported):
        return 501, str(error)
    if isinstance(error, DSecError):
        # To the client a 409 means that all is as it wished.
        status = {409: 500, 413: 400, 507: 500}.get(error.http_status, error.http_status)
        return status, str(error)
    return _STATUS_OF_ERRNO.get(error.errno or 0, 500), f"{error.filename}: {error.strerror}"


def connect_error(status: int, text: str) -> dict[str, str]:
    return {"code": _CODES.get(status, "internal"), "message": text}


def user_of(http: web.Request) -> str | None:
    """Whom a command or a file call runs as. None is the image's user."""
    scheme, _, value = http.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return http.query.get("username") or None
    try:
        return base64.b64decode(value).decode().partition(":")[0] or None
    except ValueError:
        raise InvalidRequest("the Authorization header names no user") from None


async def read_unary(http: web.Request, kind: type[Body]) -> Body:
    if http.content_type.endswith("proto"):
        raise unsupported("binary Protobuf; send JSON")
    try:
        return decode(await http.read(), kind)
    except web.HTTPRequestEntityTooLarge:
        raise _too_large() from None


async def read_stream(http: web.Request, kind: type[Body]) -> AsyncGenerator[Body]:
    if http.content_type != STREAM_TYPE:
        raise unsupported(f"streams of {http.content_type}; send {STREAM_TYPE}")
    try:
        while first := await http.content.read(1):
            flags, size = _HEADER.unpack(first + await http.content.readexactly(_HEADER.size - 1))
            if flags:
                raise unsupported("compressed messages")
            if size > MAX_MESSAGE_BYTES:
                raise _too_large()
            yield decode(await http.content.readexactly(size), kind)
    except EOFError:
        raise InvalidRequest("the stream ends in the middle of a message") from None


async def read_first(http: web.Request, kind: type[Body]) -> Body:
    async with aclosing(read_stream(http, kind)) as messages:
        async for message in messages:
            return message
    raise InvalidRequest("the stream holds no message")


def _too_large() -> LimitExceeded:
    return LimitExceeded(f"a message may be {MAX_MESSAGE_BYTES // MIB}M at most")


class Replies:
    """A stream to a client, who may leave at any time."""

    def __init__(self) -> None:
        self.response = web.StreamResponse(headers={"Content-Type": STREAM_TYPE})

    async def send(self, message: object, flags: int = 0) -> None:
        data = msgspec.json.encode(message)
        with suppress(ConnectionError, RuntimeError):  # The second is for a write after the end.
            await self.response.write(_HEADER.pack(flags, len(data)) + data)

    async def end(self, error: dict[str, str] | None = None) -> web.StreamResponse:
        await self.send({"error": error} if error else {}, _END_OF_STREAM)
        return self.response
