"""Opens a manifest file, whatever its compression and encoding, and tells its format."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Collection, Iterator

from dsec.errors import InvalidRequest, LimitExceeded
from dsec.indices import MAX_INDEX
from dsec.units import MIB, format_size
from libdsec.submission.encodings import to_utf8
from libdsec.submission.manifest.json_rows import read_json, read_json_lines
from libdsec.submission.manifest.table import read_table

# Unpacked. Twice what a cluster takes in one request by default, since --array may pick a part.
MAX_MANIFEST_BYTES = 512 * MIB
# Blank lines are no rows, but each takes time to skip.
MAX_MANIFEST_LINES = 4 * MAX_INDEX

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer",
}


def read_file(
    path: str, columns: Collection[str], warn: Callable[[str], None]
) -> Iterator[tuple[int, bytes]]:
    """Each row as a JSON object, with its line. `columns` help to find a table's header."""
    data = _as_text(_unpacked(path), path)
    suffix = os.path.splitext(path.lower().removesuffix(".gz"))[1]
    opening = re.match(rb"\s*(.?)", data)
    first = opening[1] if opening else b""
    if suffix in (".json", ".jsonl", ".ndjson"):
        is_json = True
    else:
        # A header may start with a bracket, but hardly with `{"` or `[{`.
        is_json = re.match(rb'\s*(\{\s*"|\[\s*\{)', data) is not None
    if not first:
        return iter(())
    if not is_json:
        return read_table(data.decode(), path, suffix, columns, warn)
    if suffix == ".json" or first == b"[":
        return read_json(data, path)
    return read_json_lines(data, path)


def _unpacked(path: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = _bounded(file, path)
        return _bounded(gzip.GzipFile(fileobj=io.BytesIO(data)), path) if _is_gzip(data) else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidRequest(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise InvalidRequest(f"can't read the manifest {path}: {error.strerror}") from None


def _is_gzip(data: bytes) -> bool:
    return data.startswith(b"\x1f\x8b")


def _bounded(stream: io.BufferedIOBase, path: str) -> bytes:
    data = io.BytesIO()
    while chunk := stream.read(MIB):
        if data.tell() + len(chunk) > MAX_MANIFEST_BYTES:
            raise LimitExceeded(
                f"{path} holds more than {format_size(MAX_MANIFEST_BYTES)}; split it into several"
            )
        data.write(chunk)
    return data.getvalue()


def _as_text(data: bytes, path: str) -> bytes:
    for start, what in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise InvalidRequest(f"{path} is {what}; give JSON Lines, JSON, CSV or TSV")
    data = to_utf8(data, path)
    if max(data.count(b"\n"), data.count(b"\r")) > MAX_MANIFEST_LINES:
        raise LimitExceeded(f"{path} has more than {MAX_MANIFEST_LINES:,} lines")
    try:
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError as error:
        # Any guess at a code page could change a value without a word.
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(
            f"{path} line {line}: the byte 0x{data[error.start]:02x} is not UTF-8; "
            "save the file as UTF-8"
        ) from None
    return data
