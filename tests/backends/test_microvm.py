"""What a microVM does beyond the conformance suite: its kernel, its memory and its monitor."""

import asyncio
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from dsec.backends.vm.cell import LIVE_MEMORY
from dsec.units import KIB, MIB
from libdsec import DSecClient, DSecError, InvalidRequest, SandboxEnded, State, Unsupported
from tests.backends.images import import_image, sh, sh_in, system_layer
from tests.backends.machines import folder_of, monitor_of, need_machines, start_microvm
from tests.support import servers
from tests.support.oci import member, tar
from tests.support.sandboxes import eventually, succeeds

pytestmark = [pytest.mark.machine, pytest.mark.timeout(400)]

# It counts in memory, once for each line that it is sent.
COUNTER = """mkfifo /ask /told
    (n=0; while read _ </ask; do n=$((n + 1)); echo $n >/told; done) >/dev/null 2>&1 &"""
COUNT = "echo >/ask; read n </told; echo $n"


@pytest.fixture
async def client(cluster):
    need_machines(cluster)
    async with DSecClient(cluster.url) as client:
        yield client


@pytest.fixture
async def own(new_cluster):
    """Makes a cluster of the test's own, with a small image and a client."""
    clients = []

    async def make(config=None):
        need_machines(cluster := new_cluster(config=config))
        import_image(cluster, "small", system_layer())
        clients.append(client := DSecClient(cluster.url))
        await client.open()
        return cluster, client

    yield make
    for client in clients:
        await client.close()


async def test_a_counter_goes_on_from_the_same_value_in_each_of_four_forks(client):
    parent = await start_microvm(client)
    assert await sh(parent, f"{COUNTER}\n{COUNT}; {COUNT}; {COUNT}") == "1\n2\n3\n"
    identity = "od -An -N16 -tx8 /dev/urandom; read id </proc/sys/kernel/random/boot_id; echo $id"
    forks = await parent.fork(4)
    began = time.time()
    script = f"{COUNT}; {identity}; echo $EPOCHREALTIME"
    said = await asyncio.gather(*(sh(each, script) for each in (parent, *forks)))
    counts, randoms, boot_ids, times = zip(*(text.splitlines() for text in said), strict=True)
    assert counts == ("4",) * 5
    assert (len(set(randoms)), len(set(boot_ids))) == (5, 5)
    assert all(began - 5 < float(each) < time.time() + 5 for each in times)
    assert await sh(forks[0], COUNT) == "5\n"
    assert await sh(forks[1], COUNT) == "5\n"


async def test_its_monitor_is_nobody_in_a_container_and_ends_with_a_pause(cluster, client):
    sandbox = await start_microvm(client)
    assert await sh(sandbox, f"{COUNTER}\nuname -r") != f"{os.uname().release}\n"
    monitor = Path("/proc", str(monitor_of(cluster, sandbox)))
    status = dict(line.split(":\t") for line in (monitor / "status").read_text().splitlines())
    assert int(status["Uid"].split()[0]) > 65535
    assert (int(status["CapEff"], 16), status["Seccomp"]) == (0, "2")
    for kind in ("net", "mnt", "pid", "user"):
        assert os.readlink(monitor / "ns" / kind) != os.readlink(f"/proc/self/ns/{kind}")
    assert not (monitor / "root" / str(cluster.home.path)[1:]).exists()
    files = os.readlink(monitor / "root/dev/shm/files").rpartition("/")[2]
    assert os.listdir(f"{monitor}/fd/{files}/..") == ["disk"]
    memory = Path(f"/proc/{status['PPid']}/root{LIVE_MEMORY}")
    assert memory.stat().st_blocks

    waiting = await sandbox.start("until [ -e /go ]; do sleep 0.1; done; echo done")
    await sandbox.pause()
    await eventually(lambda: monitor_of(cluster, sandbox) is None and not memory.exists())
    assert await sandbox.state() is State.PAUSED
    assert await sh(sandbox, f"{COUNT}; touch /go") == "1\n"
    assert (await waiting.wait()).stdout == "done\n"
    assert sorted(os.listdir(folder_of(cluster, sandbox) / "files")) == ["disk"]


async def test_a_link_in_the_place_of_its_memory_is_not_followed(cluster, client):
    sandbox = await start_microvm(client)
    memory = Path(f"/proc/{monitor_of(cluster, sandbox)}/root{LIVE_MEMORY}")
    memory.rename(memory.with_name("moved"))
    memory.symlink_to("moved")
    with pytest.raises(DSecError, match="symbolic links"):
        await sandbox.fork(1)
    assert await sh(sandbox, "echo alive") == "alive\n"
    assert os.listdir(folder_of(cluster, sandbox) / "files") == ["disk"]


async def test_a_mapped_layer_is_not_read_in_huge_pages(cluster, client, name):
    import_image(cluster, name, system_layer())
    sandbox = await start_microvm(client, name)
    smaps = Path(f"/proc/{monitor_of(cluster, sandbox)}/smaps").read_text()
    flags = re.findall(r" r--s .*\n(?:.*\n)+?VmFlags:(.*)", smaps)
    assert flags
    assert not any("hg" in each.split() for each in flags)


async def test_the_host_does_not_cache_its_disk_a_second_time(cluster, client):
    sandbox = await start_microvm(client)
    await sh(sandbox, "yes | head -c 16M >/large; sync")
    disk = folder_of(cluster, sandbox) / "files/disk"
    cached = subprocess.check_output(["fincore", "--bytes", "--noheadings", "-o", "RES", disk])
    assert int(cached) < 8 * MIB < 512 * disk.stat().st_blocks


@pytest.mark.slow
async def test_its_root_rules_its_kernel_and_a_crash_is_the_tasks_own(client):
    sandbox = await start_microvm(client)
    assert await succeeds(sandbox, "mount -t tmpfs none /mnt && sysctl -w vm.swappiness=7")
    with pytest.raises(Unsupported, match="starts with one"):
        await sandbox.set_file_rules(protect="/etc")
    with pytest.raises(SandboxEnded, match=r"FAILED.*kernel crashed"):
        await sandbox.run_shell("echo c >/proc/sysrq-trigger")


@pytest.mark.slow
async def test_a_killed_monitor_is_the_platforms_failure(cluster, client):
    sandbox = await start_microvm(client)
    os.kill(monitor_of(cluster, sandbox), signal.SIGKILL)
    with pytest.raises(SandboxEnded, match=r"NODE_FAIL.*killed by signal 9"):
        await sandbox.run_shell("sleep 600")


@pytest.mark.slow
async def test_file_rules_bind_its_root_and_its_forks(client):
    sandbox = await start_microvm(client, protect="/opt", hide="/etc/passwd")
    await sh(sandbox, "mkdir /tests; echo answer >/tests/key")
    await sandbox.set_file_rules(hide="/tests")
    ways = """touch /opt/x || umount /opt || mount -o remount,rw /opt || cat /tests/key ||
        mknod /disk b 254 0 || ls /dev/vda || ls /proc/1/fd/5/ || unshare -rm true ||
        echo '|/x' >/proc/sys/kernel/core_pattern || echo c >/proc/sysrq-trigger"""
    for each in (sandbox, *await sandbox.fork(1)):
        assert not await succeeds(each, ways)
        assert await succeeds(each, "grep root /etc/passwd && touch /elsewhere")


@pytest.mark.slow
async def test_it_reaches_only_what_its_network_rules_allow(own):
    with servers.serving(servers.loopback(), servers.web) as port:
        config = f'[services.site]\nhosts = ["site.test:{port}"]\naddress = "127.0.0.1"'
        _, client = await own(config)
        sandbox, get = await start_microvm(client), f"curl -sf http://site.test:{port}/"
        assert not await succeeds(sandbox, get)
        assert (await sandbox.denials()).connections
        await sandbox.set_network_rules(["site"])
        assert await succeeds(sandbox, get)
        assert not await succeeds(sandbox, get.replace("site", "other"))
        assert "other.test" in (await sandbox.denials()).targets
        await sandbox.set_network_rules([])
        assert not await succeeds(sandbox, get)


@pytest.mark.slow
async def test_a_snapshot_keeps_memory_only_if_it_drops_nothing(cluster, client, name):
    sandbox = await start_microvm(client)
    await sh(
        sandbox,
        f"{COUNTER}\necho secret >~/.netrc; rm /etc/passwd; mv /etc/pam.d /moved; echo a >/a",
    )
    assert (await sandbox.pack_diff(f"{name}-files")).dropped == {"/root/.netrc": "credentials"}
    await sandbox.pack_diff(f"{name}-all", keep_all=True)
    await sandbox.stop()
    cluster.run("dimage gc")
    assert await sh(await start_microvm(client, f"{name}-all"), COUNT) == "1\n"
    with pytest.raises(SandboxEnded, match="1 CPU and 256M; ask for the same"):
        await start_microvm(client, f"{name}-all", memory_limit_mb=512)
    files = "cat /a; test ! -e /etc/passwd -a ! -e /etc/pam.d -a -e /moved/su -a ! -e ~/.netrc"
    assert await sh_in(client, f"{name}-files", files) == "a\n"
    assert await sh(await start_microvm(client, f"{name}-files"), files) == "a\n"


async def test_layers_are_mapped_from_the_host_and_a_batch_task_runs_on_them(cluster, client, name):
    top = tar(member("etc/.wh.passwd", b""), member("note", b"7"))
    import_image(cluster, name, system_layer(), top)
    script = (
        "test ! -e /etc/passwd; cat /note >$DSEC_RESULT; cat /sys/block/pmem?/queue/dax; exit 3"
    )
    task = cluster.finish(f"--backend microvm --image {name} --mem 64M", stdin=f"set -e; {script}")
    assert (task["state"], task["exit_code"], task["result"]) == ("FAILED", 3, 7)
    assert task["stdout"] == "1\n1\n"


@pytest.mark.slow
async def test_it_has_room_for_its_kernel_and_gives_cold_files_back_to_the_host(own):
    def size_of(name, text):
        return int(re.search(rf"{name}:\s+(\d+)", text)[1]) * KIB

    cluster, client = await own("[vm]\nreclaim_after_s = 8")
    sandbox = await start_microvm(client)
    assert size_of("MemTotal", await sh(sandbox, "cat /proc/meminfo")) > (256 + 64) * MIB
    memory = Path(f"/proc/{monitor_of(cluster, sandbox)}/root{LIVE_MEMORY}")
    written = await sh(sandbox, "yes | head -c 96M | tee /large | cksum; sync /large")
    full_bytes = 512 * memory.stat().st_blocks
    await eventually(lambda: 512 * memory.stat().st_blocks < full_bytes - 64 * MIB)
    assert await sh(sandbox, "cksum </large") == written


@pytest.mark.slow
async def test_it_lives_through_restarts_of_its_daemon_running_or_asleep(own):
    cluster, client = await own()
    awake, asleep = [await start_microvm(client, "small") for _ in range(2)]
    for each in (awake, asleep):
        await sh(each, "echo kept >/dev/shm/note")
    running = asyncio.create_task(
        awake.run_shell("echo x >>/ran; until [ -e /go ]; do :; done; cat /ran")
    )
    await asleep.pause()
    await eventually(lambda: monitor_of(cluster, asleep) is None)
    await asyncio.to_thread(lambda: (cluster.kill("node1"), cluster.up()))
    assert (await asleep.state(), monitor_of(cluster, asleep)) == (State.PAUSED, None)
    await awake.write_file("/go", "")
    assert (await running).stdout == "x\n"
    assert [await sh(each, "cat /dev/shm/note") for each in (awake, asleep)] == ["kept\n"] * 2


@pytest.mark.slow
async def test_a_layer_that_cannot_be_read_is_the_platforms_failure(own):
    cluster, client = await own("[node]\nstore_timeout_s = 1")
    before = set(cluster.home.store.glob("chunks/*/*"))
    # So large that its end is not read ahead when the guest mounts it.
    content = os.urandom(48 << 20)
    import_image(cluster, "large", system_layer(), tar(member("data", content)))
    sandbox = await start_microvm(client, "large")
    chunks = set(cluster.home.store.glob("chunks/*/*")) - before
    (last,) = (chunk for chunk in chunks if content[-4096:][:32] in chunk.read_bytes())
    assert not list(cluster.home.nodes.rglob(f"*{last.name}*"))
    last.unlink()
    with pytest.raises(SandboxEnded, match="NODE_FAIL"):
        await sandbox.run_shell("cat /data >/copy; true")


@pytest.mark.slow
def test_its_writes_are_bounded_from_outside(cluster, client):
    script = "head -c 64M /dev/zero >/large; sync -f /large; sleep 600"
    task = cluster.finish("--backend microvm --mem 64M --disk 8M", stdin=script)
    assert (task["state"], task["reason"]) == ("FAILED", "reached its disk limit of 8M")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--backend microvm -o out", "a microVM can't have output files"),
        ("--backend microvm --bind /srv", "a microVM can't have a bind"),
        ("--backend microvm --network host", "a microVM can't be on the host's network"),
        ("--backend vm", "a full VM can't boot the image host"),
    ],
)
def test_what_a_machine_cannot_be_given_is_refused_at_once(cluster, flags, cause):
    assert cause in cluster.refused(f"dsub {flags} --wrap true")


async def test_only_the_right_args_give_a_machine_and_only_a_full_one_has_a_screen(client):
    with pytest.raises(InvalidRequest, match="must be a DSecVMRunArgs"):
        await client.run_vm({})
    async with await client.run_container() as sandbox:
        with pytest.raises(DSecError, match="only a full VM has a screen"):
            await sandbox.screenshot()
