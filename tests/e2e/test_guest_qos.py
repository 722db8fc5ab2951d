"""What few hosts can show. Between them, these two guests run it all:

scripts/test --swap --smt --guest tests/e2e/test_guest_qos.py
scripts/test --smt --core-sched --guest tests/e2e/test_guest_qos.py
"""

import asyncio
import ctypes
import os
from contextlib import suppress
from pathlib import Path

import pytest

from benchmarks.harness import host
from dsec.indices import IndexSet
from dsec.units import MIB
from libdsec import DSecClient, DSecContainerRunArgs
from tests.support import features
from tests.support.sandboxes import eventually
from tests.support.waiting import scaled

pytestmark = pytest.mark.kernel

CPUS = Path("/sys/devices/system/cpu")
PR_SCHED_CORE, PR_SCHED_CORE_GET, THIS_THREAD = 62, 0, 0
HELD_BYTES = 48 * MIB
# Prints a digest of what it holds, and again after each write to the pipe.
HOLDER = f"""
import hashlib, os, sys
held = os.urandom(2**20) * {HELD_BYTES // MIB}
while True:
    print(hashlib.md5(held).hexdigest(), flush=True)
    open("/tmp/again").read()
"""


def cookie_of(pid):
    """None where the kernel has no core scheduling."""
    cookie = ctypes.c_uint64()
    numbers = map(ctypes.c_ulong, (PR_SCHED_CORE, PR_SCHED_CORE_GET, pid, THIS_THREAD))
    return None if ctypes.CDLL(None).prctl(*numbers, ctypes.byref(cookie)) else cookie.value


def siblings_of(cpu):
    text = (CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text()
    return set(IndexSet.parse(text.strip())) - {cpu}


needs_smt = pytest.mark.skipif(
    not any(map(siblings_of, os.sched_getaffinity(0))), reason="this host has no SMT"
)


def pids_with(mark):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.read_bytes().endswith(f"\0{mark}\0".encode()):
                found.append(int(path.parent.name))
    return found


async def populate(client, latency_class):
    """A sandbox, and the host's pids of a command, an orphan and a shell's child in it."""
    args = DSecContainerRunArgs(latency_class=latency_class, memory_limit_mb=64)
    sandbox = await client.run_container(args)
    mark = int.from_bytes(os.urandom(4))
    await sandbox.start(["sleep", str(mark)])
    await sandbox.run_shell(f"setsid sleep {mark} >/dev/null 2>&1 &")
    await (await sandbox.open_shell()).run(f"sleep {mark} >/dev/null 2>&1 &")
    await eventually(lambda: len(pids_with(mark)) == 3)
    return sandbox, pids_with(mark)


@needs_smt
@pytest.mark.skipif(cookie_of(0) is None, reason="this kernel has no core scheduling")
async def test_each_ls_sandbox_has_one_cookie_of_its_own_and_be_has_none(cluster):
    features.require(cluster, "a CPU cgroup")
    assert "idle+cookies" in cluster.output("dinfo")
    async with DSecClient(cluster.url) as client:
        found = [await populate(client, kind) for kind in ("ls", "be", "ls")]
        first, none, second = ({cookie_of(pid) for pid in pids} for _, pids in found)
    print("cookies:", first, none, second)
    assert none == {0}
    assert len(first) == len(second) == 1
    assert len(first | second | {0, None}) == 4
    assert cookie_of(cluster.pid("node1")) == 0


@needs_smt
@pytest.mark.skipif(cookie_of(0) is not None, reason="this kernel's cookies replace cpusets")
async def test_without_cookies_be_stays_off_the_siblings_while_an_ls_sandbox_lives(cluster):
    features.require(cluster, "a CPU cgroup")
    described = cluster.output("dinfo")
    if os.geteuid() and "No core scheduling and no cpusets" in described:
        pytest.skip("systemd gives this user no cpuset controller")
    assert "idle+cpusets" in described

    def cpus_of(pids):
        return set().union(*map(os.sched_getaffinity, pids))

    async with DSecClient(cluster.url) as client:
        be, be_pids = await populate(client, "be")
        everywhere = cpus_of(be_pids)
        ls, ls_pids = await populate(client, "ls")
        siblings = set().union(*map(siblings_of, cpus_of(ls_pids)))
        print("ls:", cpus_of(ls_pids), "be:", cpus_of(be_pids), "of", everywhere)
        assert siblings
        assert not cpus_of(be_pids) & siblings
        widened = await be.run_shell("taskset ffff grep Cpus_allowed_list /proc/self/status")
        assert not set(IndexSet.parse(widened.stdout.split()[1])) & siblings
        await ls.stop()
        await eventually(lambda: cpus_of(be_pids) == everywhere)


def charged_bytes(pid):
    """To the cgroup of the process: its pages, its caches and its kernel memory."""
    lines = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
    paths = dict(line.split(":", 2)[1:] for line in lines)
    if "memory" in paths:
        return int(
            Path(f"/sys/fs/cgroup/memory{paths['memory']}/memory.usage_in_bytes").read_text()
        )
    return int(Path(f"/sys/fs/cgroup{paths['']}/memory.current").read_text())


@pytest.mark.skipif(not host.meminfo()["SwapFree"], reason="this host has no swap")
async def test_pausing_gives_back_four_fifths_of_the_memory_and_waking_finds_it_intact(cluster):
    features.require(cluster, "a memory cgroup")
    mark = os.urandom(4).hex()
    args = DSecContainerRunArgs(name=mark, memory_limit_mb=256)

    async def digests(sandbox, count):
        async def written():
            lines = (await sandbox.run_shell("cat /tmp/digests")).stdout.split()
            return len(lines) == count and lines

        return await eventually(written)

    async def has_stopped_falling():
        earlier = sum(map(charged_bytes, pids))
        await asyncio.sleep(scaled(0.2))
        return sum(map(charged_bytes, pids)) >= earlier

    async with DSecClient(cluster.url) as client:
        sandboxes = [await client.run_container(args) for _ in range(3)]
        for sandbox in sandboxes:
            await sandbox.run_shell("mkfifo /tmp/again; head -c 16M /dev/urandom >/tmp/file")
            await sandbox.start(f"exec python3 -c '{HOLDER}' {mark} >/tmp/digests")
        for sandbox in sandboxes:
            await digests(sandbox, 1)
        pids = pids_with(mark)
        before, host_before = sum(map(charged_bytes, pids)), sum(host.memory_in_use().values())
        assert before > len(sandboxes) * HELD_BYTES

        await client.pause(name=mark)
        await eventually(lambda: sum(map(charged_bytes, pids)) <= before / 5)
        await eventually(has_stopped_falling)
        after, host_after = sum(map(charged_bytes, pids)), sum(host.memory_in_use().values())
        print(f"charged {before:,} then {after:,}; the host got back {host_before - host_after:,}")

        for sandbox in sandboxes:
            await sandbox.run_shell("echo >/tmp/again")
            assert len(set(await digests(sandbox, 2))) == 1
