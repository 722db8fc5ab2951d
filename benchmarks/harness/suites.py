"""Real test suites for microVMs to run, each with an image made from this machine's packages."""

import os
import tarfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.packages import install_packages, libraries_of
from benchmarks.harness.timing import run

_PYTHON_PACKAGES = Path("/usr/lib/python3/dist-packages")
_CRATES = Path("/usr/share/cargo/registry")
_LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")


class Suite(NamedTuple):
    # It says "N passed".
    script: str
    # Writes a tarball of a root.
    write_image: Callable[[Path], None]


def _write_scipy(target: Path) -> None:
    wanted = ("scipy", "pytest")
    if missing := [name for name in wanted if not (_PYTHON_PACKAGES / name).exists()]:
        install_packages([f"python3-{name}" for name in missing])
    python = Path("/usr/bin/python3")
    names = "numpy scipy pytest _pytest pluggy iniconfig packaging attr py py.py decorator.py"
    trees = [Path("/usr/lib", python.resolve().name)]
    trees += [path for name in names.split() for path in _PYTHON_PACKAGES.glob(name)]
    _write_root(target, [python, *(file for tree in trees for file in tree.rglob("*.so"))], trees)


def _write_rust(target: Path) -> None:
    if not (os.path.exists("/usr/bin/rustc") and any(_CRATES.glob("heck-*"))):
        install_packages(["rustc", "librust-heck-dev"])
    gcc = Path(run(["gcc", "-print-libgcc-file-name"]).strip()).parent
    programs = [*(Path("/usr/bin", name) for name in ("rustc", "cc", "ld")), gcc / "collect2"]
    trees = [gcc, *Path("/usr/lib/rustlib").glob("*/lib"), *_CRATES.glob("heck-*")]
    c_library = map(Path, run(["dpkg-query", "--listfiles", "libc6-dev"]).splitlines())
    trees += [path for path in c_library if path.parent == _LIBRARIES and path.is_file()]
    _write_root(target, [*programs, Path("/lib", _LIBRARIES.name, "libmvec.so.1")], trees)


def _write_root(target: Path, programs: Iterable[Path], trees: Iterable[Path]) -> None:
    """With a shell, and the libraries that the programs load."""
    programs = [Path("/bin/sh"), Path("/usr/bin/echo"), *programs]
    libraries = map(Path, libraries_of(programs))
    paths = {*programs, *libraries, *(path for tree in trees for path in (tree, *tree.rglob("*")))}
    paths.add(Path("/tmp"))
    with tarfile.open(target, "w", dereference=True) as archive:
        for path in sorted(filter(Path.exists, paths)):
            archive.add(path, recursive=False)


SUITES = {
    "scipy": Suite(
        "exec python3 -m pytest -q -p no:cacheprovider --pyargs scipy.stats.tests.test_contingency",
        _write_scipy,
    ),
    # A build, and then its tests.
    "rust": Suite(
        f"rustc --edition 2018 --test {_CRATES}/heck-*/src/lib.rs -o /tests && /tests -q",
        _write_rust,
    ),
}
