"""Imports uploaded tars: a folder, an OCI layout, a `docker save` archive, or a root."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import IO, TypeVar

import msgspec
from msgspec import Struct

from dsec.errors import InvalidRequest, LimitExceeded, NotFound
from dsec.fsmount.build.compression import decompress, is_compressed
from dsec.fsmount.build.image import (
    SourceLayer,
    convert_image,
    parse_config,
    put_counted,
    spooled,
    verified,
)
from dsec.fsmount.build.unpack import Unpacked
from dsec.fsmount.build.workshop import Workshop
from dsec.fsmount.trees.model import IMPLIED, File, Folder, find, follow, read_range, split_path
from dsec.registry.manifests import (
    MAX_DOCUMENT_BYTES,
    MAX_NESTED_INDEXES,
    Blob,
    for_this_platform,
    parse_manifest,
)
from dsec.registry.reference import parse_reference
from dsec.spec import Stack
from dsec.stacks import FromArchive, FromFolder
from dsec.store.uploads import upload_key
from dsec.units import MIB, format_size

NAME_ANNOTATION = "io.containerd.image.name"
TAG_ANNOTATION = "org.opencontainers.image.ref.name"

_USUAL_TOP_FOLDERS = {b"bin", b"etc", b"opt", b"usr", b"workspace"}

_Image = TypeVar("_Image")


class SavedImage(Struct, frozen=True, rename="pascal"):
    """An element of the manifest.json that `docker save` writes."""

    config: str
    layers: tuple[str, ...] | None
    repo_tags: tuple[str, ...] | None = None


def import_folder(shop: Workshop, source: FromFolder) -> Stack:
    at = split_path(source.at.encode())
    if b".." in at:
        raise InvalidRequest(f"{source.at!r} has `..` in it")
    with _open_upload(shop, source.upload) as (tree, size_bytes):
        if not at:
            # A private folder must not make the root private.
            tree.metadata = IMPLIED
        for name in reversed(at):
            tree = Folder(IMPLIED, {name: tree})
        return Stack(image="", layers=(put_counted(shop, tree, size_bytes / 2),))


def import_archive(shop: Workshop, source: FromArchive) -> Stack:
    with _open_upload(shop, source.upload) as (tree, size_bytes):
        inner = [entry for entry in tree.children.values() if isinstance(entry, Folder)]
        # A layout is often packed with its own folder around it.
        for root in (tree, *(inner if len(tree.children) == 1 else ())):
            if saved := _saved_images(root):
                return _import_saved(shop, root, saved, source.tag)
            if b"oci-layout" in root.children:
                return _import_layout(shop, root, source.tag)
        if isinstance(tree.children.get(b"repositories"), File) and any(
            b"layer.tar" in folder.children for folder in inner
        ):
            raise InvalidRequest("the archive is from Docker before 1.10; save the image again")
        if source.tag:
            raise InvalidRequest(f"the archive is a root folder, with no image {source.tag!r}")
        if not tree.children:
            raise InvalidRequest("the archive is empty")
        if inner and len(tree.children) == 1 and not tree.children.keys() & _USUAL_TOP_FOLDERS:
            name = os.fsdecode(next(iter(tree.children)))
            shop.warnings.append(
                f"all its files lie in /{name}; if that folder is meant as the root,"
                " pack it with `tar -C FOLDER .`"
            )
        return Stack(image="", layers=(put_counted(shop, tree, size_bytes / 2),))


@contextmanager
def _open_upload(shop: Workshop, digest: str) -> Iterator[tuple[Folder, int]]:
    """Its tree and its size. Reading it is the first half of the progress."""
    if not shop.store.objects.stat(upload_key(digest)):
        raise NotFound(f"the upload {digest} is no longer in the store; send it again")
    with shop.store.objects.open(upload_key(digest)) as stored, _seekable(shop, stored) as file:
        size_bytes = os.fstat(file.fileno()).st_size
        shop.expect(size_bytes)
        with _decompressed(shop, file, size_bytes, digest) as tar:
            yield Unpacked(tar, shop).tree, size_bytes


def _seekable(shop: Workshop, file: IO[bytes]) -> AbstractContextManager[IO[bytes]]:
    """What is in S3 is copied to this node."""
    if file.seekable():
        return nullcontext(file)
    return spooled(shop, iter(partial(file.read, MIB), b""))


@contextmanager
def _decompressed(
    shop: Workshop, file: IO[bytes], size_bytes: int, digest: str
) -> Iterator[IO[bytes]]:
    read = partial(read_range, file.fileno(), 0, size_bytes)
    if is_compressed(os.pread(file.fileno(), 16, 0)):
        # First, or damage in the store would be taken for a fault of the archive.
        _verify(shop, read(), digest)
        with spooled(shop, decompress(shop.advancing(read(), 1 / 2))) as tar:
            yield tar
    else:
        _verify(shop, shop.advancing(read(), 1 / 2), digest)
        yield file


def _verify(shop: Workshop, pieces: Iterable[bytes], digest: str) -> None:
    try:
        for _ in verified(pieces, digest, "the upload"):
            pass
    except InvalidRequest:
        # While it is there, no client would send it.
        shop.store.objects.delete(upload_key(digest))
        raise NotFound(f"the upload {digest} was damaged in the store; send it again") from None


def _saved_images(root: Folder) -> list[SavedImage]:
    """A root may have a manifest.json of its own."""
    with suppress(InvalidRequest, LimitExceeded, msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(_document(root, "manifest.json"), type=list[SavedImage])
    return []


def _import_saved(shop: Workshop, root: Folder, saved: list[SavedImage], tag: str) -> Stack:
    image = _chosen([(each, each.repo_tags or ()) for each in saved], tag)
    if len({each.config for each in image}) > 1:
        raise _ambiguous(name for each in image for name in each.repo_tags or ())
    files = [_file(root, path) for path in image[0].layers or ()]
    # The config is named for its digest, and has those of the layers.
    named = image[0].config.rpartition("/")[2].removesuffix(".json").removeprefix("sha256:")
    digest = f"sha256:{named}" if len(named) == 64 else ""
    config = parse_config(_document(root, image[0].config, digest), len(files))
    return convert_image(shop, config, [SourceLayer(file.size_bytes, file.read) for file in files])


def _import_layout(shop: Workshop, root: Folder, tag: str) -> Stack:
    index = parse_manifest(_document(root, "index.json"))
    listed = _chosen([(blob, _names(blob)) for blob in index.manifests or ()], tag)
    fitting = {blob.digest for blob in listed if not blob.platform or blob.platform.runs_here}
    if len(fitting) > 1 and not all(
        blob.platform and _names(blob) == _names(listed[0]) for blob in listed
    ):
        raise _ambiguous(name for blob in listed for name in _names(blob)[:1])
    for _ in range(MAX_NESTED_INDEXES):
        blob = for_this_platform(tuple(listed))
        manifest = parse_manifest(_document(root, blob_path(blob.digest), blob.digest))
        if manifest.config is not None:
            break
        listed = list(manifest.manifests or ())
    else:
        raise InvalidRequest("the image is indexes within indexes")
    sources = [
        SourceLayer(blob.size, partial(_read_blob, _file(root, blob_path(blob.digest)), blob))
        for blob in manifest.layers or ()
    ]
    document = _document(root, blob_path(manifest.config.digest), manifest.config.digest)
    return convert_image(shop, parse_config(document, len(sources)), sources)


def blob_path(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _read_blob(file: File, blob: Blob) -> Iterator[bytes]:
    return verified(file.read(), blob.digest, "its blob")


def _names(blob: Blob) -> list[str]:
    annotations = blob.annotations or {}
    return [annotations[key] for key in (NAME_ANNOTATION, TAG_ANNOTATION) if key in annotations]


def _chosen(images: Sequence[tuple[_Image, Sequence[str]]], tag: str) -> list[_Image]:
    """`tag` is a whole reference, in any of its spellings, or its tag alone."""
    wanted = {tag, _spelt_out(tag)}
    chosen = [
        image
        for image, names in images
        if not tag or any(wanted & {_spelt_out(n), n, n.rpartition(":")[2]} for n in names)
    ]
    if not chosen:
        known = ", ".join(name for _, names in images for name in names[:1]) or "none with a name"
        raise InvalidRequest(f"the archive has no image {tag!r}; it has {known[:500]!r}")
    return chosen


def _spelt_out(name: str) -> str:
    with suppress(InvalidRequest):
        return str(parse_reference(name))
    return name


def _ambiguous(names: Iterable[str]) -> InvalidRequest:
    return InvalidRequest(
        f"the archive has several images; choose one of {', '.join(names)[:500]!r}"
    )


def _file(root: Folder, path: str) -> File:
    # Docker saves a layer that it has saved before as a symlink.
    entry = find(root, follow(split_path(path.encode()), partial(find, root)))
    if not isinstance(entry, File):
        raise InvalidRequest(f"the archive lacks the file {path[:200]!r}")
    return entry


def _document(root: Folder, path: str, digest: str = "") -> bytes:
    file = _file(root, path)
    if file.size_bytes > MAX_DOCUMENT_BYTES:
        raise LimitExceeded(f"{path[:200]!r} is larger than {format_size(MAX_DOCUMENT_BYTES)}")
    return b"".join(verified(file.read(), digest, repr(path)) if digest else file.read())
