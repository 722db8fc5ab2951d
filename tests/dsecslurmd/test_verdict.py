"""The platform's failure is never reported as the task's, nor the other way round."""

import errno

import pytest

from dsec.backends.agent.channel import AgentLost
from dsec.backends.agent.messages import Cause, Chunk, Exit
from dsec.dsecslurmd.verdict import judge_exit, judge_failure
from dsec.errors import StorageFailed, Unsupported
from dsec.qos.limits import Allowance, OomKills


def state(kills=None, used_s=0, cpu_millis=1000, **facts):
    empty = Chunk(0, b"", True)
    usual = dict.fromkeys(Exit.__struct_fields__, 0) | {"stdout": empty, "stderr": empty}
    ended = Exit(**usual | {"cause": Cause.ITSELF, "duration_s": 10} | facts)
    allowance = Allowance(cpu_millis=cpu_millis, memory_bytes=1 << 30, processes=1)
    return judge_exit(ended, used_s, kills or OomKills(), allowance).state


def test_only_the_tasks_own_limit_is_out_of_memory():
    assert state(OomKills(own=1), code=137) == "OUT_OF_MEMORY"
    assert state(OomKills(own=1, node=1), code=137) == "PREEMPTED"


@pytest.mark.parametrize(
    ("cpu_millis", "used_s", "ready", "expected"),
    [
        pytest.param(1000, 9.9, 1, "TIMEOUT", id="a busy loop"),
        pytest.param(1000, 0, 0, "TIMEOUT", id="a sleep"),
        pytest.param(1000, 4, 0.6, "TIMEOUT", id="busy by turns"),
        pytest.param(100, 1, 1, "TIMEOUT", id="held by its own quota"),
        pytest.param(1000, 2, 1, "PREEMPTED", id="starved by others"),
    ],
)
def test_a_timeout_is_the_platforms_if_others_starved_it(cpu_millis, used_s, ready, expected):
    assert state(None, used_s, cpu_millis, cause=Cause.TIMEOUT, ready_share=ready) == expected


def test_lost_output_is_the_platforms_even_if_the_script_succeeded():
    assert state(sink_errno=errno.ENOSPC) == "NODE_FAIL"


@pytest.mark.parametrize(
    ("error", "started", "expected"),
    [
        (OSError(errno.ENOENT, "gone", "bind /data"), False, "BOOT_FAIL"),
        (Unsupported("no such isolation"), False, "BOOT_FAIL"),
        (OSError(errno.ENOSPC, "full", "make upper"), False, "NODE_FAIL"),
        (AgentLost("died"), False, "NODE_FAIL"),
        (StorageFailed("full"), True, "NODE_FAIL"),
        (TimeoutError(), True, "NODE_FAIL"),
    ],
)
def test_only_a_failure_that_would_repeat_is_a_boot_failure(error, started, expected):
    assert judge_failure(error, started).state == expected
