"""The readings that come with a script's end are an agent's word, and so are checked."""

import pytest

from dsec.backends.agent.channel import AgentLost
from dsec.backends.container.totals import Totals, read_totals
from dsec.qos.limits import Allowance, Limits, Usage


@pytest.fixture
def limits(tmp_path):
    files = {"cpu.stat": "usage_usec 1000000", "memory.peak": "10", "memory.events": "oom_kill 1"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    allowance = Allowance(cpu_millis=1000, memory_bytes=1 << 20, processes=1)
    return Limits(allowance, 2, dict.fromkeys(("cpuacct", "memory"), str(tmp_path)))


def test_what_the_agent_left_out_is_read_from_the_cgroup(limits):
    assert read_totals({"memory.peak": b"20\n"}, limits) == Totals(
        Usage(cpu_seconds=1, max_memory_bytes=20), oom_kill_count=1, unrouted_count=None
    )


@pytest.mark.parametrize(
    ("path", "reading"),
    [
        ("memory.peak", b"much"),
        ("memory.peak", b"-1"),
        ("memory.peak", b"9" * 30),
        ("cpu.stat", b"usage_usec"),
        ("cpu.stat", b"usage_usec " + b"9" * 400),
        ("memory.events", b"\xff 1"),
        ("snmp6", b"Ip6OutNoRoutes " + b"9" * 5000),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_reading_that_is_no_count_loses_the_agent(limits, path, reading):
    with pytest.raises(AgentLost, match="no count"):
        read_totals({path: reading}, limits)
