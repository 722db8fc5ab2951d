"""A worker's root: the host's system folders and DSec's install, as every user may read them.

virtiofsd reads as root. So each folder is first mounted as an overlay by an id that owns nothing,
and OverlayFS refuses whatever that id may not read. Call this in a mount namespace of its own.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path

import dsec
from dsec.cluster.worker import guest
from dsec.cluster.worker.syscalls import bind, mount, touch_files_as
from dsec.errors import Unsupported
from dsec.plan import Mount

_SYSTEM = [Path("/", name) for name in ("bin", "etc", "opt", "sbin", "usr")]
_SYSTEM += [Path("/", name) for name in ("lib", "lib32", "lib64", "libx32")]
_EMPTY = ("/dev", "/proc", "/sys", "/root", *guest.SCRATCH_FOLDERS)
_SEALED = Mount.READ_ONLY | Mount.NO_SUID | Mount.NO_DEVICES


def inside(root: Path, path: str | Path) -> Path:
    return root / Path(path).relative_to("/")


def installed_folders() -> list[Path]:
    """Of an editable install they are the packages, and not the clone around them."""
    folders = [sys.prefix, sys.base_prefix, *sys.path]
    for package in ("dsec", "libdsec"):
        spec = find_spec(package)
        folders += (spec and spec.submodule_search_locations) or []
    named = {Path(folder) for folder in folders if os.path.isabs(folder) and os.path.isdir(folder)}
    parts = (path for path in Path(dsec.__file__).parent.iterdir() if path.is_dir())
    return sorted(named | {path.resolve() for path in (*named, *parts)})


def show(root: Path, folders: list[Path], reader: int) -> None:
    """`root` is an empty tmpfs. What is beside it is used as scratch."""
    for name in _EMPTY:
        inside(root, name).mkdir(parents=True)
    empty, own_etc = root.with_name("empty"), root.with_name("etc")
    for cover in (empty, own_etc):
        cover.mkdir()
    (own_etc / "resolv.conf").write_text(f"nameserver {guest.RESOLVER}\n")
    os.setgroups([])
    shown: list[Path] = []
    for folder in (*filter(Path.is_dir, _SYSTEM), *folders):
        above = [other for other in shown if folder.is_relative_to(other)]
        # An overlay shows nothing of the mounts below its folder.
        if above and (folder.resolve() != folder or _device(folder) == _device(above[-1])):
            continue
        shown.append(folder)
        if folder in _SYSTEM and folder.is_symlink():
            inside(root, folder).symlink_to(folder.readlink())
        else:
            cover = own_etc if folder == Path("/etc") else empty
            _mount_public(folder, inside(root, folder), cover, reader)


def check_readable(root: Path, files: list[str]) -> None:
    for file in map(os.path.realpath, files):
        try:
            inside(root, file).open("rb").close()
        except OSError as error:
            raise Unsupported(
                f"a worker VM sees only what every user may read, and not {file}"
                f" ({error.strerror}); `chmod -R a+rX` Python's and DSec's install"
            ) from None


def seal(root: Path) -> None:
    mount("", root, Mount.REMOUNT | _SEALED)


def _device(path: Path) -> int:
    return path.stat().st_dev


def _mount_public(source: Path, target: Path, cover: Path, reader: int) -> None:
    def as_reader() -> None:
        touch_files_as(reader)
        mount("overlay", "lower", _SEALED, f"lowerdir={cover.name}:lower,xino=on")

    target.mkdir(parents=True, exist_ok=True)
    # By short names from here, since the reader may not be able to reach either folder.
    with chdir(cover.parent), ThreadPoolExecutor(1) as thread:
        os.makedirs("lower", exist_ok=True)
        bind(source, "lower")
        thread.submit(as_reader).result()
        bind("lower", target)
