"""This installation as one archive, so that a host needs no compiler and no package index."""

import hashlib
import os
import tarfile
import threading
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dsec import __version__
from dsec.errors import Unsupported

_PROJECT = "dsec-cluster"
# A node gets these where they are installed here.
_NODE_EXTRAS = ("s3", "vm")
_CONTROLLERS_OWN = frozenset(("alembic", "apscheduler", "sqlalchemy", "sqlmodel"))
_AGENT = "dsec/backends/agent/dsec-agent"


class Release:
    """Its name changes with any byte of it."""

    def __init__(self, scratch: Path) -> None:
        self._files = dict(sorted([*_own_files(), *_files_of_dependencies()]))
        if _AGENT not in self._files:
            raise Unsupported("this installation has no agent; install DSec with a C compiler")
        self.commands = {
            entry.name: entry.value
            for entry in metadata.distribution(_PROJECT).entry_points
            if entry.group == "console_scripts" and entry.name != "dsecctld"
        }
        digest, self.size_bytes = hashlib.sha256(repr(sorted(self.commands.items())).encode()), 0
        for name, path in self._files.items():
            data = path.read_bytes()
            digest.update(f"{name}\0{len(data)}\0".encode())
            digest.update(data)
            self.size_bytes += len(data)
        self.name = f"{__version__}-{digest.hexdigest()[:12]}"
        self._archive = scratch / "release.tar.gz"
        self._packing = threading.Lock()

    def archive(self) -> Path:
        """Made when the first host needs it."""
        with self._packing:
            if not self._archive.exists():
                draft = self._archive.with_suffix(".new")
                with tarfile.open(draft, "w:gz", compresslevel=1, dereference=True) as archive:
                    for name, path in self._files.items():
                        archive.add(path, name)
                draft.replace(self._archive)
        return self._archive


def _own_files() -> Iterator[tuple[str, Path]]:
    """By a walk, since an editable installation lists none of them."""
    for package in ("dsec", "libdsec"):
        spec = find_spec(package)
        assert spec
        top = Path(str(spec.origin)).parent
        for folder, folders, names in os.walk(top, followlinks=True):
            folders[:] = [name for name in folders if name != "__pycache__" and name[0] != "."]
            for path in (Path(folder, name) for name in names if name[0] != "."):
                yield str(path.relative_to(top.parent)), path


def _files_of_dependencies() -> Iterator[tuple[str, Path]]:
    seen: set[tuple[str, str]] = set()
    left = [(_PROJECT, extra) for extra in ("", *_NODE_EXTRAS)]
    while left:
        if (wanted := left.pop()) in seen:
            continue
        seen.add(wanted)
        name, extra = wanted
        for needed in map(Requirement, metadata.requires(name) or ()):
            if needed.marker and not needed.marker.evaluate({"extra": extra}):
                continue
            other = str(canonicalize_name(needed.name))
            if other not in _CONTROLLERS_OWN and any(metadata.distributions(name=other)):
                left += [(other, each) for each in ("", *needed.extras)]
    for name in {name for name, _ in seen} - {_PROJECT}:
        if not (files := metadata.files(name)):
            raise Unsupported(f"{name} does not list its files; install DSec in a venv, with pip")
        for file in files:
            if ".." not in file.parts and "__pycache__" not in file.parts:
                yield str(file), Path(str(file.locate()))
