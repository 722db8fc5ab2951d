"""Sends folders and archives to the controller, unless it has them. Each returns the digest."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO

from dsec import api
from dsec.errors import LimitExceeded
from dsec.units import MIB, format_size
from libdsec.stacks import digests
from libdsec.stacks.folder_tar import FolderTar
from libdsec.transport.blocking import Connection

# Told what is being done, and how many bytes of how many. It may raise, to end the work.
Report = Callable[[str, int, int], None]
Warn = Callable[[str], None]

_NO_DIGEST = "sha256:" + "0" * 64
# What takes longer to read than a request takes is first held against the cluster's limit.
_LARGE_BYTES = 64 * MIB


def upload_folder(
    connection: Connection, project: str | None, folder: str, report: Report, warn: Warn
) -> str:
    tar = FolderTar(folder)
    if tar.left_out:
        more = f", and {len(tar.left_out) - 1:,} more" if len(tar.left_out) > 1 else ""
        warn(f"left out a socket, pipe or device: {tar.left_out[0]}{more}")
    fingerprint = tar.fingerprint()
    if not (known := digests.recall(folder, fingerprint)):
        is_settled = digests.is_settled(tar.last_change_ns)
        known = _measure(connection, project, folder, tar.pieces(), tar.file_bytes, report)
        if is_settled:
            digests.remember(folder, fingerprint, *known)
    return _send(connection, project, folder, *known, tar.pieces, report)


def upload_file(
    connection: Connection, project: str | None, name: str, file: IO[bytes], report: Report
) -> str:
    """`file` must be able to seek."""

    def pieces() -> Iterator[bytes]:
        file.seek(0)
        return iter(partial(file.read, MIB), b"")

    size_bytes = file.seek(0, 2)
    digest, size_bytes = _measure(connection, project, name, pieces(), size_bytes, report)
    return _send(connection, project, name, digest, size_bytes, pieces, report)


def _measure(
    connection: Connection,
    project: str | None,
    name: str,
    pieces: Iterable[bytes],
    expected_bytes: int,
    report: Report,
) -> tuple[str, int]:
    if expected_bytes > _LARGE_BYTES:
        _ask(connection, project, name, _NO_DIGEST, expected_bytes)
    hashed, size_bytes = hashlib.sha256(), 0
    for piece in _reported(pieces, "Reading", expected_bytes, report):
        hashed.update(piece)
        size_bytes += len(piece)
    return f"sha256:{hashed.hexdigest()}", size_bytes


def _send(
    connection: Connection,
    project: str | None,
    name: str,
    digest: str,
    size_bytes: int,
    pieces: Callable[[], Iterable[bytes]],
    report: Report,
) -> str:
    if not _ask(connection, project, name, digest, size_bytes):
        connection.put(
            api.UPLOAD,
            api.UploadRef(project=project, digest=digest),
            size_bytes,
            lambda: _reported(pieces(), "Uploading", size_bytes, report),
        )
    return digest


def _ask(
    connection: Connection, project: str | None, name: str, digest: str, size_bytes: int
) -> bool:
    """Whether the cluster has it."""
    query = api.UploadQuery(project=project, digest=digest, size_bytes=size_bytes)
    info = connection.call(api.UPLOADED, query)
    if not info.present and size_bytes > info.limit_bytes:
        raise LimitExceeded(
            f"{name} is {format_size(size_bytes)}, but the cluster takes at most"
            f" {format_size(info.limit_bytes)} (limits.upload_bytes)"
        )
    return info.present


def _reported(
    pieces: Iterable[bytes], verb: str, total_bytes: int, report: Report
) -> Iterator[bytes]:
    done_bytes = 0
    for piece in pieces:
        yield piece
        done_bytes += len(piece)
        report(verb, min(done_bytes, total_bytes), total_bytes)
