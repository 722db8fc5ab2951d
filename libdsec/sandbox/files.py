"""Reads and writes files in a sandbox, several chunks at a time."""

import os
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from dsec import calls
from dsec.calls import CHUNK_BYTES
from dsec.errors import LimitExceeded
from libdsec.sandbox.channel import Channel
from libdsec.sandbox.pipeline import Pipeline

# Enough to keep the client, the node and the agent all busy.
CHUNKS_IN_FLIGHT = 4


async def read_chunks(channel: Channel, path: bytes) -> AsyncGenerator[calls.Entry]:
    """A file's parts in order: at least one, each with the size that the file had then."""

    async def read(offset: int) -> calls.Entry:
        return await channel.call(calls.ReadFile(path=path, offset=offset), calls.Entry)

    part = await read(0)
    offset = len(part.data)
    yield part
    # The size is only a hint: a file may grow or shrink, and those of /proc claim to be empty.
    while len(part.data) == CHUNK_BYTES or (part.data and offset < part.size_bytes):
        async with Pipeline[calls.Entry](CHUNKS_IN_FLIGHT) as ahead:
            asked = offset
            while True:
                while not ahead or (not ahead.is_full and asked <= part.size_bytes):
                    ahead.add(read(asked))
                    asked += CHUNK_BYTES
                part = await ahead.next()
                offset += len(part.data)
                yield part
                if len(part.data) != CHUNK_BYTES:
                    break  # Those still in flight would leave a gap.


async def read_file(channel: Channel, path: bytes, max_bytes: int) -> bytes:
    parts, total_bytes = [], 0
    async with aclosing(read_chunks(channel, path)) as chunks:
        async for part in chunks:
            total_bytes += len(part.data)
            if max(total_bytes, part.size_bytes) > max_bytes:
                raise LimitExceeded(
                    f"{os.fsdecode(path)!r} is larger than max_bytes, which is {max_bytes:,}"
                )
            parts.append(part.data)
    return b"".join(parts)


async def write_file(channel: Channel, path: bytes, data: bytes, mode: int | None) -> None:
    async with Pipeline[None](CHUNKS_IN_FLIGHT) as sent:
        for part, stands_alone in _parts(path, data, mode):
            await send_entries(channel, sent, [part], stands_alone=stands_alone)


def _parts(path: bytes, data: bytes, mode: int | None) -> Iterator[tuple[calls.Entry, bool]]:
    for offset in range(0, len(data) or 1, CHUNK_BYTES):
        is_last = offset + CHUNK_BYTES >= len(data)
        piece = data[offset : offset + CHUNK_BYTES]
        entry = calls.Entry(path=path, data=piece, offset=offset, mode=mode if is_last else None)
        yield entry, is_last or offset == 0


async def send_entries(
    channel: Channel, sent: Pipeline[None], entries: list[calls.Entry], *, stands_alone: bool
) -> None:
    """A call that is sent again may land after later ones, so one whose order matters stands alone.

    A file's first part empties it, for one, and its last part sets its time.
    """
    call = calls.WriteEntries(entries=entries)
    if stands_alone:
        await sent.drain()
        await channel.do(call)
    else:
        await sent.make_room()
        sent.add(channel.do(call))
