"""Obeys orders to build, each with a process of its own, which ends with the daemon."""

import asyncio
import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from dsec import link
from dsec.config import Config
from dsec.fsmount.build.requests import Done, Failed, Progress, Reply, Request
from dsec.units import KIB, MIB, format_duration

_PROGRESS_INTERVAL_S = 0.25
# An image's settings come in one line.
_MAX_LINE_BYTES = 16 * MIB
_KEPT_COMPLAINT_BYTES = 4 * KIB

_decode_reply = msgspec.json.Decoder(Reply).decode
log = logging.getLogger(__name__)


class Builds:
    def __init__(
        self,
        config: Config,
        home: str,
        scratch: str,
        tasks: asyncio.TaskGroup,
        report: Callable[[link.Report], None],
    ) -> None:
        self._config = config
        self._home = home
        self._scratch = scratch
        self._tasks = tasks
        self._report = report
        self._turns = asyncio.Semaphore(config.controller.builds_per_node)
        self._under_way: dict[int, tuple[link.Build, asyncio.Task[None]]] = {}

    def obey(self, order: link.Build) -> None:
        if earlier := self._under_way.get(order.build_id):
            if earlier[0].work == order.work:
                return
            # A new database uses the ids again.
            earlier[1].cancel()
        self._under_way[order.build_id] = order, self._tasks.create_task(self._see_through(order))

    async def _see_through(self, order: link.Build) -> None:
        limit_s, number = self._config.node.build_timeout_s, order.build_id
        try:
            async with self._turns, asyncio.timeout(limit_s):
                answer = await self._build(order)
        except TimeoutError:
            error = f"the build took over {format_duration(limit_s)} (node.build_timeout_s)"
            answer = link.Built(build_id=number, error=error, lasting=True)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            answer = link.Built(build_id=number, error=f"the builder failed: {error}")
        if answer.error:
            log.warning("build %d: %s", number, answer.error)
        del self._under_way[number]
        self._report(answer)

    async def _build(self, order: link.Build) -> link.Built:
        request = Request(
            work=order.work,
            credentials=order.credentials,
            home=self._home,
            scratch=self._scratch,
            min_free_disk_bytes=self._config.node.min_free_disk_bytes,
            limits=self._config.limits,
            registry=self._config.registry,
            store=self._config.store,
        )
        pipe = asyncio.subprocess.PIPE
        builder = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "dsec.dsecslurmd.builder", str(os.getpid())),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            limit=_MAX_LINE_BYTES,
        )
        assert builder.stdin
        assert builder.stdout
        assert builder.stderr
        try:
            builder.stdin.write(msgspec.json.encode(request))
            builder.stdin.close()
            answer, complaint = await asyncio.gather(
                self._follow(order.build_id, builder.stdout), _tail(builder.stderr)
            )
            code = await builder.wait()
        finally:
            if builder.returncode is None:
                with suppress(ProcessLookupError):
                    builder.kill()
                await builder.wait()
        how = f"was killed by signal {-code}" if code < 0 else f"failed: {complaint}"
        return answer or link.Built(build_id=order.build_id, error=f"the builder {how}")

    async def _follow(self, number: int, replies: asyncio.StreamReader) -> link.Built | None:
        told_at = 0.0
        async for line in replies:
            match reply := _decode_reply(line):
                case Progress() if time.monotonic() > told_at + _PROGRESS_INTERVAL_S:
                    told_at, sizes = time.monotonic(), msgspec.structs.asdict(reply)
                    self._report(link.BuildProgress(build_id=number, **sizes))
                case Done():
                    warning = "\n".join(reply.warnings)
                    return link.Built(
                        build_id=number, stack=reply.stack, file=reply.file, warning=warning
                    )
                case Failed():
                    return link.Built(build_id=number, error=reply.message, lasting=reply.lasting)
        return None


async def _tail(stream: asyncio.StreamReader) -> str:
    """Its last line, which in a traceback names the error."""
    kept = b""
    while data := await stream.read(_KEPT_COMPLAINT_BYTES):
        kept = (kept + data)[-_KEPT_COMPLAINT_BYTES:]
    return kept.decode(errors="replace").strip().rpartition("\n")[2]
