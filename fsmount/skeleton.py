"""The top layer of the `host` image: what a root needs beside the host's system folders."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from dsec.plan import Owner, Plan
from dsec.spec import GATEWAY_ADDRESS

HOSTNAME = "sandbox"
NETWORK_FILES = ("hostname", "hosts", "resolv.conf")
# Taken from the host: as folders where they are folders, and as links where they are links.
SYSTEM_FOLDERS = ("bin", "etc", "lib", "lib32", "lib64", "libx32", "opt", "sbin", "usr")

EMPTY_FOLDERS = {
    **dict.fromkeys(["dev", "home", "mnt", "proc", "run", "run/dsec", "srv", "sys"], 0o755),
    **dict.fromkeys(["var", "var/cache", "var/lib", "var/log", "workspace"], 0o755),
    **dict.fromkeys(["tmp", "var/tmp", "run/lock"], 0o1777),
    "root": 0o700,
}
SKELETON_LINKS = {"var/run": "../run", "var/lock": "../run/lock"}
# Until a sandbox has rules there is no route to it, and so lookups fail at once.
_OWN_RESOLVER = f"nameserver {GATEWAY_ADDRESS}\n".encode()
# Deep enough for /usr/local/lib/python3.x/dist-packages, where pip installs.
_MIRRORED_DEPTH = {"usr": 1, "usr/local": 3}


def real_system_folders() -> list[str]:
    return [name for name in SYSTEM_FOLDERS if _is_real_folder(Path("/", name))]


def make_skeleton(plan: Plan, top: str, owner: Owner, mirror: bool) -> None:
    """With `mirror` it also holds the folders that programs install into, owned by `owner`.

    A merged folder has the owner of its top layer, so that makes them writable where the host's
    ids can't be mapped.
    """
    plan.make_folder(top, 0o755, owner)
    folders = EMPTY_FOLDERS | dict.fromkeys(real_system_folders(), 0o755)
    for start, depth in _MIRRORED_DEPTH.items() if mirror else ():
        if start in folders:
            folders |= dict.fromkeys(_public_folders(start, depth), 0o755)
    for name, mode in folders.items():
        plan.make_folder(f"{top}/{name}", mode, owner)
    links = {name: os.readlink(f"/{name}") for name in SYSTEM_FOLDERS if os.path.islink(f"/{name}")}
    for name, target in (links | SKELETON_LINKS).items():
        plan.make_symlink(f"{top}/{name}", target, owner)
    for name, (data, mode) in own_etc_files().items():
        plan.make_file(f"{top}/etc/{name}", data, mode, owner)


def network_files(own_network: bool) -> dict[str, bytes]:
    """The platform's files in /etc. Only a sandbox on the host's network learns of the host's."""
    own_addresses = f"127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {HOSTNAME}\n".encode()
    return {
        "hostname": f"{HOSTNAME}\n".encode(),
        "hosts": own_addresses + (b"" if own_network else _public_file("/etc/hosts")),
        # On the host this is often a link into /run.
        "resolv.conf": _OWN_RESOLVER if own_network else _public_file("/etc/resolv.conf"),
    }


def own_etc_files() -> dict[str, tuple[bytes, int]]:
    """Files of the sandbox's own. The host's secret ones can't be read, yet programs need them."""
    return {
        **{name: (data, 0o644) for name, data in network_files(own_network=True).items()},
        "shadow": (b"".join(name + b":*:::::::\n" for name in _names("/etc/passwd")), 0o600),
        "gshadow": (b"".join(name + b":*::\n" for name in _names("/etc/group")), 0o600),
        "sudoers": (b"root ALL=(ALL:ALL) ALL\n", 0o440),
        **dict.fromkeys(["shadow-", "gshadow-", "passwd-", "group-", ".pwd.lock"], (b"", 0o600)),
    }


def _names(path: str) -> list[bytes]:
    return [line.partition(b":")[0] for line in _public_file(path).splitlines() if b":" in line]


def _public_file(path: str) -> bytes:
    try:
        return Path(path).read_bytes() if os.stat(path).st_mode & stat.S_IROTH else b""
    except OSError:
        return b""


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _public_folders(start: str, depth: int) -> Iterator[str]:
    for path in Path("/", start).iterdir() if depth else ():
        if _is_real_folder(path) and path.stat().st_mode & 0o005 == 0o005:
            yield f"{start}/{path.name}"
            yield from _public_folders(f"{start}/{path.name}", depth - 1)
