"""Layers that load as they are read: what is fetched, and what each fault comes to."""

import asyncio
import hashlib
import os
import random
import shutil
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from dsec import api
from dsec.units import MIB
from libdsec import DSecClient, DSecError, SandboxEnded, Starved
from tests.backends.images import sh, start
from tests.support.layer_server import cached_chunks, counters, server_pid, status
from tests.support.sandboxes import eventually
from tests.support.signals import stopped
from tests.support.waiting import scaled, wait_until

pytestmark = pytest.mark.kernel

FORGET_PAGES = "for f in {}; do dd if=$f iflag=nocache count=0 status=none; done"


class Kit:
    """A toolkit of random files below /opt/NAME. No two kits or files share a chunk."""

    def __init__(self, cluster, name=None, seed=None, **sizes_mib):
        self.name = name or f"k{os.urandom(4).hex()}"
        self.folder = f"/opt/{self.name}"
        self.contents = {
            file: random.Random(f"{seed or self.name} {file}").randbytes(int(size * MIB))
            for file, size in sizes_mib.items()
        }
        source = cluster.folder / self.name / self.folder[1:]
        source.mkdir(parents=True)
        for file, content in self.contents.items():
            (source / file).write_bytes(content)
        before = set(cluster.home.store.glob("chunks/*/*"))
        cluster.run(f"dimage pack {self.name} {self.name}")
        self.chunks = set(cluster.home.store.glob("chunks/*/*")) - before
        self.flags = f"--image host --toolkit {self.name}:latest -D {self.folder}"

    async def start(self, client):
        return await start(client, toolkits=[f"{self.name}:latest"], workdir=self.folder)

    def line(self, file):
        return f"{hashlib.sha256(self.contents[file]).hexdigest()}  {file}\n"

    async def check(self, sandbox, *files):
        assert await sh(sandbox, f"sha256sum {' '.join(files)}") == "".join(map(self.line, files))

    def chunk_in(self, file):
        """In the store. Random bytes do not compress, so they lie there as they are."""
        middle = self.contents[file][len(self.contents[file]) // 2 :][:32]
        return next(path for path in self.chunks if middle in path.read_bytes())


def way_of(cluster):
    features = cluster.call(api.NODES, api.Nothing())[0].features
    return next(each for each in features if each.startswith("layers-")).removeprefix("layers-")


@pytest.fixture(autouse=True)
def _needs_mounts(cluster):
    if way_of(cluster) == "unpacked":
        pytest.skip("this node can't mount EROFS on FUSE")


@contextmanager
def store_away(cluster):
    away = cluster.home.store.with_name("away")
    cluster.home.store.rename(away)
    try:
        yield
    finally:
        away.rename(cluster.home.store)


def blocked_readers(marker):
    """How many processes with this among their arguments are held in the kernel."""
    count = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if marker.encode() in (process / "cmdline").read_bytes().split(b"\0"):
                count += (process / "stat").read_text().rpartition(") ")[2][0] == "D"
    return count


def gated(cluster, kit, script, flags=""):
    """A running batch task, which goes on to `script` once the file `go` is in the folder."""
    wait = "until [ -e /gate/go ]; do sleep 0.02; done"
    job = cluster.submit(f"{kit.flags} --bind .:/gate {flags}", stdin=f"{wait}; {script}")
    cluster.wait_for_state(job, "RUNNING")
    return job


async def test_a_start_and_a_listing_fetch_no_data_and_a_read_little_more_than_its_own(
    cluster,
    client,
):
    kit = Kit(cluster, a=12, b=2, c=12)
    before = counters(cluster).fetched_bytes
    async with await kit.start(client) as sandbox:
        assert str(12 * MIB) in await sh(sandbox, "ls -lR; du -a >/dev/null")
        assert counters(cluster).fetched_bytes - before == 4096
        await kit.check(sandbox, "b")
        assert 2 * MIB < counters(cluster).fetched_bytes - before < 8 * MIB
        await kit.check(sandbox, "a", "c")
    assert counters(cluster).fetched_bytes - before == 26 * MIB + 4096
    (layer,) = cluster.json(f"dimage show {kit.name} --json")["layers"]
    assert layer["digest"] in status(cluster).warm_layers


async def test_what_layers_share_is_fetched_and_cached_once(cluster, client):
    first, second = Kit(cluster, seed="same", b=16), Kit(cluster, seed="same", a=0.1, b=16)
    async with await first.start(client) as one, await second.start(client) as other:
        await first.check(one, "b")
        before = counters(cluster)
        await second.check(other, "a", "b")
    assert counters(cluster).fetched_bytes - before.fetched_bytes < 3 * MIB
    assert counters(cluster).cached_bytes - before.cached_bytes < 3 * MIB


async def test_warm_reads_need_neither_python_nor_the_store(cluster, client):
    kit = Kit(cluster, a=4)
    async with await kit.start(client) as sandbox:
        await kit.check(sandbox, "a")
        await sh(sandbox, FORGET_PAGES.format("a"))
        io = Path(f"/proc/{server_pid(cluster, 'fast')}/io")
        before = int(io.read_text().split()[1])
        with stopped(server_pid(cluster)), store_away(cluster):
            await kit.check(sandbox, "a")
        assert int(io.read_text().split()[1]) - before >= 4 * MIB


async def test_a_read_waits_for_the_store_but_no_timeout_stop_or_snapshot_waits_for_it(
    cluster,
    client,
):
    kit = Kit(cluster, waited=1, stuck=4)
    patient, hasty, idle, doomed = await asyncio.gather(*(kit.start(client) for _ in range(4)))
    cancelled = gated(cluster, kit, "cat stuck", "--cpus-per-task 0.5")
    with store_away(cluster):
        reading = asyncio.ensure_future(kit.check(patient, "waited"))
        await eventually(lambda: blocked_readers("waited"))
        packing = asyncio.ensure_future(patient.pack_diff("never"))
        # The second waits for the first one's pages, which the server can't see.
        for script in ("cat stuck", "cat waited"):
            with pytest.raises(Starved, match="waiting for the store"):
                await hasty.run_shell(script, timeout=scaled(0.5))
        assert (await idle.run_shell("sleep 60", timeout=scaled(0.5))).timed_out

        cluster.write("go", "")
        await eventually(lambda: blocked_readers("stuck"))
        cluster.run(f"dcancel {cancelled}")
        assert (await asyncio.to_thread(cluster.wait, cancelled))[0]["state"] == "CANCELLED"

        # This holds the agent itself.
        holding = asyncio.ensure_future(doomed.read_file(f"{kit.folder}/stuck"))
        await asyncio.wait([holding], timeout=0.2)
        await asyncio.wait_for(doomed.stop(), scaled(20))
        with pytest.raises(SandboxEnded):
            await holding
        with pytest.raises(DSecError):
            await packing
        assert not reading.done()
    await reading
    await kit.check(hasty, "stuck")


async def test_a_wait_for_the_store_counts_after_a_pause_and_holds_up_none(cluster, client):
    kit = Kit(cluster, late=4)
    sandbox, witness = await kit.start(client), await start(client)
    reader = await sandbox.start("read -r go; cat late", timeout=scaled(2))
    await sandbox.pause()
    assert (await witness.run_shell("sleep 60", timeout=scaled(2))).timed_out
    with store_away(cluster):
        await reader.write(b"\n")
        await eventually(lambda: blocked_readers("late"))
        await sandbox.pause()
        await sandbox.resume()
        with pytest.raises(Starved, match="waiting for the store"):
            await reader.wait()
    await kit.check(sandbox, "late")


def test_a_time_limit_spent_waiting_for_the_store_is_not_the_tasks(new_cluster):
    cluster = new_cluster(config="controller.max_requeues = 0")
    kit = Kit(cluster, a=1)
    (chunk := kit.chunk_in("a")).unlink()
    os.mkfifo(chunk)
    task = cluster.finish(f"{kit.flags} --time 0:02 --wrap 'cat a >/dev/null'")
    assert task["state"] == "PREEMPTED"
    assert "waiting for the store" in task["reason"]


@pytest.mark.parametrize("way", ["auto", "loop"])
@pytest.mark.slow_but("auto")
async def test_a_failed_read_is_the_platforms_failure_even_if_it_is_ignored(new_cluster, way):
    settings = f'layers = "{way}"\nstore_timeout_s = {scaled(1)}'
    cluster = new_cluster(config=f"controller.max_requeues = 0\n[node]\n{settings}")
    kit, other = Kit(cluster, a_corrupt=6, b_sound=6, c_unread=6), Kit(cluster, a=1)
    chunk = kit.chunk_in("a_corrupt")
    sound = chunk.read_bytes()
    chunk.write_bytes(sound[:-9] + b"different")
    async with DSecClient(cluster.url) as client:
        neighbour, stranger = await kit.start(client), await other.start(client)
        task = cluster.finish(f"{kit.flags} --wrap 'cat a_corrupt >/dev/null; true'")
        assert task["state"] == "NODE_FAIL"
        assert "layer sha256:" in task["reason"]
        assert "damaged" in task["reason"]
        await other.check(stranger, "a")
        if way_of(cluster) == "file":
            await kit.check(neighbour, "b_sound")
        else:
            with pytest.raises(SandboxEnded, match="damaged"):
                await sh(neighbour, "true")

        chunk.write_bytes(sound)
        async with await kit.start(client) as later:
            await kit.check(later, "a_corrupt")
            with store_away(cluster), pytest.raises(SandboxEnded, match="store_timeout_s") as end:
                await later.run_shell("tail -c 1 c_unread; true")
            assert end.value.state == "NODE_FAIL"
        await other.check(stranger, "a")


async def test_the_server_outlives_the_daemon_and_its_death_is_the_platforms(new_cluster):
    cluster = new_cluster()
    kit = Kit(cluster, a=2, b=2, c=2)
    async with DSecClient(cluster.url) as client:
        sandbox, plain = await kit.start(client), await start(client)
        job, server = gated(cluster, kit, "sha256sum a >/gate/sum"), server_pid(cluster)
        cluster.kill("node1")
        cluster.write("go", "")
        wait_until(
            lambda: (s := cluster.folder / "sum").exists() and s.read_text() == kit.line("a")
        )
        cluster.up()
        assert cluster.wait(job)[0]["state"] == "COMPLETED"
        await kit.check(sandbox, "b")
        assert server_pid(cluster) == server

        for half in ("python", "fast"):
            (cluster.folder / "go").unlink()
            job = gated(cluster, kit, "sha256sum c; true")
            os.kill(server_pid(cluster, half), signal.SIGKILL)
            cluster.write("go", "")
            with pytest.raises(SandboxEnded, match="layer server died"):
                await sandbox.run_shell("cat c; true")
            (task,) = cluster.wait(job)
            assert (task["state"], cluster.log(task)) == ("COMPLETED", kit.line("c"))
            assert task["attempts"] == 2
            await sh(plain, "true")
            sandbox = await kit.start(client)
            await sh(sandbox, FORGET_PAGES.format("c"))

        # What the daemon finds on its return is judged in the same way.
        cluster.kill("node1")
        os.kill(server_pid(cluster), signal.SIGKILL)
        cluster.up()
        with pytest.raises(SandboxEnded, match="layer server died"):
            await sandbox.run_shell("true")
        await kit.start(client)
    cluster.kill("node1")
    cluster.down("--force")
    assert server_pid(cluster) is None


@pytest.mark.parametrize("bound", ["6M", "1K"])
@pytest.mark.slow_but("6M")
async def test_a_cache_smaller_than_the_layer_gives_the_right_bytes(new_cluster, bound):
    cluster = new_cluster(config=f'node.layer_cache_bytes = "{bound}"')
    kit = Kit(cluster, **dict.fromkeys("abcd", 6))
    async with DSecClient(cluster.url) as client, await kit.start(client) as sandbox:
        for _ in range(2):
            await asyncio.gather(*(kit.check(sandbox, file) for file in "abcd"))
            await sh(sandbox, FORGET_PAGES.format("*"))
            found = counters(cluster)
            assert found.cached_bytes <= found.cache_bound_bytes
    assert found.fetched_bytes >= 24 * MIB
    cluster.down("--force")
    assert sum(map(os.path.getsize, cached_chunks(cluster))) <= found.cache_bound_bytes


@pytest.mark.slow
def test_the_cache_survives_but_is_not_believed_and_a_trace_serves_a_node_without_it(new_cluster):
    cluster = new_cluster()
    kit = Kit(cluster, a=6, b=12)

    def read():
        assert cluster.finish(f"{kit.flags} --wrap 'sha256sum a'")["stdout"] == kit.line("a")

    read()
    cluster.down()
    # As a power cut can leave them.
    holed, short, *_ = (path for path in cached_chunks(cluster) if is_of(path, kit, "a"))
    lost_bytes = holed.stat().st_size + short.stat().st_size
    holed.write_bytes(bytes(holed.stat().st_size))
    os.truncate(short, 100)
    cluster.up()
    read()
    assert lost_bytes <= counters(cluster).fetched_bytes < 6 * MIB

    cluster.down()
    shutil.rmtree(cluster.home.node("node1").layer_server)
    cluster.up()
    assert cluster.finish(f"{kit.flags} --wrap true")["state"] == "COMPLETED"
    wait_until(lambda: counters(cluster).fetched_bytes > 6 * MIB, "the prefetch")
    assert counters(cluster).fetched_bytes < 9 * MIB


def is_of(path, kit, file):
    return path.read_bytes()[:64] in kit.contents[file] and path.stat().st_size > 4096
