"""Images that are made of this machine's own files, each with a task that reads a tenth of it."""

import hashlib
import io
import os
import random
import shutil
import stat
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.harness.packages import libraries_of
from dsec.units import MIB, format_size

# It is run in the image's root, and fails unless it reads the right bytes.
TASK = 'test "$(xargs -0 cat <read.list | md5sum)" = "$(cat read.sum)"'
_PROGRAMS = ("sh", "xargs", "cat", "md5sum")
_SOURCES = ("/usr", "/opt")
# The smallest image that is worth a figure.
_MIN_BYTES = 2 * MIB


class File(NamedTuple):
    path: str
    size_bytes: int


class Image(NamedTuple):
    files: list[File]
    read: list[File]

    def write(self, target: Path) -> None:
        """As a layer: a tar, compressed as registries have it."""
        checksum = hashlib.md5(usedforsecurity=False)
        for file in self.read:
            checksum.update(Path(file.path).read_bytes())
        texts = {
            "read.list": b"".join(os.fsencode(f".{file.path}\0") for file in self.read),
            "read.sum": f"{checksum.hexdigest()}  -\n".encode(),
        }
        with tarfile.open(target, "w:gz", compresslevel=6, dereference=True) as archive:
            for name, path in (_programs() | {each.path: each.path for each in self.files}).items():
                archive.add(path, name.lstrip("/"))
            for name, text in texts.items():
                member = tarfile.TarInfo(name)
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text))


def plan_images(count: int, size_bytes: int, by_folder: bool) -> list[Image]:
    """No two have a file in common, but for the task's programs. They shrink to what there is."""
    files = list(_files(size_bytes // 10, count * size_bytes))
    if (size_bytes := min(size_bytes, total_bytes(files) // count)) < _MIN_BYTES:
        raise click.ClickException(
            f"{count} images need more than {format_size(total_bytes(files))}"
        )
    shares: list[list[File]] = [[] for _ in range(count)]
    offset = 0
    for file in files:
        shares[min(offset // size_bytes, count - 1)].append(file)
        offset += file.size_bytes
    rng = random.Random(0)
    return [Image(share, _a_tenth(share, by_folder, rng)) for share in shares]


def total_bytes(files: list[File]) -> int:
    return sum(file.size_bytes for file in files)


def _files(largest_bytes: int, wanted_bytes: int) -> Iterator[File]:
    for source in _SOURCES:
        for folder, folders, names in os.walk(source):
            folders.sort()
            for path in sorted(f"{folder}/{name}" for name in names):
                status = os.lstat(path)
                is_public = stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IROTH
                if is_public and status.st_nlink == 1 and status.st_size <= largest_bytes:
                    yield File(path, status.st_size)
                    if (wanted_bytes := wanted_bytes - status.st_size) <= 0:
                        return


def _a_tenth(files: list[File], by_folder: bool, rng: random.Random) -> list[File]:
    groups = defaultdict(list)
    for file in files:
        groups[os.path.dirname(file.path) if by_folder else file.path].append(file)
    chosen, left_bytes = [], (tenth_bytes := total_bytes(files) // 10)
    for file in (
        file for group in rng.sample(list(groups.values()), len(groups)) for file in group
    ):
        if file.size_bytes <= left_bytes:
            chosen.append(file)
            left_bytes -= file.size_bytes
        if left_bytes < tenth_bytes // 50:
            break
    return chosen


@cache
def _programs() -> dict[str, str]:
    """With their libraries: the path on this machine, by the path in the image."""
    paths = {f"/bin/{name}": str(shutil.which(name)) for name in _PROGRAMS}
    return paths | {path: path for path in libraries_of(paths.values())}
