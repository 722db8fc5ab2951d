"""The kernel of microVMs and workers: Debian's cloud build, from its package. All of it blocks.

From 6.12 on that build has all that a guest needs, DAMON included, so nothing is compiled.
"""

import fcntl
import gzip
import hashlib
import io
import lzma
import os
import platform
import re
import shutil
import struct
import subprocess
import tarfile
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dsec.config import VmConfig
from dsec.errors import DSecError, Unsupported
from dsec.machine import find_program
from dsec.store import zstd

# Debian 12's, and then that of later releases.
_PACKAGES = ("linux-image-6.12-cloud-amd64", "linux-image-cloud-amd64")
_NEEDED = ("PVH", "VIRTIO_CONSOLE", "VIRTIO_PCI", "EXT4_FS", "FS_DAX", "DAMON_RECLAIM")
_BUILT_IN = "modules.builtin"
_AR_MAGIC, _AR_HEADER = b"!<arch>\n", struct.Struct("16s32x10s2x")
# In a bzImage: its sectors of setup code, and the offset and length of the kernel after those.
_BOOT_HEADER = struct.Struct("<497xB86xII")
_APT_TIMEOUT_S = 900
_ADVICE = "set kernel_package under [vm] to the .deb of Debian's cloud kernel, 6.12 or later"
_APT_ADVICE = f"on Debian 12 add bookworm-security to apt's sources, or {_ADVICE}"


class Kernel(NamedTuple):
    folder: Path

    @property
    def name(self) -> str:
        """Its version, and the digest of its package."""
        return self.folder.name

    @property
    def image(self) -> Path:
        return self.folder / "vmlinux"

    @property
    def package(self) -> Path:
        return self.folder / "package.deb"

    def modules(self, wanted: Iterable[str]) -> dict[str, bytes]:
        """With those that they need, in the order for loading, and without any that is built in."""
        folder, ordered = _module_folder(self), dict[str, bytes]()
        built_in = set(map(_module_name, (folder / _BUILT_IN).read_text().split()))

        def add(name: str) -> None:
            if name in ordered or name in built_in:
                return
            if not (folder / name).exists():
                raise Unsupported(f"the guest kernel lacks the module {name}; {_ADVICE}")
            data = (folder / name).read_bytes()
            data = data if data.startswith(b"\x7fELF") else _plain(data)
            for needed in re.findall(rb"\0depends=([\w,-]+)\0", data):
                for other in needed.decode().split(","):
                    add(_module_name(other))
            ordered[name] = data

        for name in wanted:
            add(name)
        return ordered


def find(config: VmConfig) -> Kernel | None:
    """The one that was prepared last."""
    link = Path(config.kernel_folder, "current")
    return Kernel(link.resolve()) if link.exists() else None


def prepare(config: VmConfig, again: bool = False) -> Kernel:
    """Earlier ones stay, for the nodes that use them. Any number of processes may ask at once."""
    if platform.machine() != "x86_64":
        raise Unsupported("microVMs and worker VMs need an x86-64 host")
    if not again and (kernel := find(config)):
        return kernel
    top = Path(config.kernel_folder)
    try:
        top.mkdir(parents=True, exist_ok=True)
        with open(top / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return (None if again else find(config)) or _add(top, config.kernel_package)
    except OSError as error:
        place = error.filename or top
        raise Unsupported(f"can't prepare the guest kernel: {place}: {error.strerror}") from None


def _add(top: Path, given: str) -> Kernel:
    with tempfile.TemporaryDirectory(prefix=".new-", dir=top) as scratch:
        new = Kernel(Path(scratch, "kernel"))
        new.folder.mkdir(mode=0o755)
        shutil.copyfile(given or _download(Path(scratch)), new.package)
        try:
            version = _unpack(new)
        except (ValueError, EOFError, struct.error, tarfile.TarError, lzma.LZMAError) as error:
            name, advice = (given, _ADVICE) if given else ("apt's package", _APT_ADVICE)
            raise Unsupported(f"{name} won't do: {error}; {advice}") from None
        for file in new.folder.iterdir():
            file.chmod(0o644)
        _module_folder(new)
        name = f"{version}-{hashlib.sha256(new.package.read_bytes()).hexdigest()[:12]}"
        if not (top / name).exists():
            new.folder.rename(top / name)
        (link := Path(scratch, "current")).symlink_to(name)
        link.rename(top / "current")
    return Kernel(top / name)


def _download(folder: Path) -> Path:
    """apt checks it against Debian's signed lists."""
    for package in _PACKAGES if find_program("apt-get") else ():
        for line in _apt(folder, "apt-cache", "depends", package).stdout.splitlines():
            if "Depends: linux-image-" in line:
                done = _apt(folder, "apt-get", "download", line.split()[-1])
                if done.returncode:
                    cause = done.stderr.strip().rpartition("\n")[2]
                    raise DSecError(f"can't download the guest kernel: {cause}")
                return next(folder.glob("*.deb"))
    raise Unsupported(f"apt knows no guest kernel here; run `apt-get update`, or {_ADVICE}")


def _apt(folder: Path, *command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            cwd=folder,
            env=os.environ | {"LC_ALL": "C"},
            capture_output=True,
            text=True,
            timeout=_APT_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise DSecError("can't download the guest kernel: apt does not answer") from None


def package_files(package: Path) -> tarfile.TarFile:
    """What a .deb installs, to be read once from its start."""
    archive = io.BytesIO(package.read_bytes())
    if archive.read(len(_AR_MAGIC)) != _AR_MAGIC:
        raise ValueError("it is no .deb")
    while True:
        name, size = _AR_HEADER.unpack(archive.read(_AR_HEADER.size))
        data = archive.read(int(size) + int(size) % 2)
        if name.startswith(b"data.tar"):
            return tarfile.open(fileobj=io.BytesIO(data), mode="r|*")


def _unpack(kernel: Kernel) -> str:
    version, settings, image = "", b"", b""
    with package_files(kernel.package) as files:
        for member in files:
            name = os.path.basename(member.name)
            if member.isfile() and "/boot/" in member.name and (file := files.extractfile(member)):
                if name.startswith("config-"):
                    settings = file.read()
                elif name.startswith("vmlinuz-"):
                    version, image = name.removeprefix("vmlinuz-"), file.read()
    if not version:
        raise ValueError("it holds no kernel")
    if lacking := [name for name in _NEEDED if f"\nCONFIG_{name}=y".encode() not in settings]:
        raise ValueError(f"its kernel {version} lacks {', '.join(lacking)}")
    kernel.image.write_bytes(_elf(image))
    return version


def _module_folder(kernel: Kernel) -> Path:
    """All of them by name, as the package has them. It is made once."""
    if not (folder := kernel.folder / "modules").exists():
        with tempfile.TemporaryDirectory(prefix=".new-", dir=kernel.folder) as scratch:
            (new := Path(scratch, "modules")).mkdir()
            with package_files(kernel.package) as files:
                for member in files:
                    name = os.path.basename(member.name)
                    if (".ko" in name or name == _BUILT_IN) and member.isfile():
                        with files.extractfile(member) or io.BytesIO() as file:
                            target = new / (name if name == _BUILT_IN else _module_name(name))
                            target.write_bytes(file.read())
            with suppress(OSError):  # Another process has made it meanwhile.
                new.rename(folder)
    return folder


def _module_name(path: str) -> str:
    return os.path.basename(path).partition(".")[0].replace("-", "_")


def _elf(image: bytes) -> bytes:
    """Firecracker needs this form, and QEMU boots it sooner."""
    sectors, offset, length = _BOOT_HEADER.unpack_from(image)
    start = 512 * (sectors + 1) + offset
    return _plain(image[start : start + length])


def _plain(data: bytes) -> bytes:
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        return zstd.ZstdDecompressor().decompress(data)
    if data.startswith(b"\xfd7zXZ"):
        return lzma.LZMADecompressor().decompress(data)
    if data.startswith(b"\x1f\x8b"):
        return gzip.decompress(data)
    raise ValueError("it is compressed with none of zstd, xz and gzip")
