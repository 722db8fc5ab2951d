"""How often something in a network namespace had no route to where it sent."""

import re
from functools import cache

from dsec.files import read_start
from dsec.plan import Plan, Readings

# In /proc/PID/net.
_COUNTERS = {
    "snmp": re.compile(rb"\nIp: (?:\d+ ){11}(\d+)"),
    "snmp6": re.compile(rb"Ip6OutNoRoutes\s+(\d+)"),
}


@cache
def gauge_steps(process_folder: str) -> bytes:
    plan = Plan()
    for name in _COUNTERS:
        plan.gauge(f"{process_folder}/net/{name}")
    return bytes(plan)


def count_in(readings: Readings) -> int | None:
    """None if they have none of the counters."""
    found = [counter.search(readings.get(name, b"")) for name, counter in _COUNTERS.items()]
    return sum(int(match[1]) for match in found if match) if any(found) else None


def count_for(pid: int) -> int:
    """In the namespace of this process."""
    return count_in({name: _read(f"/proc/{pid}/net/{name}") for name in _COUNTERS}) or 0


def _read(path: str) -> bytes:
    """Empty if the process has gone, or the kernel has no IPv6."""
    try:
        return read_start(path, 2048)
    except OSError:
        return b""
