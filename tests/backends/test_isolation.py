"""What a container can see and do, as root's and as an ordinary user's."""

import os
import socket
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.features import has, require
from tests.support.waiting import wait_until

pytestmark = pytest.mark.kernel

KINDS = pytest.mark.parametrize("kind", ["--image host", "--host-job"])
CONNECT = """#!/usr/bin/python3
import socket, sys
family, address = (socket.AF_UNIX, sys.argv[1]) if "/" in sys.argv[1] else (
    socket.AF_INET, ("127.0.0.1", int(sys.argv[1])))
print("reached" if socket.socket(family).connect_ex(address) == 0 else "blocked")
"""


@contextmanager
def unix_server(path):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))
        path.chmod(0o777)
        server.listen()
        yield


@KINDS
def test_every_namespace_is_the_sandboxs_own(node, kind):
    names = ["user", "pid", "mnt", "net", "ipc", "uts", "cgroup"]
    task = node.finish(kind, stdin=f"cd /proc/self/ns; readlink {' '.join(names)}")
    inside = task["stdout"].split()
    assert len(inside) == len(names)
    assert not {os.readlink(f"/proc/self/ns/{name}") for name in names} & set(inside)


def test_a_sealed_task_is_root_in_a_root_of_its_own(sealed):
    script = "id -u; cat /proc/1/comm; hostname; ls -A /home /root /tmp | grep -v '^/' | xargs"
    assert sealed(script)["stdout"].split() == ["0", "dsec-agent", "sandbox"]


def test_writes_stay_in_their_sandbox(sealed):
    places = "/made /etc/made /usr/local/bin/made /opt/made /tmp/made /root/made /dev/shm/made"
    assert sealed(f"touch {places}")["state"] == "COMPLETED"
    assert sealed(f"ls {places}")["stdout"] == ""
    assert not any(map(os.path.exists, ["/made", "/etc/made", "/usr/local/bin/made"]))


def test_root_inside_may_change_the_hosts_files_in_its_own_layer(cluster):
    require(cluster, "idmapped mounts")
    script = """set -e; [ "$(cat /proc/1/comm)" = dsec-agent ]; [ "$(hostname)" = sandbox ]
        echo x >> /etc/passwd; rm /usr/bin/env; mv /usr/sbin /usr/moved; ls /usr/moved | wc -l"""
    task = cluster.finish("--image host", stdin=script)
    assert (task["state"], task["stderr"]) == ("COMPLETED", "")
    assert int(task["stdout"]) > 0
    assert Path("/usr/bin/env").exists()


def test_the_host_image_shows_only_what_every_user_can_read(sealed, other_user):
    with tempfile.TemporaryDirectory(dir="/etc", prefix="dsec-test-") as folder:
        os.chmod(folder, 0o755)
        for name, mode in {"public": 0o644, "private": 0o640}.items():
            Path(folder, name).write_text(f"{name} text\n")
            Path(folder, name).chmod(mode)
        script = f"cd {folder}; chmod 644 private; ln private link; cat private link public"
        assert sealed(script)["stdout"] == "public text\n"


def test_a_job_sees_the_host_as_it_was_at_submission_or_later(sealed, other_user):
    with tempfile.TemporaryDirectory(dir="/etc", prefix="dsec-test-") as folder:
        os.chmod(folder, 0o755)
        assert sealed(f"cat {folder}/new")["state"] == "FAILED"
        Path(folder, "new").write_text("installed")
        Path(folder, "new").chmod(0o644)
        assert sealed(f"cat {folder}/new")["stdout"] == "installed"


@KINDS
def test_a_sandbox_sees_no_other_and_nothing_of_the_daemons(node, kind):
    other = node.submit(f"{kind} --wrap 'echo secret > /tmp/mine; echo up; exec sleep 600'")
    wait_until(lambda: node.output(f"dlog {other}"))
    script = f"""
        cat /proc/[0-9]*/comm | sort -u | xargs
        ls /proc/self/fd | xargs
        cat /tmp/mine /proc/1/environ {node.home.token}; ls -A {node.home.path}
        readlink /proc/1/fd/* /proc/1/exe"""
    processes, descriptors = node.finish(kind, stdin=script)["stdout"].splitlines()
    assert set(processes.split()) <= {"dsec-agent", "sh", "cat", "sort", "xargs"}
    assert descriptors == "0 1 2 3"


def test_the_daemons_environment_stays_outside(new_cluster):
    cluster = new_cluster(start=False)
    cluster.run("dsec up", env={"DAEMON_SECRET": "1"})
    for kind in ("--image host", "--host-job"):
        task = cluster.finish(kind, stdin="env; cat /proc/*/environ")
        assert "DSEC_JOB_ID" in task["stdout"]
        assert "DAEMON_SECRET" not in task["stdout"]


def test_a_bind_around_the_clusters_home_does_not_show_it(node):
    flags = f"--image host --bind {node.home.path.parent}:/outer:ro"
    assert node.finish(flags, stdin="ls /outer; ls -A /outer/home")["stdout"] == "home\n"


@KINDS
@pytest.mark.parametrize(("network", "answer"), [("none", "blocked\n"), ("host", "reached\n")])
def test_the_hosts_network_is_there_only_if_asked(node, kind, network, answer):
    node.write("connect", CONNECT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        task = node.finish(f"{kind} --network {network} connect {server.getsockname()[1]}")
    assert task["stdout"] == answer


def test_the_hosts_sockets_are_closed_unless_bound_by_name(node):
    node.write("connect", CONNECT)
    path = node.folder / "server.sock"
    with unix_server(path):
        assert node.finish(f"connect {path}")["stdout"] == "blocked\n"
        folder = f"--image host --bind {node.folder}:/in connect /in/server.sock"
        assert node.finish(folder)["stdout"] == "blocked\n"
        named = f"--image host --bind {path}:/server.sock connect /server.sock"
        assert node.finish(named)["stdout"] == "reached\n"


def test_a_socket_made_after_a_host_job_started_is_closed_too(node):
    require(node, "Landlock for Unix sockets")
    node.write("connect", CONNECT, 0o755)
    job = node.submit("--wrap 'until [ -e go ]; do sleep 0.02; done; ./connect ./late.sock'")
    node.wait_for_state(job, "RUNNING")
    with unix_server(node.folder / "late.sock"):
        node.write("go", "")
        assert node.log(node.wait(job)[0]) == "blocked\n"


@KINDS
def test_dangerous_calls_fail(node, kind):
    script = """
        try() { "$@" >/dev/null 2>&1 && echo "allowed: $*"; }
        try true
        try unshare --user true
        try unshare --mount true
        try mount -t tmpfs none /mnt
        try mknod /tmp/disk b 8 0
        try hostname other
        try prlimit --pid 1 --nofile=1
        try renice -n 5 -p 1
        try head -c 1 /proc/1/mem
        try sh -c 'cat /proc/sys/vm/swappiness > /proc/sys/vm/swappiness'
        try python3 -c 'import socket; socket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET)'
        try python3 -c 'import socket; socket.socket(socket.AF_INET, socket.SOCK_RAW, 1)'
        head -c 8 /proc/kpagecgroup /proc/kcore /proc/kallsyms /proc/cmdline -q
        ls /sys | xargs; grep Seccomp: /proc/self/status"""
    lines = node.finish(kind, stdin=script)["stdout"].splitlines()
    assert lines == ["allowed: true", "devices fs kernel", "Seccomp:\t2"]


def test_clone3_makes_no_user_namespace(sealed):
    script = """#!/usr/bin/python3
import ctypes, errno, os
libc = ctypes.CDLL(None, use_errno=True)
arguments = (ctypes.c_uint64 * 8)(0x10000000, 0, 0, 0, 17)
if libc.syscall(435, arguments, 64) == 0:
    os._exit(0)
print(errno.errorcode.get(ctypes.get_errno()))
"""
    assert sealed(script)["stdout"] == "ENOSPC\n"


def test_a_pair_of_sockets_is_unix_or_never_reaches_its_protocol(sealed):
    script = """#!/usr/bin/python3
import errno, socket
socket.socketpair()
try:
    socket.socketpair(socket.AF_INET)
except OSError as error:
    print(errno.errorcode[error.errno])
"""
    # IP itself would answer that it makes no pairs.
    assert sealed(script)["stdout"] == "EAFNOSUPPORT\n"


def test_it_works_as_a_normal_machine(sealed):
    script = """#!/usr/bin/python3
import multiprocessing, os, pty, socket
with multiprocessing.Pool(2) as pool:
    assert pool.map(abs, [-1, -2]) == [1, 2]
assert os.isatty(pty.openpty()[1])
with socket.create_server(("localhost", 80)):
    socket.create_connection((socket.gethostname().replace("sandbox", "localhost"), 80))
socket.gethostbyname(socket.gethostname())
os.system("echo one > /dev/stdout; bash -c 'cat <(nproc)'")
"""
    task = sealed(script)
    assert (task["stdout"], task["stderr"]) == ("one\n1\n", "")


def test_a_sealed_task_can_become_other_users_where_it_has_a_range_of_ids(node, sealed):
    task = sealed("setpriv --reuid 1000 --regid 1000 --clear-groups id -u")
    assert task["stdout"] == ("1000\n" if has(node, "subordinate ids") else "")


def test_a_host_job_writes_its_folder_and_a_private_tmp_and_nothing_else(node, new_terminal):
    elsewhere = new_terminal(user=node.account).write("data", "readable").parent
    script = f"""id -u; cat {elsewhere}/data; echo; touch here /tmp/private-to-the-task
        for folder in {elsewhere} /run /var/tmp /dev /; do touch $folder/x && echo $folder; done"""
    assert node.finish("", stdin=script)["stdout"] == f"{node.account.uid}\nreadable\n"
    assert (node.folder / "here").stat().st_uid == node.account.uid
    assert not Path("/tmp/private-to-the-task").exists()


def test_a_bind_is_written_as_the_submitter_unless_it_is_read_only(node):
    node.run("mkdir out in")
    task = node.finish("--image host --bind out:/out --bind in:/in:ro --wrap 'touch /out/a /in/b'")
    assert "Read-only" in task["stderr"]
    assert (node.folder / "out/a").stat().st_uid == node.account.uid
    assert not (node.folder / "in/b").exists()


@KINDS
def test_on_roots_cluster_a_job_has_only_its_submitters_rights(
    cluster, new_terminal, other_user, kind
):
    require(cluster, "idmapped mounts")
    theirs = new_terminal(cluster, other_user)
    cluster.write("public", "public\n")
    cluster.write("private", "private\n", 0o600)
    script = f"cd {cluster.folder}; cat private public; touch new; touch {theirs.folder}/own"
    binds = f"--bind {cluster.folder} --bind {theirs.folder}"
    assert theirs.finish(f"{kind} {binds}", stdin=script)["stdout"] == "public\n"
    assert not (cluster.folder / "new").exists()
    assert (theirs.folder / "own").stat().st_uid == other_user.uid

    task = theirs.finish(f"{kind} -o {cluster.folder}/public --wrap 'echo overwritten'")
    assert (task["state"], "Permission denied" in task["reason"]) == ("BOOT_FAIL", True)
    assert (cluster.folder / "public").read_text() == "public\n"


def test_a_host_job_runs_from_the_root_folder(node):
    assert node.finish("-o /dev/null --wrap pwd", cwd="/")["stdout"] == "/\n"
