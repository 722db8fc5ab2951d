"""Trees in the store."""

from collections.abc import Iterable

from dsec.fsmount.erofs.reader import read_image
from dsec.fsmount.erofs.writer import lay_out
from dsec.fsmount.trees.host import host_tree
from dsec.fsmount.trees.merge import merge
from dsec.fsmount.trees.model import Folder
from dsec.store.layers import LayerStore


def put_tree(store: LayerStore, root: Folder) -> str:
    """Store it as a layer, and return the layer's digest. Equal trees give equal digests."""
    return store.put(*lay_out(root))


def read_tree(store: LayerStore, layer: str) -> Folder:
    """Folders and contents are read from the store as they are used."""
    return read_image(store.open(layer).read)


def read_stack(store: LayerStore, layers: Iterable[str], on_host: bool) -> Folder:
    """The merged tree, as a sandbox of these layers sees it."""
    bottom = [host_tree()] if on_host else []
    return merge([*bottom, *(read_tree(store, layer) for layer in layers)])
