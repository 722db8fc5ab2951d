"""Saved microVMs that new ones start from: those booted on this node, and snapshots' own.

Each is a folder with the monitor's files and a disk. A start links or copies them, so a template
can go at any time after.
"""

import asyncio
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from dsec.backends.vm import sparse
from dsec.backends.vm.shape import Shape
from dsec.backends.vm.state import Inside
from dsec.errors import StorageFailed, Unsupported
from dsec.fsmount.trees.model import IMPLIED, Children, File, Folder
from dsec.fsmount.trees.stored import put_tree, read_tree
from dsec.store.layers import LayerStore

_FORMAT = 2
_MANIFEST = b"manifest"
_NEW = ".new-"


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """In a snapshot's machine layer, beside the data of each file that it lists."""

    format: int = _FORMAT
    shape: Shape
    inside: Inside
    files: dict[str, sparse.Layout] = {}


def store_machine(store: LayerStore, manifest: Manifest, paths: Sequence[str]) -> str:
    """Returns the layer. It blocks."""
    with ExitStack() as stack:
        files = {os.path.basename(p): stack.enter_context(open(p, "rb")).fileno() for p in paths}
        layouts = {name: sparse.layout_of(file) for name, file in files.items()}
        data = msgspec.json.encode(msgspec.structs.replace(manifest, files=layouts))
        children: Children = {
            name.encode(): sparse.packed(file, layouts[name]) for name, file in files.items()
        }
        children[_MANIFEST] = File(IMPLIED, len(data), lambda: (data,))
        return put_tree(store, Folder(IMPLIED, children))


def read_manifest(store: LayerStore, layer: str) -> Manifest:
    """It blocks."""
    return _manifest_in(read_tree(store, layer))


def unpack_machine(store: LayerStore, layer: str, folder: Path) -> None:
    """It blocks."""
    tree = read_tree(store, layer)
    for name, layout in _manifest_in(tree).files.items():
        with open(folder / os.path.basename(name), "wb") as target:
            sparse.unpack(_file(tree, name.encode()).read(), layout, target.fileno())


def _manifest_in(tree: Folder) -> Manifest:
    manifest = msgspec.json.decode(b"".join(_file(tree, _MANIFEST).read()), type=Manifest)
    if manifest.format != _FORMAT:
        raise Unsupported("the snapshot's memory was saved by another release of DSec")
    return manifest


def _file(tree: Folder, name: bytes) -> File:
    if not isinstance(file := tree.children.get(name), File):
        raise StorageFailed(f"a snapshot's machine has no {name.decode()}")
    return file


class Templates:
    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder = folder
        self.most_bytes = most_bytes
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        for unfinished in folder.glob(f"{_NEW}*"):
            shutil.rmtree(unfinished)

    @asynccontextmanager
    async def turn(self, key: str) -> AsyncIterator[Path | None]:
        """Its folder, which stays throughout. With None, others wait while it is made."""
        lock, path = self._turns.setdefault(key, asyncio.Lock()), self._folder / key
        is_there = True
        try:
            async with lock:
                if is_there := path.exists():
                    os.utime(path)
                yield path if is_there else None
        finally:
            del lock
            if not is_there:
                self._trim()

    @contextmanager
    def making(self, key: str) -> Iterator[Path]:
        """During its `turn`. An empty folder, which then becomes the template."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        new = Path(tempfile.mkdtemp(prefix=_NEW, dir=self._folder))
        try:
            yield new
            new.rename(self._folder / key)
        finally:
            shutil.rmtree(new, ignore_errors=True)

    def discard(self, key: str) -> bool:
        """Says whether there was one. It stays if another start is taking it."""
        if (is_there := (path := self._folder / key).exists()) and key not in self._turns:
            shutil.rmtree(path.rename(path.with_name(_NEW + key)))
        return is_there

    def path(self, key: str) -> Path:
        return self._folder / key

    def _trim(self) -> None:
        """The least recently used go first, and none that a start is waiting for."""
        total_bytes, whole = 0, (p for p in self._folder.glob("*") if not p.name.startswith(_NEW))
        for path in sorted(whole, key=lambda path: path.stat().st_mtime, reverse=True):
            total_bytes += sum(512 * file.stat().st_blocks for file in path.iterdir())
            if total_bytes > self.most_bytes and path.name not in self._turns:
                shutil.rmtree(path.rename(path.with_name(_NEW + path.name)))
