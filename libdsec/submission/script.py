"""The script of a job: read from a file or a stream, or wrapped around a command."""

import os
from typing import BinaryIO, NamedTuple

from dsec.errors import InvalidRequest, LimitExceeded
from dsec.units import MIB, format_size
from libdsec.submission.encodings import to_utf8

# Only stops an endless stream. The cluster's `script_bytes` is the limit that users meet.
MAX_SCRIPT_BYTES = 64 * MIB


class Script(NamedTuple):
    # For messages.
    path: str
    # The job's name, unless one is given.
    name: str
    body: bytes
    # The line of the file at which `body` starts.
    first_line: int = 1


def wrap_command(command: str) -> Script:
    if not command.strip():
        raise InvalidRequest("the command is empty")
    return Script("--wrap", "wrap", b"#!/bin/sh\n" + os.fsencode(command) + b"\n")


def run_arguments(program: str) -> Script:
    """A script that runs its arguments, which start with `program`. No shell parses them."""
    if not program:
        raise InvalidRequest("the command is empty")
    name = os.fsencode(os.path.basename(program)).decode(errors="replace")
    return Script(program, name, b'#!/bin/sh\nexec "$@"\n')


def open_script(path: str) -> Script:
    """As in sbatch, a bare name that is not in the current folder is looked for on PATH."""
    found = path
    if os.sep not in path and not os.path.lexists(path):
        candidates = (os.path.join(folder, path) for folder in os.get_exec_path())
        found = next(filter(os.path.isfile, candidates), path)
    name = os.fsencode(os.path.basename(path)).decode(errors="replace")
    try:
        with open(found, "rb") as stream:
            return read_script(stream, found, name)
    except OSError as error:
        raise InvalidRequest(f"can't read the script {found}: {error.strerror}") from None


def read_script(stream: BinaryIO, path: str, name: str) -> Script:
    data = stream.read(MAX_SCRIPT_BYTES + 1)
    if len(data) > MAX_SCRIPT_BYTES:
        raise LimitExceeded(f"{path} is over {format_size(MAX_SCRIPT_BYTES)}: too large a script")
    data = to_utf8(data, path)
    if b"\0" in data:
        raise InvalidRequest(f"{path} is binary, not a script; to run a program, use --wrap")
    # A lone CR ends lines only in a file that has no other line end.
    data = data.replace(b"\r\n", b"\n") if b"\n" in data else data.replace(b"\r", b"\n")
    body = data.lstrip()
    if not body:
        raise InvalidRequest(f"{path} is empty; give a script, or a command with --wrap")
    if not body.startswith(b"#!"):
        return Script(path, name, data)
    # The kernel sees a `#!` only in the first two bytes.
    return Script(path, name, body, 1 + data.count(b"\n", 0, len(data) - len(body)))
