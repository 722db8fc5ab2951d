"""A bootable disk, made of this machine's programs, Debian's kernel and SYSLINUX."""

import lzma
import shutil
import struct
import subprocess
from pathlib import Path

from dsec import guest_kernel
from dsec.backends.agent.launcher import PROGRAM
from dsec.backends.vm.initramfs import archive
from dsec.config import VmConfig
from dsec.machine import find_program

_PROGRAMS = """awk bash busybox cat chmod date echo false grep head hostname id ln ls mkfifo mount
    nohup nproc od rm seq setsid sh sleep sudo sync tail touch true useradd wc yes"""
_TREES = "/etc/pam.d /etc/security /usr/libexec/sudo"
_MODULES = ("virtio_blk", "failover", "net_failover", "virtio_net", "evdev", "virtio_input")
_MIB, _BOOT_MIB, _ROOT_MIB = 1 << 20, 32, 480
_FIRST_INIT = f"""#!/busybox sh
for module in {" ".join(_MODULES)}; do /busybox insmod /$module; done
/busybox mount -t devtmpfs dev /dev
/busybox mount -t ext4 /dev/vda2 /root
exec /busybox switch_root /root /init
"""
# It has a shell on its screen, and a web server.
_INIT = """#!/bin/sh
export PATH=/usr/bin
busybox mount -t proc proc /proc; busybox mount -t sysfs sys /sys
busybox mount -t devtmpfs dev /dev; busybox mkdir /dev/pts /dev/shm
busybox mount -t devpts pts /dev/pts; busybox mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd; ln -s fd/0 /dev/stdin; ln -s fd/1 /dev/stdout; ln -s fd/2 /dev/stderr
busybox hostname sandbox; busybox ip link set lo up; busybox ip link set eth0 up
busybox ip address add 10.0.2.15/24 dev eth0; busybox ip route add default via 10.0.2.2
echo 1 >/proc/sys/vm/overcommit_memory
dsec-agent --guest &
busybox setsid sh -i </dev/tty1 >/dev/tty1 2>&1 &
exec busybox httpd -f -p 8080 -h /srv
"""
_FILES = {
    "init": _INIT,
    "srv/index.html": "from the guest\n",
    "etc/passwd": "root:x:0:0::/root:/bin/sh\n",
    "etc/group": "root:x:0:\nusers:x:100:\n",
    "etc/shadow": "root:*:::::::\n",
    "etc/login.defs": "USERGROUPS_ENAB yes\n",
    "etc/sudoers": "root ALL=(ALL) ALL\n",
    "etc/hosts": "127.0.0.1 localhost sandbox\n",
}


def make_disk(folder):
    """A qcow2 file in `folder`."""
    raw, root = folder / "disk.raw", folder / "root"
    _fill_root(root)
    with open(raw, "wb") as disk:
        disk.write(Path("/usr/lib/syslinux/mbr/mbr.bin").read_bytes().ljust(446, b"\0"))
        for flag, kind, start, size in ((0x80, 0xE, 1, _BOOT_MIB), (0, 0x83, 64, _ROOT_MIB)):
            disk.write(struct.pack("<B3xB3xII", flag, kind, start * 2048, size * 2048))
        disk.write(bytes(32) + b"\x55\xaa")
        disk.truncate((64 + _ROOT_MIB) * _MIB)
    boot = f"{raw}@@{_MIB}"
    _run("mformat", "-i", boot, "-T", _BOOT_MIB * 2048, "-h", 64, "-s", 32, "-H", 2048)
    _run("mcopy", "-i", boot, *_boot_files(folder), "::")
    _run("syslinux", "--offset", _MIB, raw)
    _run("mke2fs", "-qFt", "ext4", "-E", f"offset={64 * _MIB}", "-d", root, raw, f"{_ROOT_MIB}M")
    _run("qemu-img", "convert", "-O", "qcow2", raw, folder / "disk.qcow2")
    return folder / "disk.qcow2"


def _run(program, *arguments):
    subprocess.run([find_program(program), *map(str, arguments)], check=True, capture_output=True)


def _boot_files(folder):
    inside = {"init": _FIRST_INIT.encode(), "busybox": Path(find_program("busybox")).read_bytes()}
    with guest_kernel.package_files(guest_kernel.prepare(VmConfig()).package) as package:
        for member in package:
            name = Path(member.name).name
            if name.startswith("vmlinuz-"):
                (folder / "linux").write_bytes(package.extractfile(member).read())
            elif name.removesuffix(".ko.xz") in _MODULES:
                inside[name.partition(".")[0]] = lzma.decompress(package.extractfile(member).read())
    (folder / "initrd").write_bytes(b"".join(archive(inside)))
    options = "initrd=initrd quiet mitigations=off cryptomgr.notests no_timer_check panic=-1"
    (folder / "syslinux.cfg").write_text(f"default linux {options}\n")
    return [folder / name for name in ("linux", "initrd", "syslinux.cfg")]


def _fill_root(root):
    for name in "proc sys dev run tmp root home srv etc usr/bin usr/lib usr/lib64".split():  # noqa: SIM905
        (root / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    python = Path("/usr/bin/python3").resolve()
    programs = {name: find_program(name) for name in _PROGRAMS.split()}
    for name, path in {**programs, "python3": python, "dsec-agent": PROGRAM}.items():
        shutil.copy(path, root / "usr/bin" / name)
    unwanted = shutil.ignore_patterns("test", "config-*", "idlelib", "*.opt-?.pyc")
    pam = next(Path("/usr/lib").glob("*/security"))
    for tree in (*_TREES.split(), pam, f"/usr/lib/{python.name}"):
        shutil.copytree(tree, f"{root}{tree}", ignore=unwanted, symlinks=True)
    linked = [*(root / "usr/bin").iterdir(), *root.rglob("*.so")]
    said = subprocess.run(["ldd", *linked], capture_output=True, text=True, check=False).stdout
    for library in {word for word in said.split() if word.startswith(("/lib", "/usr/lib"))}:
        (target := root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, target)
    for name, text in _FILES.items():
        (root / name).write_text(text)
    (root / "init").chmod(0o755)
    (root / "tmp").chmod(0o1777)
