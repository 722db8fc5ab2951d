"""Holds one worker VM on the host: its files, its virtiofsds, libvirt, and its log.

It is pid 1 of a pid and a mount namespace. However it ends, no process, mount or disk is left.
"""

import logging
import os
import re
import resource
import signal
import socket
import stat
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import dsec
from dsec import pidfile
from dsec.cluster.worker import domain, guest, outfit, view
from dsec.cluster.worker.record import Worker, WorkerHome
from dsec.cluster.worker.sharing import share
from dsec.cluster.worker.syscalls import bind, mount
from dsec.daemon import log_to
from dsec.errors import DSecError
from dsec.home import Home
from dsec.host_credentials import load_credentials
from dsec.hypervisor import format_disk
from dsec.plan import Mount

_DEVICES = ("null", "zero", "random", "urandom")
# Beside the modules it holds libvirt's files, and QEMU's log.
_SCRATCH = "mode=755,size=128m"
# virtiofsd takes no path with a comma, which the home or the store may have.
_SHARES = Path("/dev/shares")
_LINE_BYTES = 2048
_LAST_WORDS_S = 2
_VERDICT = re.compile(f"Kernel panic.*|^({guest.VERDICT}|{domain.VERDICT}|dsecslurmd: ).*")

log = logging.getLogger(__name__)


class _Log:
    """Takes lines from the guest's console and from the programs. It trusts none of them."""

    def __init__(self) -> None:
        self.verdict = ""
        self.readers: list[threading.Thread] = []

    def follow(self, source: socket.socket, accepts: bool = False) -> None:
        def read() -> None:
            with (source.accept()[0] if accepts else source).makefile("rb") as lines:
                while line := lines.readline(_LINE_BYTES):
                    text = line.decode(errors="replace").rstrip()
                    text = "".join(each if each.isprintable() else " " for each in text)
                    log.info("%s", text)
                    if found := _VERDICT.search(text):
                        self.verdict = found[0]

        self.readers.append(threading.Thread(target=read, daemon=True))
        self.readers[-1].start()


def main(home: str, name: str) -> None:
    place = WorkerHome(Home(home), name)
    # Pid 1 gets no signal that it does not handle.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("it was stopped"))
    try:
        pidfile.claim(place.pid_file)
        log_to(place.log)
        reason = _keep(place)
    except (DSecError, SystemExit) as error:
        reason = str(error)
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}"
    log.warning("the worker VM has ended: %s", reason)
    with suppress(OSError):
        place.reason.write_text(reason)
    sys.exit(reason)


def _keep(place: WorkerHome) -> str:
    """Returns why the guest has ended."""
    worker = place.load()
    assert worker
    # virtiofsd has a descriptor for each file that the guest remembers.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    scratch = place.path / "mounts"
    scratch.mkdir(exist_ok=True)
    mount("tmpfs", scratch, Mount.NO_SUID, _SCRATCH)
    _make_root(scratch / "root", place, worker)
    folders = {guest.ROOT_TAG: scratch / "root"}
    if worker.store_folder:
        folders[guest.STORE_TAG] = Path(worker.store_folder)
    _make_devices(scratch / "dev", place, worker, folders)

    said, saying = socket.socketpair()
    running = []
    with saying:
        for tag in folders:
            with _listen(domain.FOLDER / tag, worker) as listener:
                # Others write the store too.
                may_cache = tag != guest.STORE_TAG
                running.append(share(_SHARES / tag, listener, saying, may_cache=may_cache))
        console = _listen(domain.CONSOLE, worker)
        arguments = (str(worker.spare_id), domain.describe(place.name, worker, list(folders)))
        running.append(
            subprocess.Popen(
                [sys.executable, "-P", "-m", domain.__name__, *arguments],
                stdout=saying.fileno(),
                stderr=saying.fileno(),
                # The caller's own may hold tokens and keys.
                env=outfit.python_variables() | {"HOME": str(domain.FOLDER)},
            )
        )
    lines = _Log()
    lines.follow(said)
    lines.follow(console, accepts=True)
    while os.wait()[0] not in {process.pid for process in running}:
        pass
    # When QEMU fails, virtiofsd ends at once, and libvirt tells why a moment later.
    for reader in lines.readers:
        reader.join(_LAST_WORDS_S)
    return lines.verdict or f"QEMU or virtiofsd has ended; see {place.log}"


def _make_root(root: Path, place: WorkerHome, worker: Worker) -> None:
    root.mkdir()
    mount("tmpfs", root, Mount.NONE, _SCRATCH)
    view.show(root, view.installed_folders(), reader=worker.spare_id + 1)
    view.check_readable(root, [sys.executable, os.__file__, dsec.__file__])
    outfit.furnish(root, worker, load_credentials(place.credentials, "node"))
    view.seal(root)


def _make_devices(dev: Path, place: WorkerHome, worker: Worker, shares: dict[str, Path]) -> None:
    """A /dev with only what QEMU needs, and in it the folder that is QEMU's own."""
    folder, owner = dev / domain.FOLDER.name, (worker.spare_id, worker.spare_id)
    folder.mkdir(0o700, parents=True)
    os.chown(folder, *owner)
    for name in (*_DEVICES, *["kvm"] * (worker.accel == "kvm")):
        os.mknod(dev / name, stat.S_IFCHR | 0o600, os.stat(f"/dev/{name}").st_rdev)
        os.chown(dev / name, *owner)
    (dev / "fd").symlink_to("/proc/self/fd")
    (dev / _SHARES.name).mkdir(0o700)
    for tag, source in shares.items():
        (dev / _SHARES.name / tag).mkdir()
        bind(source, dev / _SHARES.name / tag, Mount.RECURSIVE)
    disk = place.path / "disk"
    try:
        disk.touch(0o600)
        format_disk(str(disk), worker.disk_bytes)
        os.chown(disk, *owner)
        for source, target in ((Path(worker.kernel), domain.KERNEL), (disk, domain.DISK)):
            (folder / target.name).touch()
            bind(source, folder / target.name)
        bind(dev, "/dev", Mount.RECURSIVE)
    finally:
        # With no name it lasts as long as this namespace.
        disk.unlink(missing_ok=True)


def _listen(path: Path, worker: Worker) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen()
    os.chown(path, worker.spare_id, worker.spare_id)
    return listener


if __name__ == "__main__":
    main(*sys.argv[1:])
