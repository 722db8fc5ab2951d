"""Works out how a stack's layers lie together, and the platform's layer on top. It blocks.

All of it is read from the store's chunks: no path of an image is followed on the host.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from dsec.errors import InvalidRequest, NotFound, StorageFailed
from dsec.fsmount.erofs.writer import lay_out
from dsec.fsmount.skeleton import real_system_folders
from dsec.fsmount.trees.depth import merge_stored
from dsec.fsmount.trees.host import host_tree
from dsec.fsmount.trees.merge import lay_over, merge
from dsec.fsmount.trees.model import (
    IMPLIED,
    File,
    Folder,
    Metadata,
    TreePath,
    find,
    follow,
    show_path,
)
from dsec.fsmount.trees.relocate import relocate
from dsec.fsmount.trees.stored import put_tree, read_tree
from dsec.store.keys import digest_of
from dsec.store.layers import LayerStore

# Their paths then fit the one page that a mount's options may have.
MAX_MOUNTED_DEPTH = 96
_KERNEL_FOLDERS = (b"dev", b"proc", b"sys")


@dataclass(frozen=True, eq=False, kw_only=True)
class Composition:
    # One for each layer of the stack, with its files where the symlinks below it lead.
    fitted: tuple[str, ...]
    # Those to mount, top first: each once, and the uppermost merged if they are too many.
    mounted: tuple[str, ...]
    platform: Folder
    # Of its content, since many stacks have the same.
    platform_key: str
    # Where /etc and the platform's folder really are. No symlink lies on the way.
    etc: TreePath
    platform_folder: str
    # For each system folder that the host image may mount apart, and that is still a folder:
    # the layers that have it, top first, and whether the host's own shows below them.
    system_folders: dict[str, tuple[tuple[str, ...], bool]]


def compose(
    store: LayerStore,
    layers: tuple[str, ...],
    on_host: bool,
    etc_files: dict[str, bytes],
    tree_of: Callable[[str], Folder],
) -> Composition:
    shown, root, trees, fitted = _base(on_host), IMPLIED, {}, []
    for layer in layers:
        with naming(layer):
            layer, tree = _fit(store, layer, tree_of(layer), shown)
            shown, trees[layer] = lay_over(shown, tree), tree
            # Now, so that no chain of hundreds of layers is left to be read by recursion.
            _ = shown.children
        fitted.append(layer)
        root = root if tree.metadata == IMPLIED else tree.metadata

    mounted = list(dict.fromkeys(reversed(fitted)))
    if (excess := len(mounted) - MAX_MOUNTED_DEPTH) > 0:
        merged = merge_stored(store, mounted[excess::-1])
        mounted = list(dict.fromkeys([merged, *mounted[excess + 1 :]]))
        trees[merged] = read_tree(store, merged)

    platform = Folder(root)
    etc, own = _real_folder(shown, b"etc"), (*_real_folder(shown, b"run"), b"dsec")
    for name, data in etc_files.items():
        file = File(Metadata(0o644), len(data), partial(iter, (data,)))
        _mirror(platform, shown, etc).children[name.encode()] = file
    system = [name for name in real_system_folders() if on_host and _has_folder(shown, name)]
    for path in (own, *((name,) for name in (*_KERNEL_FOLDERS, *map(str.encode, system)))):
        _mirror(platform, shown, path)
    image = lay_out(platform)
    return Composition(
        fitted=tuple(fitted),
        mounted=tuple(mounted),
        platform=platform,
        platform_key=digest_of(image.metadata + b"".join(image.data)),
        etc=etc,
        platform_folder=show_path(own),
        system_folders={name: _showing(name, mounted, trees) for name in system},
    )


def read_fitted(store: LayerStore, fitted: tuple[str, ...], on_host: bool) -> Folder:
    """What a sandbox started with, but for the platform's layer."""
    return merge([_base(on_host), *(read_tree(store, layer) for layer in fitted)])


@contextmanager
def naming(layer: str) -> Iterator[None]:
    """A layer that is missing or damaged is the platform's failure."""
    try:
        yield
    except (NotFound, StorageFailed) as error:
        cause = str(error)
        raise StorageFailed(cause if layer in cause else f"layer {layer}: {cause}") from None
    except InvalidRequest as error:
        raise InvalidRequest(f"layer {layer} does not fit its image: {error}") from None


def _base(on_host: bool) -> Folder:
    return merge([host_tree()] if on_host else [])


def _fit(store: LayerStore, layer: str, tree: Folder, below: Folder) -> tuple[str, Folder]:
    if (moved := relocate(tree, below)) is tree:
        return layer, tree
    recipe = f"fit 1 {layer} {digest_of(lay_out(moved).metadata)}"
    if (derived := store.recall(recipe)) is None:
        store.remember(recipe, derived := put_tree(store, moved), sources=[layer])
    return derived, moved


def _real_folder(shown: Folder, name: bytes) -> TreePath:
    """Where a symlink in the root leads. One that leads to no usable folder is to be covered."""
    try:
        target = follow((name,), partial(find, shown))
    except InvalidRequest:
        return (name,)
    is_usable = target and target[0] not in _KERNEL_FOLDERS and show_path(target).isascii()
    return target if is_usable and isinstance(find(shown, target), Folder) else (name,)


def _mirror(platform: Folder, shown: Folder, path: TreePath) -> Folder:
    """A merged folder has the metadata of its top layer, so these repeat the image's."""
    for depth, name in enumerate(path, 1):
        if not isinstance(child := platform.children.get(name), Folder):
            lower = find(shown, path[:depth])
            child = Folder(lower.metadata if isinstance(lower, Folder) else IMPLIED)
            platform.children[name] = child
        platform = child
    return platform


def _has_folder(tree: Folder, name: str) -> bool:
    return isinstance(tree.children.get(name.encode()), Folder)


def _showing(
    name: str, mounted: list[str], trees: dict[str, Folder]
) -> tuple[tuple[str, ...], bool]:
    layers: list[str] = []
    for layer in mounted:
        entry = trees[layer].children.get(name.encode())
        if isinstance(entry, Folder):
            layers.append(layer)
        if entry and (not isinstance(entry, Folder) or entry.opaque):
            return tuple(layers), False
    return tuple(layers), True
