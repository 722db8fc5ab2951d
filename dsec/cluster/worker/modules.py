"""The kernel modules that a node needs, out of the guest kernel's package."""

import hashlib
import lzma
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from dsec.errors import Unsupported
from dsec.guest_kernel import Kernel, package_files

# The guest has no way to load one later, so a sandbox can't make it load any.
_WANTED = (
    *("virtio_rng", "virtio_blk", "virtio_net", "virtio_balloon"),
    *("overlay", "erofs", "loop"),
    *("veth", "sch_ingress", "cls_bpf", "tcp_diag", "udp_diag"),
    *("nft_ct", "nft_masq", "nft_chain_nat", "nft_reject_inet"),
)


def prepare(kernel: Kernel) -> Path:
    """A folder, in which the names sort in the order for loading. It is made once."""
    folder = kernel.folder / f"worker-{hashlib.sha256(repr(_WANTED).encode()).hexdigest()[:8]}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(prefix=".new-", dir=kernel.folder) as scratch:
            (new := Path(scratch, "modules")).mkdir()
            for number, (name, data) in enumerate(_in_order(*_packed(kernel)).items()):
                (new / f"{number:03}-{name}.ko").write_bytes(data)
            with suppress(OSError):  # Another start has made it meanwhile.
                new.rename(folder)
    return folder


def _packed(kernel: Kernel) -> tuple[dict[str, bytes], set[str]]:
    """All modules as the package has them, and the names of those that are built in."""
    modules, built_in = {}, set[str]()
    with package_files(kernel.package) as files:
        for member in files:
            if member.isfile() and (file := files.extractfile(member)):
                if member.name.endswith((".ko", ".ko.xz")):
                    modules[_name(member.name)] = file.read()
                elif member.name.endswith("/modules.builtin"):
                    built_in = set(map(_name, file.read().decode().split()))
    return modules, built_in


def _in_order(packed: dict[str, bytes], built_in: set[str]) -> dict[str, bytes]:
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in ordered or name in built_in:
            return
        if not (data := packed.get(name)):
            raise Unsupported(f"the guest kernel lacks the module {name}, which a worker VM needs")
        data = data if data.startswith(b"\x7fELF") else lzma.decompress(data)
        for needed in re.findall(rb"\0depends=([\w,-]+)\0", data):
            for other in needed.decode().split(","):
                add(_name(other))
        ordered[name] = data

    for name in _WANTED:
        add(name)
    return ordered


def _name(path: str) -> str:
    return os.path.basename(path).partition(".")[0].replace("-", "_")
