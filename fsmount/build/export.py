"""Writes a stack as a tar that is both an OCI layout and a `docker save` archive."""

import hashlib
import os
import stat
import tarfile
from collections.abc import Iterable, Iterator
from decimal import Decimal
from tarfile import BLOCKSIZE, TarInfo
from typing import IO

import msgspec

from dsec.errors import InvalidRequest
from dsec.fsmount.build.archive import NAME_ANNOTATION, TAG_ANNOTATION, SavedImage, blob_path
from dsec.fsmount.build.tars import XATTR_PREFIX
from dsec.fsmount.build.unpack import OPAQUE_NAME, WHITEOUT_PREFIX
from dsec.fsmount.trees.changes import changes_alone
from dsec.fsmount.trees.merge import lay_over, merge
from dsec.fsmount.trees.model import (
    IMPLIED,
    Entry,
    File,
    Folder,
    Special,
    Symlink,
    TreePath,
    Whiteout,
    show_path,
    walk,
)
from dsec.fsmount.trees.stored import read_tree
from dsec.registry.manifests import (
    OCI_INDEX,
    OCI_MANIFEST,
    Blob,
    Defaults,
    ImageConfig,
    Manifest,
    RootFiles,
    own_platform,
)
from dsec.registry.reference import parse_reference
from dsec.spec import Stack
from dsec.store.layers import LayerStore

_LAYER_TYPE = "application/vnd.oci.image.layer.v1.tar"
_CONFIG_TYPE = "application/vnd.oci.image.config.v1+json"
_END = bytes(2 * BLOCKSIZE)
_SPECIALS = {
    stat.S_IFIFO: tarfile.FIFOTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
}


def export(store: LayerStore, stack: Stack, name: str, target: IO[bytes]) -> None:
    """`target` must be able to seek. Sockets are left out, as tar has none."""
    if stack.on_host:
        raise InvalidRequest(
            f"{name} lies on the image `host`, which is the node's own files and is not exported; "
            "start from an imported image, or pack the changes alone with --as"
        )
    target.write(_plain_header("blobs/", 0) + _plain_header("blobs/sha256/", 0))
    layers, below = [], merge([])
    for layer in stack.layers:
        tree = read_tree(store, layer)
        layers.append(_add_blob(target, _LAYER_TYPE, _layer_tar(changes_alone(below, tree))))
        below = lay_over(below, tree)

    env = tuple(f"{variable}={value}" for variable, value in stack.env.items())
    image = ImageConfig(
        os=own_platform().os,
        architecture=own_platform().architecture,
        rootfs=RootFiles(tuple(layer.digest for layer in layers)),
        # A name would need an /etc/passwd, which not every image has.
        defaults=Defaults(env, stack.workdir, None if stack.user == "root" else stack.user),
    )
    config = _add_blob(target, _CONFIG_TYPE, [msgspec.json.encode(image)])
    manifest = Manifest(2, OCI_MANIFEST, config=config, layers=tuple(layers))
    listed = _add_blob(target, OCI_MANIFEST, [msgspec.json.encode(manifest)])

    names = _annotations(name)
    tags = (names[NAME_ANNOTATION],) if NAME_ANNOTATION in names else ()
    paths = tuple(blob_path(layer.digest) for layer in layers)
    documents = {
        "oci-layout": {"imageLayoutVersion": "1.0.0"},
        "index.json": Manifest(2, OCI_INDEX, (msgspec.structs.replace(listed, annotations=names),)),
        "manifest.json": [SavedImage(blob_path(config.digest), paths, tags)],
    }
    for path, document in documents.items():
        data = msgspec.json.encode(document)
        target.write(_plain_header(path, len(data)) + data + bytes(-len(data) % BLOCKSIZE))
    target.write(_END)


def _annotations(name: str) -> dict[str, str]:
    try:
        reference = parse_reference(name)._replace(digest="")
    except InvalidRequest:
        return {TAG_ANNOTATION: "latest"}
    reference = reference._replace(tag=reference.tag or "latest")
    return {NAME_ANNOTATION: str(reference), TAG_ANNOTATION: reference.tag}


def _add_blob(target: IO[bytes], media_type: str, pieces: Iterable[bytes]) -> Blob:
    start, checksum, size_bytes = target.tell(), hashlib.sha256(), 0
    target.write(bytes(BLOCKSIZE))
    for piece in pieces:
        checksum.update(piece)
        size_bytes += target.write(piece)
    target.write(bytes(-size_bytes % BLOCKSIZE))
    blob = Blob(f"sha256:{checksum.hexdigest()}", size_bytes, media_type)
    target.seek(start)
    target.write(_plain_header(blob_path(blob.digest), size_bytes))
    target.seek(0, os.SEEK_END)
    return blob


def _plain_header(path: str, size_bytes: int) -> bytes:
    member = TarInfo(path)
    member.size = size_bytes
    if path.endswith("/"):
        member.type, member.mode = tarfile.DIRTYPE, 0o755
    # skopeo unpacks the archive with its owners, and without root fails on another's.
    member.uid, member.gid = os.geteuid(), os.getegid()
    # This format has any size in one block.
    return member.tobuf(tarfile.GNU_FORMAT)


def _layer_tar(tree: Folder) -> Iterator[bytes]:
    if tree.metadata != IMPLIED:
        yield _header(_member((b".",), tree))
    first_names: dict[Entry, str] = {}
    for path, entry in walk(tree):
        if path[-1].startswith(WHITEOUT_PREFIX):
            raise InvalidRequest(f"{show_path(path)!r} would mean a deletion in an OCI image")
        if isinstance(entry, Whiteout):
            yield _header(TarInfo(_text(b"/".join((*path[:-1], WHITEOUT_PREFIX + path[-1])))))
            continue
        if isinstance(entry, Special) and entry.kind == stat.S_IFSOCK:
            continue
        member = _member(path, entry)
        if not member.isdir() and first_names.setdefault(entry, member.name) != member.name:
            member.type, member.size, member.linkname = tarfile.LNKTYPE, 0, first_names[entry]
        yield _header(member)
        if isinstance(entry, File) and member.size:
            yield from entry.read()
            yield bytes(-member.size % BLOCKSIZE)
        elif isinstance(entry, Folder) and entry.opaque:
            yield _header(TarInfo(_text(b"/".join((*path, OPAQUE_NAME)))))
    yield _END


def _member(path: TreePath, entry: Folder | File | Symlink | Special) -> TarInfo:
    member = TarInfo(_text(b"/".join(path)))
    member.mode, member.uid, member.gid, mtime_ns, xattrs = entry.metadata
    member.mtime = mtime_ns // 10**9
    headers = {XATTR_PREFIX + _text(name): _text(value) for name, value in xattrs.items()}
    if mtime_ns % 10**9:
        headers["mtime"] = f"{Decimal(mtime_ns).scaleb(-9):f}"
    member.pax_headers = headers
    match entry:
        case Folder():
            member.type = tarfile.DIRTYPE
        case File():
            member.size = entry.size_bytes
        case Symlink():
            member.type, member.linkname = tarfile.SYMTYPE, _text(entry.target)
        case Special():
            member.type = _SPECIALS[entry.kind]
            member.devmajor, member.devminor = os.major(entry.device), os.minor(entry.device)
    return member


def _header(member: TarInfo) -> bytes:
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")
