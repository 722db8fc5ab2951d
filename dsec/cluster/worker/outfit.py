"""The files that are one worker's own in its root: how it boots, and how it finds its cluster."""

import os
import shlex
import site
import sys
from pathlib import Path

from dsec.cluster.worker import guest
from dsec.cluster.worker.record import Worker
from dsec.cluster.worker.view import inside
from dsec.files import write_file
from dsec.guest_kernel import Kernel
from dsec.host_credentials import HostCredentials

# The guest has no way to load one later, so a sandbox can't make it load any.
MODULES = (
    *("virtio_rng", "virtio_blk", "virtio_net", "virtio_balloon"),
    *("overlay", "erofs", "loop"),
    *("veth", "sch_ingress", "cls_bpf", "tcp_diag", "udp_diag"),
    *("nft_ct", "nft_masq", "nft_chain_nat", "nft_reject_inet"),
)


def furnish(root: Path, worker: Worker, credentials: HostCredentials) -> None:
    inside(root, guest.TOP).mkdir(0o711)
    inside(root, guest.HOME).mkdir()
    if worker.store_folder:
        inside(root, guest.STORE).mkdir()
    (folder := inside(root, guest.MODULES)).mkdir()
    modules = Kernel(Path(worker.kernel).parent).modules(MODULES)
    for number, (name, data) in enumerate(modules.items()):
        (folder / f"{number:03}-{name}.ko").write_bytes(data)
    write_file(str(inside(root, guest.CREDENTIALS)), credentials.encoded())
    inside(root, guest.CONFIG).write_text(_config(worker))
    inside(root, guest.INIT).write_text(_init(credentials.name, worker))
    inside(root, guest.INIT).chmod(0o700)


def _config(worker: Worker) -> str:
    """It lies over the controller's settings."""
    store = f'[store]\nlocation = "{guest.STORE}"\n' if worker.store_folder else ""
    return f"[node]\nhost_files = false\n{store}"


def python_variables() -> dict[str, str]:
    """With these alone, a Python finds the modules that this one does."""
    # The keeper runs in /, where an empty or relative entry would have all of the host shown.
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders = [path for path in entries if os.path.isabs(path) and os.path.realpath(path) != "/"]
    return {
        "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "PYTHONPATH": os.pathsep.join(folders),
        "PYTHONUSERBASE": site.getuserbase(),
    }


def _init(name: str, worker: Worker) -> str:
    variables = python_variables() | {
        "HOME": "/root",
        "LANG": "C.UTF-8",
        # /tmp is read-only if DSec is installed in it.
        "TMPDIR": "/dev/shm",
        # The guest has none, so its node offers no VMs, where it would else emulate them.
        "DSEC_VM_ACCEL": "kvm",
    }
    command = [sys.executable, "-P", "-m", guest.__name__, name]
    command += ["--advertise", f"{worker.host}:{worker.port}"]
    exports = shlex.join(f"{key}={value}" for key, value in variables.items())
    # Python may need /dev/urandom to start.
    return f"#!/bin/sh\nexport {exports}\nmount -t devtmpfs dev /dev\nexec {shlex.join(command)}\n"
