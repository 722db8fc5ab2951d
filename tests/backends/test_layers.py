"""Stacks as a sandbox sees them, and the layers behind them on a node."""

import asyncio
import os
import struct
import subprocess
import tarfile
from contextlib import suppress
from pathlib import Path

import pytest

from dsec import api
from libdsec import DSecClient, DSecError
from tests.backends.images import import_image, sh, sh_in, start, system_layer
from tests.support.features import require
from tests.support.oci import member, tar
from tests.support.waiting import wait_until

pytestmark = pytest.mark.kernel

# CAP_NET_RAW, permitted and effective.
CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)


def program(name):
    return Path("/usr/bin", name).read_bytes()


def cached(cluster):
    return sorted(cluster.home.node("node1").layers.iterdir())


def launcher_mounts(cluster):
    daemon = cluster.pid("node1")
    children = " ".join(p.read_text() for p in Path(f"/proc/{daemon}/task").glob("*/children"))
    (table,) = [
        Path(f"/proc/{pid}/mountinfo").read_text()
        for pid in children.split()
        if Path(f"/proc/{pid}/comm").read_text() == "dsec-launcher\n"
    ]
    return [line for line in table.splitlines() if " - erofs " in line]


def loop_files():
    """The file behind each loop device."""
    found = {}
    for path in Path("/sys/block").glob("loop*/loop/backing_file"):
        with suppress(OSError):
            found[path.parts[3]] = path.read_text()
    return found


def data_image(cluster, name, size_bytes=1 << 20):
    return import_image(cluster, name, tar(member("data", name.encode() + os.urandom(size_bytes))))


def metadata_of_new_image(cluster, name):
    before = set(cluster.home.store.glob("chunks/*/*"))
    data_image(cluster, name)
    return min(set(cluster.home.store.glob("chunks/*/*")) - before, key=os.path.getsize)


async def holds_its_data(client, image):
    async with await start(client, image) as sandbox:
        return (await sandbox.read_file("/data")).startswith(image.encode())


@pytest.fixture(params=["file", "loop", "unpacked"])
def each_way(request, cluster, new_cluster):
    best = next(f for f in cluster.call(api.NODES, api.Nothing())[0].features if "layers" in f)
    order = ["layers-file", "layers-loop", "layers-unpacked"]
    if order.index(f"layers-{request.param}") < order.index(best):
        pytest.skip(f"this node can't mount EROFS from a {request.param}")
    require(cluster, "subordinate ids")
    return request.param, new_cluster(config=f'node.layers = "{request.param}"')


@pytest.mark.slow_but("file")
async def test_each_way_keeps_owners_modes_times_links_capabilities_and_deletions(each_way):
    way, cluster = each_way
    capable = {"SCHILY.xattr.security.capability": CAPABILITY.decode("latin-1")}
    first = tar(
        member("own/", uid=1000, gid=7, mode=0o2750, mtime=5),
        member("own/big", b"x" * (9 << 20), uid=1000, gid=7, mode=0o640, mtime=6),
        member("own/twin", hard_link="own/big"),
        member("own/link", symlink="/nowhere", uid=3, gid=4, mtime=7),
        member("own/pipe", type=tarfile.FIFOTYPE, mtime=8),
        member("usr/bin/setuid-id", program("id"), mode=0o4755),
        member("usr/bin/capable-grep", program("grep"), mode=0o755, pax_headers=capable),
        *("old/gone", "old/kept", "emptied/gone"),
    )
    second = tar("old/.wh.gone", "emptied/.wh..wh..opq", "emptied/new")
    import_image(cluster, "rich", system_layer(), first, second)
    assert f"layers-{way}" in cluster.call(api.NODES, api.Nothing())[0].features
    listing = "cd /; stat -c '%n %u:%g %a %Y %s %h' own/*; stat -c '%n %u:%g %a %Y' own etc tmp"
    expected = [
        f"own/big 1000:7 640 6 {9 << 20} 2",
        "own/link 3:4 777 7 8 1",
        "own/pipe 0:0 644 8 0 1",
        f"own/twin 1000:7 640 6 {9 << 20} 2",
        "own 1000:7 2750 5",
        "etc 0:0 751 1000000",
        "tmp 0:0 1777 1700000000",
    ]
    powers = "setuid-id -u; capable-grep CapEff /proc/self/status"
    async with DSecClient(cluster.url) as client:
        sandbox, other = await asyncio.gather(start(client, "rich"), start(client, "rich"))
        assert (await sh(sandbox, listing)).splitlines() == expected
        assert await sh(other, "find /old /emptied -type f") == "/old/kept\n/emptied/new\n"
        granted = ["0", "CapEff:", f"{1 << 13:016x}"]
        assert (await sh(sandbox, powers, user="app")).split() == granted

        # All of it is copied into the writable layer, and so goes through a snapshot.
        await sh(
            sandbox, "mv /own /moved; mv /moved /own; cd /bin; ln setuid-id a; ln capable-grep b"
        )
        await sandbox.pack_diff("again", keep_all=True)
        async with await start(client, "again") as restored:
            assert (await sh(restored, listing)).splitlines() == expected
            assert (await sh(restored, powers, user="app")).split() == granted

    mounts = launcher_mounts(cluster)
    assert len(mounts) == (0 if way == "unpacked" else 4)
    assert all((" /dev/loop" in line) == (way == "loop") for line in mounts)
    files = {
        file
        for device, file in loop_files().items()
        if any(f" /dev/{device} " in m for m in mounts)
    }
    assert len(files) == (4 if way == "loop" else 0)
    cluster.down("--force")
    wait_until(lambda: not files & set(loop_files().values()))


def test_a_way_that_the_node_lacks_is_an_error(new_cluster, ordinary_user):
    cluster = new_cluster(config='node.layers = "loop"', user=ordinary_user, start=False)
    assert 'node.layers is "loop", but that takes root' in cluster.refused("dsec up")


async def test_deletions_hold_and_the_platform_adds_only_its_own(node, on_node, name):
    first = tar("old/gone", "old/kept", "emptied/gone", member("etc/resolv.conf", symlink="/x"))
    import_image(node, name, system_layer(), first, tar("old/.wh.gone", "emptied/.wh..wh..opq"))
    script = "find /old /emptied /etc -type f; echo /*; stat -c '%a %Y' /etc; cat /etc/hostname"
    assert set((await sh_in(on_node, name, script)).splitlines()) == {
        *("/old/kept", "/etc/passwd", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf"),
        "/bin /dev /emptied /etc /lib /lib64 /old /proc /root /run /sys /tmp /usr",
        *("751 1000000", "sandbox"),
    }


async def test_an_image_with_no_shell_and_no_libc_runs_programs_and_moves_files(
    node, on_node, name, tmp_path
):
    source = '#include <stdio.h>\nint main(void) { return puts("static") < 0; }'
    subprocess.run(
        ["cc", "-static", "-xc", "-", "-o", tmp_path / "only"], input=source, text=True, check=True
    )
    import_image(node, name, tar(member("only", (tmp_path / "only").read_bytes(), mode=0o755)))
    async with await start(on_node, name) as sandbox:
        assert (await sandbox.exec(["/only"])).stdout == "static\n"
        await sandbox.write_file("/new/file", b"data")
        assert await sandbox.read_file("/new/file") == b"data"


async def test_symlinks_where_the_platform_mounts_lead_nowhere_on_the_host(node, on_node, name):
    (outside := node.folder / "outside").mkdir()
    links = (member(path, symlink=str(outside)) for path in ("run", "proc", "dev", "sys"))
    import_image(node, name, system_layer(), tar(f"{outside}/"[1:], *links))
    script = f"stat -c %F /run /proc /dev/null; stat -f -c %T /run/dsec {outside}/dsec"
    assert (await sh_in(on_node, name, script)).splitlines() == [
        *("symbolic link", "directory", "character special file", "tmpfs", "tmpfs")
    ]
    assert list(outside.iterdir()) == []


@pytest.mark.parametrize("base", ["host", "real"])
async def test_a_toolkits_lib_and_bin_join_the_images_through_its_symlinks(
    node, on_node, name, base
):
    image = "host" if base == "host" else import_image(node, name, system_layer())
    node.write("kit/bin/tool", "#!/bin/sh\ncat /lib/extra /workspace/file", 0o755)
    node.write("kit/lib/extra", "extra ")
    node.write("work/file", "work")
    stack = {"workspace": node.folder / "work", "toolkits": [node.folder / "kit"] * 2}
    async with await start(on_node, image, **stack) as sandbox:
        assert (
            await sh(sandbox, "tool; echo; pwd; stat -c %a /tmp")
            == "extra work\n/workspace\n1777\n"
        )
        await sh(sandbox, "rm /lib/extra")
        await sandbox.pack_diff(f"{name}-after")
    assert await sh_in(on_node, f"{name}-after", "tool 2>/dev/null || pwd") == "work/workspace\n"


async def test_the_images_env_workdir_and_user_hold_for_scripts_commands_and_snapshots(
    node, on_node, name
):
    require(node, "subordinate ids")
    defaults = {"Env": ["COLOUR=green"], "WorkingDir": "/srv/app", "User": "app"}
    import_image(node, name, system_layer(), **defaults)
    report = "echo $(id -u) $HOME $PWD $COLOUR"
    node.write("rows.jsonl", '{"a": 1}\n')
    script = f"{report}; cat $DSEC_INPUT > $DSEC_RESULT"
    task = node.finish(f"--image {name} --manifest rows.jsonl --snapshot {name}-2", stdin=script)
    assert (task["stdout"], task["result"]) == ("1000 /home/app /srv/app green\n", {"a": 1})
    assert await sh_in(on_node, name, report) == task["stdout"]
    assert node.finish(f"--image {name}-2", stdin=report)["stdout"] == task["stdout"]


@pytest.mark.slow
async def test_a_stack_deeper_than_a_mounts_options_can_name_starts(new_cluster):
    cluster = new_cluster(config="limits.toolkits = 150\nnode.mounted_layers = 3")
    names = []
    async with DSecClient(cluster.url) as client:
        async with await start(client) as sandbox:
            for number in range(120):
                await sh(sandbox, f"rm -f /n*; echo {number} > /n{number}; echo {number} > /top")
                names.append((await sandbox.pack_diff(f"kit{number}", kind="toolkit")).name)
        script = "cat /top /n0; find /n* | wc -l"
        assert (await sh_in(client, "host", script, toolkits=names)).split() == ["119", "0", "120"]
        async with await start(client, toolkits=names) as live:
            await sh_in(client, "host", "true", toolkits=names[:1], workspace=cluster.folder)
            assert len(launcher_mounts(cluster)) <= 3
            assert await sh(live, "cat /n7") == "7\n"


@pytest.mark.slow
async def test_the_unpacked_cache_is_bounded_and_keeps_what_is_in_use_across_a_restart(new_cluster):
    cluster = new_cluster(config='node.layers = "unpacked"\nnode.layer_cache_bytes = "2500K"')
    images = [data_image(cluster, name) for name in ("live", "second", "third")]
    async with DSecClient(cluster.url) as client, await start(client, "live") as live:
        (kept,) = cached(cluster)
        cluster.kill("node1")
        cluster.up()
        for image in (*images[1:], "second"):
            assert await holds_its_data(client, image)
            wait_until(lambda: len(os.listdir(cluster.home.node("node1").sandboxes)) == 1)
            assert len(cached(cluster)) == 2
            assert kept in cached(cluster)
        assert (await live.read_file("/data")).startswith(b"live")
        with pytest.raises(DSecError, match=r"more than the node's cache"):
            await start(client, data_image(cluster, "huge", 3 << 20))


@pytest.mark.parametrize("way", ["auto", "unpacked"])
@pytest.mark.slow_but("auto")
async def test_a_damaged_store_is_named_and_mended(new_cluster, way):
    cluster = new_cluster(config=f'node.layers = "{way}"\ncontroller.max_requeues = 0')
    import_image(cluster, "system", system_layer())
    before = set(cluster.home.store.glob("chunks/*/*"))
    import_image(
        cluster, "second", system_layer(), tar(member("data", b"second" + os.urandom(1 << 20)))
    )
    largest = max(set(cluster.home.store.glob("chunks/*/*")) - before, key=os.path.getsize)
    largest.write_bytes(largest.read_bytes()[:-9] + b"different")
    task = cluster.finish("--image second --wrap 'cat /data >/dev/null'")
    assert task["state"] == "NODE_FAIL"
    assert "layer sha256:" in task["reason"]
    assert "damaged" in task["reason"]

    cluster.run("dimage import second.tar second")
    async with DSecClient(cluster.url) as client:
        assert await holds_its_data(client, "second")


def test_a_task_that_is_cancelled_does_not_wait_for_its_layers(new_cluster):
    cluster = new_cluster()
    chunk = metadata_of_new_image(cluster, "slow")
    chunk.unlink()
    os.mkfifo(chunk)
    job = cluster.submit("--image slow --wrap true")
    # This opens once the node reads the chunk, and the node then waits for it to close.
    with chunk.open("wb"):
        cluster.run(f"dcancel {job}")
        assert cluster.wait(job)[0]["state"] == "CANCELLED"


def test_an_ordinary_user_can_remove_the_home_of_a_cluster_that_is_down(new_cluster, ordinary_user):
    cluster = new_cluster(user=ordinary_user)
    locked = tar(member("locked/", mode=0o500, uid=1000), "locked/file")
    import_image(cluster, "locked", system_layer(), locked)
    assert cluster.finish("--image locked --wrap true")["state"] == "COMPLETED"
    cluster.down()
    cluster.run(["rm", "-rf", cluster.home.path / "nodes"])


async def test_an_images_user_can_write_to_a_workspace_that_is_open_to_all(node, on_node, name):
    require(node, "subordinate ids")
    import_image(node, name, system_layer(), User="app")
    node.run("mkdir -p repo/src; echo old >repo/src/file; chmod -R a+rwX repo")
    script = "echo new >>src/file; echo made >made; cat src/file made"
    assert await sh_in(on_node, name, script, workspace=node.folder / "repo") == "old\nnew\nmade\n"
