"""Pid 1 in a worker VM: readies the machine, and keeps the node's daemon running.

Its arguments are the daemon's. When it ends, so does the guest.
"""

import os
import resource
import socket
import subprocess
import sys
import termios
import time
from pathlib import Path

from dsec.cluster.worker.syscalls import load_module, mount
from dsec.plan import Mount

# All that is the worker's own.
TOP = Path("/dsec-worker")
INIT, MODULES, HOME, STORE = TOP / "init", TOP / "modules", TOP / "home", TOP / "store"
CREDENTIALS, CONFIG = TOP / "credentials.json", TOP / "dsec.toml"
ROOT_TAG, STORE_TAG = "root", "store"
# Link-local, which no broad network rule opens: HOST stands for the host's loopback.
NETWORK, HOST, RESOLVER, ADDRESS = (f"169.254.213.{last}" for last in ("0/24", 2, 3, 15))
PORT = 6818
SCRATCH_FOLDERS = ("/run", "/tmp", "/var/tmp")
# Starts the line that says why the guest ends.
VERDICT = "init: "

# The cluster's settings may name the host's loopback, for the controller, a mirror or S3. So what
# the node's own processes connect to at 127.0.0.0/8 goes to the host. Sandboxes have other ids.
_ROUTES = f"""
link set lo up
link set eth0 up
address add {ADDRESS}/24 dev eth0
route add default via {HOST}
route add 127.0.0.0/8 via {HOST} src {ADDRESS} table 1
rule add priority 1 from 0.0.0.0/32 uidrange 0-0 lookup 1
rule add priority 2 from {ADDRESS} lookup 1
rule add priority 3 lookup local
rule delete priority 0
"""
_MOST_FILES, _MOST_PIDS = 1 << 20, 1 << 22
_RESTART_PAUSE_S = 1
_CONSOLE = "/dev/ttyS0"


def main(name: str, *flags: str) -> None:
    try:
        _mount_kernel_folders()
        for module in sorted(MODULES.iterdir()):
            load_module(module)
        socket.sethostname(name[:64])
        Path("/proc/sys/net/ipv4/conf/eth0/route_localnet").write_text("1")
        subprocess.run(["ip", "-batch", "-"], input=_ROUTES, text=True, check=True)
        resource.setrlimit(resource.RLIMIT_NOFILE, (_MOST_FILES, _MOST_FILES))
        Path("/proc/sys/kernel/pid_max").write_text(str(_MOST_PIDS))
        _make_home(name)
        _keep_node(flags)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"{VERDICT}{error}", flush=True)
    termios.tcdrain(sys.stdout)
    Path("/proc/sysrq-trigger").write_text("b")


def _mount_kernel_folders() -> None:
    plain = Mount.NO_SUID | Mount.NO_DEVICES
    mount("proc", "/proc", plain)
    mount("sysfs", "/sys", plain)
    mount("cgroup2", "/sys/fs/cgroup", plain)
    os.symlink("/proc/self/fd", "/dev/fd")
    for folder in ("/dev/pts", "/dev/shm"):
        os.mkdir(folder)
    mount("devpts", "/dev/pts", Mount.NO_SUID)
    for folder in (*SCRATCH_FOLDERS, "/dev/shm"):
        # DSec may be installed in there.
        if not os.listdir(folder):
            mount("tmpfs", folder, plain)
    # Each of the host's folders is mounted at its first use, which the node must not be.
    for entry in os.scandir("/"):
        if entry.is_dir():
            os.listdir(entry)


def _make_home(name: str) -> None:
    mount("ext4", HOME, Mount.NONE, "noinit_itable,discard", source="/dev/vda")
    HOME.chmod(0o711)
    (HOME / CONFIG.name).write_bytes(CONFIG.read_bytes())
    (HOME / "logs").mkdir(0o700)
    # The host keeps the console, so the log outlasts a crash.
    (HOME / "logs" / f"{name}.log").symlink_to(_CONSOLE)
    if STORE.exists():
        mount("virtiofs", STORE, Mount.NO_SUID | Mount.NO_DEVICES, source=STORE_TAG)


def _keep_node(flags: tuple[str, ...]) -> None:
    """A daemon that was killed is replaced, and finds its sandboxes. One that gave up is not."""
    command = [sys.executable, "-P", "-m", "dsec.dsecslurmd.main", "--home", str(HOME)]
    command += ["--join", str(CREDENTIALS), "--listen", f"{ADDRESS}:{PORT}", *flags]
    while True:
        daemon = os.posix_spawn(sys.executable, command, os.environ)
        while (ended := os.wait())[0] != daemon:
            pass
        if not os.WIFSIGNALED(ended[1]):
            return
        print(f"the node's daemon was killed by signal {os.WTERMSIG(ended[1])}", flush=True)
        time.sleep(_RESTART_PAUSE_S)


if __name__ == "__main__":
    main(*sys.argv[1:])
