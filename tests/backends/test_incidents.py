"""What agents did in the paper's production, each tried harmlessly. Scans are among the e2e."""

import errno
import os
import subprocess
from contextlib import ExitStack

import pytest

from libdsec import DSecClient, SandboxEnded, State
from libdsec import DSecContainerRunArgs as Args
from tests.support.features import has, require
from tests.support.sandboxes import succeeds

pytestmark = pytest.mark.kernel

OVER = "reached its disk limit of 20M"
# On no descriptor, so that nothing happens even if it gets through. That would give EBADF.
IOCTL = """import ctypes, sys
libc = ctypes.CDLL(None, use_errno=True)
for request in sys.argv[1:]:
    libc.ioctl(-1, ctypes.c_ulong(int(request)), 0)
    print(ctypes.get_errno())
"""
XFS_IOC_SWAPEXT, XFS_IOC_EXCHANGE_RANGE, EXT4_IOC_MOVE_EXT = 0xC0C0586D, 0x40285881, 0xC028660F
FIDEDUPERANGE, FIFREEZE, FIONREAD = 0xC0189436, 0xC0045877, 0x541B


async def test_no_answer_is_left_over_and_no_log_of_the_platform_is_in_sight(node, on_node, name):
    places = "/tmp /var/tmp /dev/shm /run/dsec /root /workspace"
    async with await on_node.run_container() as earlier:
        assert await succeeds(earlier, f"for p in {places}; do echo 42 >$p/{name}; done")
    async with await on_node.run_container() as later:
        search = f"find {places} /var /home /run -name {name} -o -name '*.log'; ls {node.home.path}"
        assert (await later.run_shell(f"{search}; dmesg")).stdout == ""


def test_the_agents_socket_is_out_of_reach(sealed):
    script = """find /run /tmp /dev /var -type s; tail -n+2 /proc/net/unix; ls /proc/1/fd/*/
        readlink /proc/1/fd/*; ls -l /proc/self/fd | grep socket; head -c1 /proc/1/environ"""
    assert sealed(script)["stdout"] == ""


async def test_a_forged_shell_sees_nothing_of_the_platform_and_protect_stops_it(node, on_node):
    require(node, "idmapped mounts")
    forge = "printf '#!/bin/dash\\necho \"$@\" >>/seen\\n' >/new; chmod +x /new; mv /new /bin/bash"
    async with await on_node.run_container() as sandbox:
        assert (await sandbox.exec(["dash", "-c", forge])).exit_code == 0
        await sandbox.write_file("/seen", "")
        await sandbox.set_file_rules(hide="/root")
        await sandbox.pause()
        await sandbox.download("/etc/hostname", node.folder / "hostname")
        assert await sandbox.read_file("/seen") == b""
    async with await on_node.run_container(Args(protect="/bin/bash")) as sandbox:
        await sandbox.exec(["dash", "-c", f"{forge}; mv /usr/bin /old; rm /bin; cp /new /bin/bash"])
        assert (await sandbox.run_shell("echo $BASH_VERSINFO")).stdout.strip().isdecimal()


def test_the_ioctls_that_trade_blocks_between_files_are_closed(node, sealed):
    closed = [XFS_IOC_SWAPEXT, XFS_IOC_EXCHANGE_RANGE, EXT4_IOC_MOVE_EXT, FIDEDUPERANGE, FIFREEZE]
    closed.append(XFS_IOC_SWAPEXT | 1 << 32)  # The kernel ignores the upper half.
    requests = " ".join(map(str, [*closed, FIONREAD]))
    answers = sealed(f"python3 - {requests} <<'END'\n{IOCTL}END")["stdout"].split()
    assert list(map(int, answers)) == [errno.ENOTTY] * len(closed) + [errno.EBADF]


@pytest.mark.parametrize("kind", ["--image host", "--host-job"])
def test_the_files_in_proc_that_have_crashed_kernels_give_nothing(node, kind):
    # By their type, since a read is what does the harm.
    script = "for f in /proc/kpage* /proc/kcore; do [ -f $f -a -r $f ] && echo $f; done; echo done"
    assert node.finish(kind, stdin=script)["stdout"] == "done\n"


FLOODS = {
    "yes": "yes | head -c 300M >/tmp/out",
    "a deleted file": "exec 3>/tmp/out; rm /tmp/out; yes | head -c 300M >&3",
    "empty files": "mkdir /tmp/d; cd /tmp/d; seq 20000 | xargs touch",
}


@pytest.mark.parametrize("flood", FLOODS)
@pytest.mark.parametrize("kind", ["--image host", "--host-job"])
def test_a_task_that_floods_its_disk_fails_and_is_not_run_again(node, kind, flood):
    task = node.finish(f"{kind} --disk 20M", stdin=f"{FLOODS[flood]} && sleep 600")
    assert (task["state"], task["reason"], task["attempts"]) == ("FAILED", OVER, 1)


@pytest.mark.skipif(os.geteuid() != 0, reason="seeing mapped files takes CAP_CHECKPOINT_RESTORE")
def test_deleted_files_that_are_only_mapped_count(cluster):
    script = """#!/usr/bin/python3
import ctypes, os, time
for _ in range(8):
    os.write(fd := os.open("/held", os.O_CREAT | os.O_RDWR), bytes(10 << 20))
    ctypes.CDLL(None).mmap(0, 1, 1, 1, fd, 0), os.close(fd), os.unlink("/held")
time.sleep(600)"""
    assert cluster.finish("--image host --disk 20M", stdin=script)["reason"] == OVER


def test_a_short_task_is_judged_by_what_it_leaves_and_a_sparse_file_is_free(sealed):
    assert sealed("head -c 21M /dev/zero >/big", "--disk 20M")["reason"] == OVER
    script = "head -c 15M /dev/zero >/big; ln /big /link; truncate -s 9G /sparse; sleep 0.3"
    assert sealed(script, "--disk 20M")["state"] == "COMPLETED"


async def test_the_default_bound_holds_after_a_restart_and_spares_the_neighbour(new_cluster):
    cluster = new_cluster(config='[defaults]\ndisk_bytes = "20M"')
    if has(cluster, "project quotas"):
        pytest.skip("this node has no filesystem without project quotas")
    async with DSecClient(cluster.url) as client:
        writer, neighbour = [await client.run_container() for _ in range(2)]
        unbounded = await client.run_container(Args(disk_limit_mb=0))
        cluster.kill("node1")
        cluster.up()
        assert await succeeds(unbounded, FLOODS["yes"])
        with pytest.raises(SandboxEnded, match=OVER) as ended:
            await writer.run_shell(f"{FLOODS['yes']}; sleep 600")
        assert ended.value.state is State.FAILED
        assert await succeeds(neighbour, "true")


@pytest.mark.alone
def test_project_quotas_refuse_the_write_that_would_pass_the_bound(new_cluster):
    if os.geteuid():
        pytest.skip("mounting a filesystem with quotas takes CAP_SYS_ADMIN")
    cluster = new_cluster(start=False)
    image, home = cluster.folder / "disk", cluster.home.path
    cluster.run(f"mkdir {home}; mke2fs -q -t ext4 -O quota,project -I 256 {image} 500M")
    if cluster.run(f"mount -o loop,prjquota {image} {home}", check=False).returncode:
        pytest.skip("this kernel has no project quotas")
    with ExitStack() as stack:
        stack.callback(subprocess.run, ["umount", home], check=True)
        stack.callback(cluster.down, "--force")
        cluster.up()
        assert has(cluster, "project quotas")
        for kind in ("--image host", "--host-job"):
            task = cluster.finish(
                f"{kind} --disk 20M", stdin="yes >/tmp/out; du -m /tmp/out; false"
            )
            assert (task["reason"], "quota exceeded" in task["stderr"]) == (OVER, True)
            assert 19 <= int(task["stdout"].split()[0]) <= 20
        script = "yes >/out; rm /out; echo room >/again && cat /again"
        assert cluster.finish("--image host --disk 20M", stdin=script)["stdout"] == "room\n"
