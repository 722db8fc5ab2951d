"""Takes a finished script's result, output and collected files out of its sandbox."""

import asyncio
import errno
import io
import tempfile
from contextlib import suppress
from typing import IO, NamedTuple

import msgspec

from dsec.api import Stream
from dsec.backends.agent.protocol import Agent
from dsec.calls import Output
from dsec.dsecslurmd.collect import Collector
from dsec.dsecslurmd.job import Job
from dsec.dsecslurmd.variables import RESULT_PATH
from dsec.dsecslurmd.verdict import PLATFORM_ERRNOS
from dsec.errors import InvalidRequest, LimitExceeded, Unavailable
from dsec.ids import AttemptId
from dsec.link import INLINE_OUTPUT_BYTES, KeptOutput
from dsec.store.interface import Store
from dsec.store.keys import collected_key, output_key
from dsec.store.threads import off_loop
from dsec.units import format_size

# Deeper JSON than this would overflow the stack of some client that reads it.
_MAX_RESULT_DEPTH = 100
_RETRY_S = 0.5


class Keeper(NamedTuple):
    """Waits for a store that is away, since giving up runs a finished task again."""

    store: Store
    timeout_s: float

    async def put(self, key: str, source: IO[bytes]) -> None:
        def put() -> None:
            source.seek(0)
            self.store.put(key, source)

        failure = self.store.away("it does not answer")
        with suppress(TimeoutError):
            async with asyncio.timeout(self.timeout_s):
                while True:
                    try:
                        return await off_loop(put, None)
                    except Unavailable as error:
                        failure = error
                    await asyncio.sleep(_RETRY_S)
        raise failure


async def read_result(agent: Agent, limit_bytes: int) -> bytes | None:
    """What the task wrote, if anything. A bad result is its own fault: `InvalidRequest`."""
    try:
        status, data = await agent.read_file(RESULT_PATH, follow=False)
    except OSError as error:
        if error.errno == errno.ENOENT:
            return None
        if error.errno in PLATFORM_ERRNOS:
            raise
        raise InvalidRequest("$DSEC_RESULT is not a regular file") from None
    if status.size_bytes > limit_bytes:
        raise InvalidRequest(f"$DSEC_RESULT is over the limit of {format_size(limit_bytes)}")
    while len(data) < status.size_bytes:
        _, more = await agent.read_file(RESULT_PATH, len(data), follow=False)
        if not more:
            break
        data += more
    text = data[:limit_bytes].removeprefix(b"\xef\xbb\xbf").strip()
    try:
        if text and _is_too_deep(msgspec.json.decode(text)):
            raise RecursionError
    except RecursionError:
        raise InvalidRequest(f"$DSEC_RESULT nests over {_MAX_RESULT_DEPTH} levels deep") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"$DSEC_RESULT is not one JSON value: {error}") from None
    return text or None


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(_MAX_RESULT_DEPTH + 1):
        nested = [
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        ]
        if not nested:
            return False
        level = [item for values in nested for item in values]
    return True


async def keep_output(
    output: Output, stream: Stream, keeper: Keeper, attempt: AttemptId
) -> KeptOutput:
    fits = len(output.data) <= INLINE_OUTPUT_BYTES
    if not fits:
        await keeper.put(output_key(attempt, stream), io.BytesIO(output.data))
    return KeptOutput(
        total_bytes=output.total_bytes,
        kept_bytes=len(output.data),
        head_bytes=output.head_bytes,
        inline=output.data if fits else b"",
    )


async def keep_collected(
    agent: Agent, job: Job, folder: str, keeper: Keeper, attempt: AttemptId
) -> tuple[int, str]:
    """How many files were kept, and what limit the rest were past, if any."""
    complaint = ""
    with tempfile.TemporaryFile(dir=folder) as archive:
        collector = Collector(agent, job.workdir, job.limits, archive)
        try:
            await collector.collect(job.spec.collect)
        except LimitExceeded as error:
            complaint = str(error)
        if collector.count:
            await keeper.put(collected_key(attempt), archive)
    return collector.count, complaint
