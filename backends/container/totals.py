"""What a sandbox has used and tried in all, by the readings that came with its script's end."""

from contextlib import suppress
from typing import NamedTuple

from dsec.backends.agent.channel import AgentLost
from dsec.plan import Readings
from dsec.qos.limits import Limits, Usage
from dsec.qos.network import unrouted

# Above any honest count, and within what a report can hold.
_MOST = 2**62


class Totals(NamedTuple):
    usage: Usage
    oom_kill_count: int
    # None if the agent did not read it.
    unrouted_count: int | None


def read_totals(final: Readings, limits: Limits) -> Totals:
    with suppress(ValueError, OverflowError):
        usage = limits.usage(final)
        totals = Totals(usage, limits.oom_kill_count(final), unrouted.count_in(final))
        numbers = (usage.cpu_seconds, usage.max_memory_bytes, *totals[1:])
        if all(0 <= (number or 0) < _MOST for number in numbers):
            return totals
    raise AgentLost("the sandbox's agent broke the protocol: a reading is no count")
