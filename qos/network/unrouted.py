"""How often something in a network namespace had no route to where it sent."""

import os
import re
from functools import cache

from dsec.plan import NO_READINGS, Plan, Readings

# As a sandbox's agent finds them.
_COUNTERS = {
    "/proc/1/net/snmp": re.compile(rb"\nIp: (?:\d+ ){11}(\d+)"),
    "/proc/1/net/snmp6": re.compile(rb"Ip6OutNoRoutes\s+(\d+)"),
}


@cache
def gauge_steps() -> bytes:
    plan = Plan()
    for path in _COUNTERS:
        plan.gauge(path)
    return bytes(plan)


def unrouted_count(pid: int, taken: Readings = NO_READINGS) -> int:
    """In the namespace of this process."""
    count = 0
    for path, counter in _COUNTERS.items():
        if found := counter.search(taken.get(path) or _read(path.replace("/1/", f"/{pid}/"))):
            count += int(found[1])
    return count


def _read(path: str) -> bytes:
    """Empty if the process has gone, or the kernel has no IPv6."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, 2048)
    finally:
        os.close(descriptor)
