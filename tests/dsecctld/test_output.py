import asyncio
import io
import random
import time

import pytest

from dsec import api
from dsec.errors import NotFound
from dsec.link import KeptOutput
from dsec.states import State
from dsec.store.folder import FolderStore
from dsec.store.keys import collected_key, output_key
from dsec.tickets import verify_ticket
from dsec.units import MIB


def inline(data):
    return KeptOutput(total_bytes=len(data), kept_bytes=len(data), inline=data)


async def test_output_waits_for_a_start_then_gives_a_ticket_and_then_the_bytes(rig):
    await rig.submit(retries=1)
    chunk = await rig.call(api.OUTPUT, job_id=1, index=0)
    assert (chunk.attempt, chunk.end, chunk.ticket) == (0, False, None)
    waiting = asyncio.create_task(rig.call(api.OUTPUT, job_id=1, index=0, wait_s=30))
    node = await rig.node()
    attempt = await node.start()
    ticket = (await waiting).ticket
    assert ticket.url == "unix:///node.sock"
    assert verify_ticket(node.welcome.ticket_key, ticket.token, time.time()) == attempt

    await node.end(attempt, State.FAILED, stdout=inline(b"one"), stderr=inline(b"\xff"))
    await node.run(stdout=inline(b"two"))
    for query, data in [
        ({}, b"two"),
        ({"offset": 2}, b"o"),
        ({"offset": 9}, b""),
        ({"attempt": 1}, b"one"),
        ({"attempt": 1, "stream": "stderr"}, b"\xff"),
    ]:
        chunk = await rig.call(api.OUTPUT, job_id=1, index=0, **query)
        assert (chunk.data, chunk.end) == (data, True)
    for number in (3, 2**61):
        with pytest.raises(NotFound, match="no attempt"):
            await rig.call(api.OUTPUT, job_id=1, index=0, attempt=number)


async def test_long_output_comes_from_the_store_in_chunks_that_skip_what_was_dropped(rig):
    node = await rig.node()
    await rig.submit()
    attempt = await node.start()
    kept = random.Random(0).randbytes(3 * MIB)
    FolderStore(rig.home.store).put(output_key(attempt, "stdout"), io.BytesIO(kept))
    half = len(kept) // 2
    await node.end(
        attempt, stdout=KeptOutput(total_bytes=10 * MIB, kept_bytes=len(kept), head_bytes=half)
    )
    chunks = [await rig.call(api.OUTPUT, job_id=1, index=0)]
    while not chunks[-1].end:
        offset = chunks[-1].offset + len(chunks[-1].data)
        chunks.append(await rig.call(api.OUTPUT, job_id=1, index=0, offset=offset))
    assert [chunk.offset for chunk in chunks] == [0, MIB, 10 * MIB - half, 11 * MIB - half]
    assert b"".join(chunk.data for chunk in chunks) == kept


async def test_the_output_of_a_task_that_never_ran_is_empty_and_over(rig):
    await rig.submit()
    waiting = asyncio.create_task(rig.call(api.OUTPUT, job_id=1, index=0, wait_s=30))
    await rig.steer("cancel", 1)
    assert await waiting == api.OutputChunk(attempt=0, offset=0, data=b"", end=True)


async def test_collected_files_come_from_the_store_once_the_task_has_ended(rig):
    node = await rig.node()
    await rig.submit()
    attempt = await node.start()
    archive = random.Random(0).randbytes(2 * MIB + 1)
    FolderStore(rig.home.store).put(collected_key(attempt), io.BytesIO(archive))
    with pytest.raises(NotFound, match="no collected files"):
        await rig.call(api.COLLECTED, job_id=1, index=0)
    await node.end(attempt, collected_files=1)
    assert await rig.call(api.COLLECTED, job_id=1, index=0) == archive
