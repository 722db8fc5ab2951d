"""Host paths as a node needs them: absolute, and with no symlink, since it follows none."""

import os
import re
from collections.abc import Callable

from dsec.errors import InvalidRequest
from dsec.spec import Bind
from libdsec.submission import values

_SYMBOL = r"%[0-9]*[AajJNnstux]"
# Each names something else in the node's process than in the submitter's.
_OWN_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/tty", "/dev/fd/", "/proc/")


def current_folder() -> str:
    try:
        return values.text(os.getcwd())
    except OSError as error:
        raise InvalidRequest(f"can't use the current folder: {error.strerror}") from None


def _absolute(path: str, base: str | None = None) -> str:
    # No shell has seen a directive, or the `~` in `--output=~/x`.
    path = os.path.expanduser(path)
    return path if os.path.isabs(path) else os.path.join(base or current_folder(), path)


def _existing(path: str) -> str:
    try:
        return values.text(os.path.realpath(_absolute(path), strict=True))
    except OSError as error:
        raise InvalidRequest(f"{path}: {error.strerror}") from None


def host_folder(value: object) -> str:
    if not os.path.isdir(folder := _existing(values.filled(value))):
        raise InvalidRequest(f"{value} is not a folder")
    return folder


def sandbox_path(value: object) -> str:
    if not (path := values.filled(value)).startswith("/"):
        raise InvalidRequest(f"{path!r} is a path inside the sandbox, so it must start with /")
    return os.path.normpath("/" + path.lstrip("/"))


def binds(value: object, *, sealed: bool) -> list[Bind]:
    return [_bind(item, sealed) for item in values.several(value)]


def _bind(value: object, sealed: bool) -> Bind:
    string = values.filled(value)
    # A path object is a source alone, whatever colons it has.
    parts = [string] if isinstance(value, os.PathLike) else string.split(":")
    mode = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else "rw"
    if len(parts) > 2 or not all(parts):
        raise InvalidRequest(f"{string!r} is not SRC[:DST][:ro]")
    source = _existing(parts[0])
    if len(parts) == 2:
        target = sandbox_path(parts[1])
    else:
        # A host job sees the symlinks that lead to the source. A sealed job does not.
        target = sandbox_path(_absolute(parts[0])) if sealed else source
    return Bind(source=source, target=target, read_only=mode == "ro")


def file_pattern(value: object, base: str | None, warn: Callable[[str], None]) -> str:
    """Slurm's pattern, from `base` or else the current folder. A `%` that is no symbol is `%%`."""
    pattern = values.filled(value)
    if pattern.lower() == "none":
        return os.devnull
    if os.path.basename(pattern) in ("", ".", ".."):
        raise InvalidRequest(f"{pattern} is a folder; name a file in it, such as %j.out")
    if pattern.startswith(_OWN_STREAMS):
        raise InvalidRequest(f"a task can't write to {pattern}; `dlog -f` follows its output")
    literal, symbolic = _split_at_first_symbol(pattern, warn)
    literal = _absolute(literal, base)
    if not symbolic:
        if os.path.isdir(literal):
            raise InvalidRequest(f"{pattern} is a folder; name a file in it, such as %j.out")
        return _escaped(os.path.realpath(literal))
    folder, start = os.path.split(literal)
    return os.path.normpath(
        os.path.join(_escaped(os.path.realpath(folder)), _escaped(start) + symbolic)
    )


def _split_at_first_symbol(pattern: str, warn: Callable[[str], None]) -> tuple[str, str]:
    """The plain path before the first symbol, and the pattern from there on."""
    if "\\" in pattern:  # As in Slurm, this turns every symbol off.
        return pattern.replace("\\", ""), ""
    literal = symbolic = ""
    for piece in re.findall(rf"%%|{_SYMBOL}|%[0-9]*[a-zA-Z]|%|[^%]+", pattern):
        if re.fullmatch(_SYMBOL, piece):
            symbolic += piece
            continue
        if piece.startswith("%") and piece[-1].isalpha():
            warn(f"{piece} in {pattern} stands for nothing here, and stays as it is")
        plain = "%" if piece == "%%" else piece
        if symbolic:
            symbolic += _escaped(plain)
        else:
            literal += plain
    return literal, symbolic


def _escaped(path: str) -> str:
    return values.text(path).replace("%", "%%")
