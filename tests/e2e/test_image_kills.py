"""Kills during an import, a snapshot and a sweep. A name is always the old stack or the new."""

import hashlib
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from benchmarks.harness.usage import with_descendants
from libdsec import DSecContainerRunArgs, sync
from tests.support.oci import member, tar
from tests.support.waiting import wait_until

# No registry takes a name that starts so, and so none is ever asked for it.
NAME = "_kept"
CHECKSUM = "cat /data/* | md5sum"


def contents(count=48, size_bytes=1 << 20):
    """Files that share no chunk with any others, and their checksum."""
    files = {f"data/{number:05}": os.urandom(size_bytes) for number in range(count)}
    return files, hashlib.md5(b"".join(files.values())).hexdigest()


def write_folder(cluster, folder, **sizes):
    files, checksum = contents(**sizes)
    for path, data in files.items():
        cluster.write(f"{folder}/{path}", data)
    return checksum


def checksum_with(cluster, flags):
    return cluster.output(f"drun {flags} sh -c '{CHECKSUM}'").split()[0]


def objects(cluster, area):
    return set(cluster.home.store.glob(f"{area}/*/*"))


def await_moment(command, has_come):
    """Without `wait_until`'s growing pauses, in one of which the work could end."""
    while not has_come():
        assert command.poll() is None, f"it ended too soon: {command.communicate()}"
        time.sleep(0.001)


def builders_of(cluster):
    """Processes below this cluster's node that run the builder."""
    found = []
    for pid in with_descendants([cluster.pid("node1")]):
        with suppress(FileNotFoundError, ProcessLookupError):
            if b"dsec.dsecslurmd.builder" in Path(f"/proc/{pid}/cmdline").read_bytes():
                found.append(pid)
    return found


def kill(cluster, victim, command):
    if victim == "command":
        os.killpg(command.pid, signal.SIGKILL)
    elif victim == "builder":
        builders = builders_of(cluster)
        assert builders
        for pid in builders:
            os.kill(pid, signal.SIGKILL)
    else:
        cluster.kill(victim)
        cluster.up()


@pytest.mark.parametrize(
    ("verb", "area", "victim"),
    [
        ("import", "uploads", "command"),
        ("import", "uploads", "dsecctld"),
        ("import", "chunks", "builder"),
        ("import", "chunks", "node1"),
        ("pack", "chunks", "command"),
        ("pack", "chunks", "dsecctld"),
    ],
)
@pytest.mark.slow_but("import-chunks-node1")
def test_a_kill_during_an_import_leaves_the_name_whole(new_cluster, verb, area, victim):
    cluster = new_cluster()
    old = write_folder(cluster, "old", count=1)
    cluster.run(f"dimage pack old {NAME}")
    if verb == "pack":
        new = write_folder(cluster, "new")
    else:
        files, new = contents()
        cluster.write("new", tar(*(member(path, data) for path, data in files.items())))
    before = objects(cluster, area)
    command = cluster.start(f"exec dimage {verb} new {NAME}")
    await_moment(command, lambda: objects(cluster, area) - before)
    kill(cluster, victim, command)

    assert checksum_with(cluster, f"--toolkit {NAME}") in (old, new)
    cluster.run("dimage gc")
    if victim == "command":
        cluster.run(f"dimage {verb} new {NAME}")
    else:
        assert command.wait() == 0, command.stderr.read()
    assert checksum_with(cluster, f"--toolkit {NAME}") == new


@pytest.mark.parametrize("victim", ["command", "dsecctld", "node1"])
@pytest.mark.slow_but("dsecctld")
def test_a_kill_during_a_snapshot_leaves_the_name_whole(new_cluster, victim):
    cluster = new_cluster()
    with sync.DSecClient(cluster.url) as client:
        sandbox = client.run_container(DSecContainerRunArgs(workdir="/data"))
        old = sandbox.run_shell(f"echo old >0; {CHECKSUM}").stdout.split()[0]
        sandbox.pack_diff(NAME)
        new = sandbox.run_shell(f"head -c 96M /dev/urandom | split -b 1M; {CHECKSUM}").stdout[:32]
        before = objects(cluster, "chunks")
        command = cluster.start(f"exec dsnap pack {sandbox.id} {NAME}")
        await_moment(command, lambda: objects(cluster, "chunks") - before)
        kill(cluster, victim, command)

        assert checksum_with(cluster, f"--image {NAME}") in (old, new)
        cluster.run("dimage gc")
        assert sandbox.run_shell(CHECKSUM).stdout[:32] == new
        if victim == "command":
            sandbox.pack_diff(NAME)
        else:
            assert command.wait() == 0, command.stderr.read()
    assert checksum_with(cluster, f"--image {NAME}") == new


@pytest.mark.slow
def test_a_kill_during_gc_takes_nothing_that_is_needed(new_cluster):
    cluster = new_cluster()
    sums = {folder: write_folder(cluster, folder, count=2) for folder in ("named", "waiting")}
    sums["unneeded"] = write_folder(cluster, "unneeded", count=128)
    for folder in sums:
        cluster.run(f"dimage pack {folder} _{folder}")
    job = cluster.submit(f"--hold --toolkit _waiting --wrap '{CHECKSUM}'")
    cluster.run("dimage rm _waiting _unneeded")
    layers, controller = objects(cluster, "layers"), cluster.pid("dsecctld")
    chunk_count = len(objects(cluster, "chunks"))

    command = cluster.start("exec dimage gc")
    await_moment(command, lambda: not all(map(os.path.exists, layers)))
    os.kill(controller, signal.SIGKILL)
    os.killpg(command.pid, signal.SIGKILL)
    wait_until(lambda: not cluster.pid("dsecctld"))
    cluster.up()

    # Some of its chunks may be gone, and none of those that are left may be taken for the whole.
    cluster.run("dimage pack unneeded _again")
    assert checksum_with(cluster, "--toolkit _again") == sums["unneeded"]
    cluster.run(f"dimage rm _again; dimage gc; dctl release {job}")
    assert len(objects(cluster, "chunks")) < chunk_count / 4
    assert checksum_with(cluster, "--toolkit _named") == sums["named"]
    assert cluster.log(cluster.wait(job)[0]).split()[0] == sums["waiting"]
