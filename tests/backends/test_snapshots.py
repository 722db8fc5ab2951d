"""What a snapshot holds, and what taking one does to the sandbox."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from libdsec import DSecClient, DSecError
from tests.backends.images import import_image, sh, sh_in, start, system_layer
from tests.support.features import require
from tests.support.oci import member, tar
from tests.support.sandboxes import eventually, succeeds

pytestmark = pytest.mark.kernel

WALKER = Path(__file__).with_name("tree_walker.py").read_bytes()
# At any one moment the counters are at most one step apart, and far apart in a copy.
COUNTER = """
import os
os.makedirs("/count", exist_ok=True)
files = [os.open(f"/count/{n}", os.O_WRONLY | os.O_CREAT) for n in range(200)]
for step in range(10**9):
    for file in files:
        os.pwrite(file, b"%12d\\n" % step, 0)
"""


async def start_counting(sandbox):
    await sandbox.write_file("/counter.py", COUNTER)
    await sh(sandbox, "python3 /counter.py >/dev/null 2>&1 &")
    await eventually(lambda: counted(sandbox))


async def counted(sandbox):
    return int((await sandbox.run_shell("cat /count/199")).stdout or 0)


async def counts_on(sandbox):
    seen = await counted(sandbox)

    async def has_moved():
        return await counted(sandbox) > seen

    return await eventually(has_moved)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow_but("own cluster-0")
async def test_random_changes_come_back_the_same_through_a_chain(on_node, name, seed):
    async def listing(sandbox, *seeds):
        done = await sandbox.exec(["python3", "-S", "-", *seeds], stdin=WALKER)
        assert done.exit_code == 0, done.stderr
        return done.stdout.splitlines()

    image, expected = "host", None
    for generation in range(6):
        async with await start(on_node, image) as sandbox:
            if expected:
                assert await listing(sandbox) == expected
            expected = await listing(sandbox, f"{seed}.{generation}")
            image = (await sandbox.pack_diff(f"{name}:{generation}")).name
    assert len(expected) > 10


async def test_changes_to_the_hosts_folders_are_kept(node, on_node, name):
    require(node, "idmapped mounts")
    listing = (
        "cd /usr/share; find base-files moved -printf '%p %y %m %u %T@\\n' 2>&1 | sort; ls -A /etc"
    )
    async with await start(on_node) as sandbox:
        await sh(sandbox, "rm /etc/passwd; cd /usr/share; mv base-files moved; echo x > moved/new")
        expected = await sh(sandbox, listing)
        await sandbox.pack_diff(name)
    assert "moved/motd" in expected
    assert await sh_in(on_node, name, listing) == expected


async def test_it_is_of_one_moment_and_the_sandbox_runs_on(on_node, name):
    async with await start(on_node) as sandbox:
        await start_counting(sandbox)
        stopped = await sh(sandbox, "sleep 1000 >/dev/null 2>&1 & kill -STOP $!; echo $!")
        is_stopped = f"grep -q stopped /proc/{stopped.strip()}/status"
        await eventually(lambda: succeeds(sandbox, is_stopped))
        for _ in range(3):
            _, result = await asyncio.gather(sandbox.pack_diff(name), sh(sandbox, "echo answered"))
            steps = set(map(int, (await sh_in(on_node, name, "cat /count/*")).split()))
            assert max(steps) - min(steps) <= 1
            assert result == "answered\n"
            assert await counts_on(sandbox)
        assert await succeeds(sandbox, is_stopped)


@pytest.mark.parametrize("rootless", [False, True])
@pytest.mark.slow_but("False")
async def test_a_daemon_that_dies_meanwhile_leaves_nothing_frozen(
    new_cluster, ordinary_user, rootless
):
    cluster = new_cluster(user=ordinary_user if rootless else None)
    folder = cluster.home.node("node1").sandboxes
    async with DSecClient(cluster.url) as client, await start(client) as sandbox:
        await start_counting(sandbox)
        await sh(sandbox, "head -c 100M /dev/zero > /large")
        (counter,) = folder.glob("*/upper/count/199")
        daemon = cluster.pid("node1")

        def is_copying():
            files = list(Path(f"/proc/{daemon}/fd").iterdir())
            return any("/copy-" in os.path.realpath(f) and f.stat().st_size for f in files)

        packing = asyncio.ensure_future(sandbox.pack_diff("survivor"))
        await eventually(is_copying)
        cluster.kill("node1", signal.SIGKILL)
        seen = counter.read_text()
        await eventually(lambda: counter.read_text() != seen)
        await asyncio.to_thread(cluster.up)
        assert (await packing).size_bytes > 100 << 20


async def test_residue_is_dropped_and_told_and_no_older_version_comes_back(node, on_node, name):
    old = tar(member("root/.netrc", b"old"), "app/cache/old", "app/cache/kept", "tmp/deleted")
    import_image(node, name, system_layer(), old)
    made = {
        "/root/.netrc": "credentials",
        "/root/.bash_history": "shell history",
        "/tmp/.hidden/deep": "temporary",
        "/etc/hosts": "the platform's",
        "/app/cache/old": "excluded",
        "/app/src/x.pyc": "excluded",
    }
    listing = "find /root /tmp /app -type f; grep -c new /etc/hosts || true"
    async with await start(on_node, name, workdir="/app") as sandbox:
        for path in (*made, "/app/src/x.py"):
            await sandbox.write_file(path, "new")
        await sh(sandbox, "rm /tmp/deleted")
        snapshot = await sandbox.pack_diff(f"{name}:clean", exclude=["*.pyc", "./cache"])
        whole = await sandbox.pack_diff(f"{name}:whole", keep_all=True)
    assert (snapshot.dropped, snapshot.dropped_count) == (made, len(made))
    found = set((await sh_in(on_node, snapshot.name, listing)).split())
    assert found == {"/app/cache/kept", "/app/src/x.py", "0"}
    assert whole.dropped == {"/etc/hosts": "the platform's"}
    assert set((await sh_in(on_node, whole.name, listing)).split()) == found | {*made} - {
        "/etc/hosts"
    }


async def test_the_changes_alone_hide_nothing_of_another_image(node, on_node, name):
    import_image(node, name, system_layer(), tar("fresh/theirs"))
    async with await start(on_node) as sandbox:
        await sh(sandbox, "mkdir /fresh; touch /fresh/ours")
        kit = await sandbox.pack_diff(f"{name}-kit", kind="toolkit")
    script = "echo /fresh/*; stat -c %a /etc"
    assert (
        await sh_in(on_node, name, script, toolkits=[kit.name])
        == "/fresh/ours /fresh/theirs\n751\n"
    )


async def test_hard_links_stay_one_file_even_if_one_name_is_dropped(on_node, name):
    async with await start(on_node) as sandbox:
        await sh(sandbox, "echo x > /tmp/a; ln /tmp/a /a; ln /a /srv/b; touch /c /d; ln /c /e")
        await sandbox.pack_diff(name)
    script = "stat -c %h /a /c /d; cat /srv/b; [ /a -ef /srv/b ]; [ /c -ef /e ]"
    assert (await sh_in(on_node, name, script)).split() == ["2", "2", "1", "x"]


async def test_a_symlink_out_of_the_sandbox_stays_a_symlink(node, on_node, name):
    secret = node.write("secret", "on the host" * 100_000)
    async with await start(on_node) as sandbox:
        await sh(sandbox, f"ln -s {secret} /file; ln -s {secret.parent} /folder")
        assert (await sandbox.pack_diff(name)).size_bytes < 100_000
    assert await sh_in(on_node, name, "readlink /file /folder") == f"{secret}\n{secret.parent}\n"


async def test_past_a_limit_packing_says_so_and_the_sandbox_runs_on(on_node, name):
    async with await start(on_node) as sandbox:
        await start_counting(sandbox)
        await sh(sandbox, "truncate -s 1T /sparse")
        with pytest.raises(DSecError, match="over the limit of 16G"):
            await sandbox.pack_diff(name)
        assert await counts_on(sandbox)
        assert (await sandbox.pack_diff(name, exclude="sparse")).dropped == {"/sparse": "excluded"}
        await sh(sandbox, "rm /sparse; mkdir -p $(printf 'd/%.0s' $(seq 256))")
        await sandbox.pack_diff(name)
        assert await sh_in(on_node, name, "find /d | wc -l") == "256\n"
        await sh(sandbox, "mkdir -p $(printf 'd/%.0s' $(seq 257))")
        with pytest.raises(DSecError, match="over 256 names"):
            await sandbox.pack_diff(name)


def test_a_task_that_cant_be_packed_does_not_complete(sealed, name):
    task = sealed("truncate -s 1T /sparse", f"--snapshot {name}")
    assert task["state"] == "FAILED"
    assert task["reason"].startswith("can't take its snapshot: the changed files are over")


@pytest.mark.parametrize("flags", ["", "--network host"])
def test_a_granted_task_packs_itself_and_can_ask_for_nothing_else(node, name, flags):
    import_image(node, name, system_layer())
    script = f"""echo before > /file; dsnap pack self {name}-own; echo after > /file
        dsnap pack 1 other; echo $?; dsnap rm {name}; echo $?
        dsnap pack self 'not a name'; echo $?"""
    task = node.finish(f"--image {name} --allow-snapshot {flags}", stdin=script)
    packed, *codes = task["stdout"].splitlines()
    assert packed.startswith(f"Packed {name}-own"), task["stderr"]
    assert codes == ["2", "2", "1"]
    # The grant is the job's, and not the snapshot's.
    task = node.finish(f"--image {name}-own", stdin="cat /file; echo /run/dsec/*")
    assert task["stdout"] == "before\n/run/dsec/script\n"


async def test_dsnap_outlasts_the_daemon_and_is_bounded(new_cluster):
    cluster = new_cluster(config="limits.own_snapshots = 2")
    async with DSecClient(cluster.url) as client, await start(client, allow_snapshot=True) as own:
        cluster.kill("node1")
        cluster.up()
        await sh(own, "dsnap pack self one; dsnap pack self two")
        done = await own.run_shell("dsnap pack self three")
        assert done.exit_code == 1
        assert "at most 2" in done.stderr


async def test_hard_links_cannot_fill_the_daemons_memory_with_one_long_symlink(new_cluster):
    cluster = new_cluster(config="limits.snapshot_files = 2000")
    script = """import os
os.symlink("x" * 4000, "/0")
for n in range(1, 1000):
    os.link("/0", f"/{n}", follow_symlinks=False)"""
    async with DSecClient(cluster.url) as client, await start(client) as sandbox:
        assert (await sandbox.exec(["python3", "-Sc", script])).exit_code == 0
        with pytest.raises(DSecError, match=r"names, symlinks and attributes.*snapshot_files"):
            await sandbox.pack_diff("links")
        await sh(sandbox, "rm /[1-9]??")
        await sandbox.pack_diff("links")
