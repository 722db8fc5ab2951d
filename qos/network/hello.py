"""Reads the server's name from the start of a TLS connection, which then goes on untouched."""

import asyncio
import io

HANDSHAKE = b"\x16"
_CLIENT_HELLO, _SERVER_NAME = 1, 0
_MAX_HELLO_BYTES, _MAX_RECORDS = 64 * 1024, 64


async def read_hello(reader: asyncio.StreamReader) -> tuple[str, bytes]:
    """After the first byte. Returns the name, empty if there is not just one, and all it read."""
    raw, hello = bytearray(), b""
    for _ in range(_MAX_RECORDS):
        head = await reader.readexactly(5) if raw else HANDSHAKE + await reader.readexactly(4)
        if head[:1] != HANDSHAKE or len(raw) > _MAX_HELLO_BYTES:
            break
        body = await reader.readexactly(int.from_bytes(head[3:]))
        raw, hello = raw + head + body, hello + body
        if len(hello) >= 4 + int.from_bytes(hello[1:4]):
            return server_name(hello), bytes(raw)
    return "", b""


def server_name(hello: bytes) -> str:
    if hello[0] != _CLIENT_HELLO:
        return ""
    fields = io.BytesIO(hello[4 : 4 + int.from_bytes(hello[1:4])])
    fields.read(2 + 32)  # The version and the random bytes.
    for length_bytes in (1, 2, 1):  # The session, the ciphers and the compressions.
        _field(fields, length_bytes)
    extensions, lists = io.BytesIO(_field(fields, 2)), []
    while kind := extensions.read(2):
        data = _field(extensions, 2)
        if int.from_bytes(kind) == _SERVER_NAME:
            lists.append(data)
    # With two, the server might go by the one that was not checked.
    if len(lists) != 1 or int.from_bytes(lists[0][3:5]) != len(lists[0]) - 5:
        return ""
    return lists[0][5:].decode("latin-1").lower()


def _field(stream: io.BytesIO, length_bytes: int) -> bytes:
    return stream.read(int.from_bytes(stream.read(length_bytes)))
