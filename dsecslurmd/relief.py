"""When memory is tight, takes it from idle sandboxes, before any has to be killed."""

import asyncio
import heapq
import logging
import time
from collections.abc import Callable, Mapping

from dsec.dsecslurmd.attempt import Attempt
from dsec.ids import AttemptId

_ROUND_S = 0.25
# A sandbox is idle if it had no call for this long, and then uses under this share of a CPU.
_IDLE_S, _QUIET_SHARE = 1, 0.05
_MOST_PER_ROUND = 128
# One that begins to run meanwhile may take its memory back as fast as it goes.
_PATIENCE_S = 10

log = logging.getLogger(__name__)


async def relieve(attempts: Mapping[AttemptId, Attempt], is_tight: Callable[[], bool]) -> None:
    looked_at: dict[AttemptId, float] = {}
    given_at: dict[AttemptId, float] = {}

    def order(attempt: Attempt) -> tuple[float, bool, float]:
        is_sensitive = attempt.allowance.latency_class == "ls"
        return looked_at.get(attempt.id, 0), is_sensitive, -attempt.idleness.idle_s

    def may_give(attempt: Attempt) -> bool:
        """One that has given is left alone until it has been used again."""
        given_s = time.monotonic() - given_at.get(attempt.id, 0)
        return _is_unused(attempt) and attempt.idleness.idle_s < given_s

    while True:
        try:
            unused = filter(may_give, attempts.values()) if is_tight() else ()
            chosen = heapq.nsmallest(_MOST_PER_ROUND, unused, key=order)
            quiet = await _quiet_among(chosen)
            looked_at |= {attempt.id: time.monotonic() for attempt in chosen}
            # All at once, so that the kernel has them to take from if this is too slow.
            for attempt in quiet:
                attempt.rest().offer_memory()
            for attempt in quiet:
                if _is_unused(attempt) and is_tight():
                    given_at[attempt.id] = time.monotonic()
                    reclaiming = attempt.rest().reclaim()
                    await asyncio.wait([reclaiming], timeout=_PATIENCE_S)
                    if not attempt.pause_cause:
                        reclaiming.cancel()
        except OSError as error:
            log.warning("can't reclaim from idle sandboxes: %s", error)
            await asyncio.sleep(_PATIENCE_S)
        for key in looked_at.keys() - attempts.keys():
            del looked_at[key]
            given_at.pop(key, None)


def _is_unused(attempt: Attempt) -> bool:
    """A paused one has given already, and a batch task is never idle."""
    return (
        attempt.start.interactive is not None
        and attempt.is_live
        and not attempt.pause_cause
        and attempt.idleness.idle_s > _IDLE_S
    )


async def _quiet_among(attempts: list[Attempt]) -> list[Attempt]:
    before = [_cpu_seconds(attempt) for attempt in attempts]
    await asyncio.sleep(_ROUND_S)
    return [
        attempt
        for attempt, used_s in zip(attempts, before, strict=True)
        if _is_unused(attempt) and _cpu_seconds(attempt) - used_s < _QUIET_SHARE * _ROUND_S
    ]


def _cpu_seconds(attempt: Attempt) -> float:
    return (attempt.sandbox and attempt.sandbox.usage().cpu_seconds) or 0
