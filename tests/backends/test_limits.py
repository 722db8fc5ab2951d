"""A task is held to its limits, ends in the state that says why, and leaves nothing."""

import os
import re

import pytest

from tests.support.features import has, require
from tests.support.waiting import TIME_SCALE, wait_until

pytestmark = pytest.mark.kernel


def test_a_task_past_its_memory_is_stopped(node, sealed):
    task = sealed("python3 -c 'b = b\"x\" * (400 << 20)'", "--mem 64M")
    if has(node, "a memory cgroup"):
        assert (task["state"], task["reason"]) == ("OUT_OF_MEMORY", "passed its limit of 64M")
        assert 32 << 20 < task["max_memory_bytes"] <= 65 << 20
    else:
        assert (task["state"], "MemoryError" in task["stderr"]) == ("FAILED", True)


def test_each_connection_that_had_no_route_is_counted(node, sealed):
    script = """#!/usr/bin/python3 -S
import os, socket
targets = [(socket.AF_INET, "192.0.2.1")] * 2
targets += [(socket.AF_INET6, "2001:db8::1")] * os.path.exists("/proc/net/if_inet6")
for family, address in targets:
    assert socket.socket(family, socket.SOCK_DGRAM).connect_ex((address, 9))
print(len(targets))
"""
    task = sealed(script)
    denials = node.json(f"dctl show {task['id']} --json")["denials"]
    assert denials["connections"] == int(task["stdout"])


def test_a_task_that_kills_itself_has_failed(sealed):
    task = sealed("kill -KILL $$")
    assert (task["state"], task["exit_code"]) == ("FAILED", 137)
    assert task["reason"] == "killed by SIGKILL"


@pytest.mark.alone
def test_a_cpu_quota_is_enforced_and_is_not_taken_for_starvation(cluster):
    require(cluster, "a CPU cgroup")
    task = cluster.finish("--image host -c 0.1 -t 2s --wrap 'while :; do :; done'")
    assert task["state"] == "TIMEOUT"
    assert 0 < task["cpu_seconds"] < 0.5


def test_forks_fail_past_the_limit_on_processes(sealed):
    script = """#!/usr/bin/python3 -S
import os, signal
for count in range(2000):
    try:
        os.posix_spawn("/bin/sleep", ["sleep", "600"], {})
    except BlockingIOError:
        break
print(count)
"""
    assert 900 < int(sealed(script)["stdout"]) <= 1024


def test_a_time_limit_ends_a_task_that_ignores_sigterm_and_keeps_its_output(sealed):
    task = sealed("trap '' TERM; echo before; setsid sleep 600 & sleep 600", f"-t {TIME_SCALE}s")
    assert (task["state"], task["stdout"], task["exit_code"]) == ("TIMEOUT", "before\n", 137)


def test_a_warning_signal_comes_before_the_limit(sealed):
    script = "trap 'echo warned; exit' USR1; sleep 600 & wait"
    task = sealed(script, f"-t {600 + TIME_SCALE}s --signal B:USR1@600")
    assert task["stdout"] == "warned\n"


def test_nothing_runs_on_after_the_script_to_change_its_result(sealed):
    script = """echo 1 > $DSEC_RESULT
        setsid sh -c 'while kill -0 $0; do :; done; sleep 0.5; echo 2 > $DSEC_RESULT' $$ &"""
    assert sealed(script)["result"] == 1


def test_killing_everything_spares_the_agent(sealed):
    script = '[ "$(cat /proc/1/comm)" = dsec-agent ] && kill -9 1 -1; echo alive'
    assert sealed(script)["stdout"] == "alive\n"


def test_an_ended_sandbox_leaves_nothing_however_it_shaped_its_files(node, sealed):
    script = """#!/usr/bin/python3
import os
os.mkdir("/locked"); open("/locked/file", "w").close(); os.chmod("/locked", 0)
os.mkfifo("/fifo"); os.symlink("/etc", "/link"); os.system("setsid sleep 600 &")
for _ in range(1500):
    os.mkdir("d"); os.chdir("d")
"""
    assert sealed(script)["state"] == "COMPLETED"
    folder = node.home.node("node1")
    wait_until(lambda: not os.listdir(folder.sandboxes))
    left = [line for line in node.leftovers() if re.search(r"/sandboxes/.*\d|sleep", line)]
    assert left == []
