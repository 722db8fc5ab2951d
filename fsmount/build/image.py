"""Converts a container image into a stack, each of its layers only once."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, NamedTuple

from dsec.errors import DSecError, InvalidRequest, LimitExceeded, from_code
from dsec.fsmount.build.compression import decompress
from dsec.fsmount.build.unpack import Unpacked
from dsec.fsmount.build.workshop import Workshop
from dsec.fsmount.erofs.writer import lay_out
from dsec.fsmount.trees.depth import fold_image
from dsec.fsmount.trees.model import IMPLIED, File, Folder, walk
from dsec.fsmount.trees.relocate import cover_symlinks
from dsec.fsmount.trees.stored import put_tree, read_stack, read_tree
from dsec.registry.manifests import Defaults, ImageConfig, own_platform, parse_document
from dsec.spec import Stack
from dsec.store.layers import LayerStore

# Docker itself stops short of 128.
_MAX_SOURCE_LAYERS = 200
# It changes whenever the same tar would give another layer.
_CONVERSION = "oci 1"


class SourceLayer(NamedTuple):
    size_bytes: int
    # Gives the blob, and raises by its end if that has the wrong digest.
    read: Callable[[], Iterable[bytes]]
    # Who offers which blob, if they are believed once they have delivered it.
    offer: str = ""
    # It `was_delivered`, and the caller is known to have the right to read it.
    may_skip: bool = False


def parse_config(document: bytes, layer_count: int) -> ImageConfig:
    config = parse_document(document, ImageConfig, "the config")
    if not config.runs_here:
        raise InvalidRequest(f"the image is for {config}, not for {own_platform()}")
    if layer_count > _MAX_SOURCE_LAYERS:
        raise LimitExceeded(f"the image has more than {_MAX_SOURCE_LAYERS} layers")
    if (listed := len(config.rootfs.diff_ids or ())) != layer_count:
        raise InvalidRequest(f"the image has {layer_count} layers, but its config lists {listed}")
    return config


def was_delivered(shop: Workshop, source: SourceLayer, diff_id: str) -> bool:
    """Whether the blob is known to hold that layer. Anyone can name the digest of another's."""
    return bool(source.offer and shop.store.recall(f"{source.offer} {diff_id}"))


def convert_image(shop: Workshop, config: ImageConfig, sources: Sequence[SourceLayer]) -> Stack:
    layers: list[str] = []
    for source, diff_id in zip(sources, config.rootfs.diff_ids or (), strict=True):
        try:
            layer = _convert(shop, source, diff_id, layers)
            layers.append(_with_symlinks_covered(shop.store, layer, layers))
            shop.count_layer(layers[-1])
        except DSecError as error:
            raise from_code(error.code, f"layer {len(layers) + 1}: {error}") from None
    defaults = config.defaults or Defaults()
    pairs = (variable.partition("=") for variable in defaults.env or ())
    return Stack(
        image="",
        layers=fold_image(shop.store, layers or [put_tree(shop.store, Folder(IMPLIED))]),
        env={name: value for name, equals, value in pairs if name and equals},
        workdir="/" + (defaults.working_dir or "").lstrip("/"),
        user=defaults.user or "root",
    )


def _convert(shop: Workshop, source: SourceLayer, diff_id: str, below: list[str]) -> str:
    store = shop.store
    anywhere = f"{_CONVERSION} {diff_id}"
    here = f"{anywhere} over {' '.join(below)}"

    def recall() -> str | None:
        layer = store.recall(anywhere) or store.recall(here)
        shop.advance(source.size_bytes / 2 if layer else 0)
        return layer

    if source.may_skip and (layer := recall()):
        shop.advance(source.size_bytes / 2)
        return layer
    content = verified(decompress(source.read()), diff_id, "its content")
    with spooled(shop, content) as tar, shop.making(anywhere):
        if not (layer := recall()):
            unpacked = Unpacked(tar, shop, read_stack(store, below, on_host=False))
            layer = put_counted(shop, unpacked.tree, source.size_bytes / 2)
            store.remember(here if unpacked.depends_on_below else anywhere, layer)
    if source.offer:
        store.remember(f"{source.offer} {diff_id}", layer)
    return layer


def _with_symlinks_covered(store: LayerStore, layer: str, below: list[str]) -> str:
    """Apart from converting, so that the layer is still shared by all images that need no cover."""
    tree = read_tree(store, layer)
    is_changed = cover_symlinks(tree, read_stack(store, below, on_host=False))
    return put_tree(store, tree) if is_changed else layer


def put_counted(shop: Workshop, tree: Folder, worth_bytes: float) -> str:
    """Store the tree, while the progress grows by `worth_bytes`."""
    files = {entry for _, entry in walk(tree) if isinstance(entry, File)}
    size_bytes = sum(file.size_bytes for file in files)
    shop.check_size(size_bytes)
    image = lay_out(tree)
    data = shop.advancing(image.data, worth_bytes / (size_bytes + 1))
    return shop.store.put(image.metadata, data, image.runs)


def verified(pieces: Iterable[bytes], digest: str, what: str) -> Iterator[bytes]:
    checksum = hashlib.sha256()
    for piece in pieces:
        checksum.update(piece)
        yield piece
    if (actual := f"sha256:{checksum.hexdigest()}") != digest:
        raise InvalidRequest(f"{what} has the wrong digest: {actual}, not {digest}")


@contextmanager
def spooled(shop: Workshop, pieces: Iterable[bytes]) -> Iterator[IO[bytes]]:
    with shop.scratch_file() as file:
        for piece in pieces:
            shop.check_size(file.tell() + len(piece))
            shop.check_room()
            file.write(piece)
        file.flush()
        yield file
