"""A sandbox that was half made ahead must be no different from any other."""

import pytest

from libdsec import DSecClient, DSecContainerRunArgs
from tests.support.features import require
from tests.support.sandboxes import eventually

pytestmark = pytest.mark.kernel

TRAITS = "cat /workspace/name; ls /left; df --output=size /dev/shm; readlink /proc/self/ns/net"


async def spare_inode(cluster):
    spare = cluster.home.node("node1").spare
    await eventually((spare / "work/work").exists)
    return spare.stat().st_ino


def inode_of(cluster, sandbox):
    [folder] = cluster.home.node("node1").sandboxes.glob(f"{sandbox.id}[._]*")
    return folder.stat().st_ino


async def test_a_spare_goes_only_to_a_sandbox_of_its_kind_and_is_fresh(cluster):
    require(cluster, "EROFS mounts")
    for name in "ab":
        cluster.run(f"mkdir {name}; echo {name} >{name}/name")

    async with DSecClient(cluster.url) as client:

        async def start(name, memory_mb):
            args = DSecContainerRunArgs(workspace=cluster.folder / name, memory_limit_mb=memory_mb)
            sandbox = await client.run_container(args)
            traits = (await sandbox.run_shell(f"{TRAITS}; touch /left")).stdout.split()
            assert traits[:-1] == [name, "1K-blocks", str(memory_mb * 1024)]
            networks.append(traits[-1])
            return sandbox

        networks = []
        for name, memory_mb in [("a", 64), ("b", 64), ("b", 128), ("a", 128)]:
            await start(name, memory_mb)
            await spare_inode(cluster)

        async def takes_the_spare():
            """Not every time, since the view of the host is renewed each second."""
            inode = await spare_inode(cluster)
            return inode_of(cluster, await start("a", 128)) == inode

        await eventually(takes_the_spare)
        assert len(set(networks)) == len(networks)


async def test_a_node_without_root_uses_spares_too(rootless_cluster):
    async def takes_the_spare():
        inode = await spare_inode(rootless_cluster)
        async with await client.run_container() as sandbox:
            assert (await sandbox.run_shell("mkdir /new && id -u")).stdout == "0\n"
            return inode_of(rootless_cluster, sandbox) == inode

    async with DSecClient(rootless_cluster.url) as client, await client.run_container():
        await eventually(takes_the_spare)


async def test_a_spare_does_not_outlast_its_use_or_its_daemon(new_cluster):
    cluster = new_cluster()
    spare = cluster.home.node("node1").spare
    async with DSecClient(cluster.url) as client:
        await (await client.run_container()).stop()
        await spare_inode(cluster)
        await eventually(lambda: not spare.exists())

        await (await client.run_container()).stop()
        await spare_inode(cluster)
    cluster.kill("node1")
    cluster.down("--force")
    assert not spare.exists()
    assert cluster.leftovers() == []
