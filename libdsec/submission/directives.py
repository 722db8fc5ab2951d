"""Reads a script's `#DSUB` and `#SBATCH` lines, by sbatch's rules."""

import re
from collections import deque
from collections.abc import Callable, Iterator

from dsec.errors import InvalidRequest
from libdsec.submission import sbatch_flags
from libdsec.submission.grammar import take_flags
from libdsec.submission.options import FLAGS
from libdsec.submission.script import Script
from libdsec.submission.settings import Setting

_DIRECTIVE = re.compile(rb"#(?:DSUB|SBATCH)(?![^\s-])")
_STRAY_DIRECTIVE = re.compile(rb"(?:[ \t]*#DSUB|#SBATCH)[ \t]+-")
_PATH_KEYS = ("output", "error", "chdir")


def read_directives(script: Script, warn: Callable[[str], None]) -> list[Setting]:
    settings = []
    ignored: dict[str, None] = {}
    for number, line in _directive_lines(script, warn):
        origin = f"{script.path} line {number}: "
        try:
            for name, value in _flags(line):
                key = name.replace("-", "_")
                if key in FLAGS and key != "wrap":
                    settings.append(Setting(key, True if value is None else value, origin))
                    if key in _PATH_KEYS and "$" in (value or ""):
                        warn(f"{origin}no variable is expanded in a directive, so the $ stays")
                elif name in ("wrap", "help", "usage", "version"):
                    raise InvalidRequest(f"--{name} can't be a directive")
                elif sbatch_flags.is_ignored(name, value):
                    ignored[f"--{name}"] = None
        except InvalidRequest as error:
            raise InvalidRequest(f"{origin}{error}") from None
    if ignored:
        warn(f"{script.path}: ignoring what has no meaning here: {', '.join(ignored)}")
    return settings


def _directive_lines(script: Script, warn: Callable[[str], None]) -> Iterator[tuple[int, str]]:
    """Directives start in the first column, and end at the first command."""
    lines = script.body.split(b"\n")
    in_header = True
    told: set[str] = set()
    for number, line in enumerate(lines, start=script.first_line):
        if in_header and (directive := _DIRECTIVE.match(line)):
            yield number, line[directive.end() :].decode(errors="surrogateescape")
        elif _STRAY_DIRECTIVE.match(line):
            # It may have asked for isolation, so it must not vanish as it would in sbatch.
            word = line.split()[0].decode()
            cause = "is indented" if in_header else "comes after the first command"
            if word not in told:
                warn(
                    f"{script.path} line {number}: this {word} line is ignored, because it {cause}"
                )
            if not in_header:
                told.add(word)
        elif in_header and line.lstrip()[:1] not in (b"", b"#"):
            in_header = False


def _flags(line: str) -> list[tuple[str, str | None]]:
    words = deque(split_words(line))
    flags = list(take_flags(words))
    if words and words[0].lower() in ("hetjob", "packjob", ":"):
        raise InvalidRequest(f"{words[0]}: heterogeneous jobs are not supported")
    if words:
        raise InvalidRequest(f"{words[0]!r} is not a flag; quote a value that has spaces")
    return flags


def split_words(line: str) -> list[str]:
    """Unlike in a shell, a backslash escapes inside any quotes, and `#` ends the line anywhere."""
    words: list[str] = []
    word: list[str] | None = None
    quote = ""
    characters = iter(line)
    for character in characters:
        if not quote and character == "#":
            break
        if not quote and character.isspace():
            if word is not None:
                words.append("".join(word))
            word = None
            continue
        word = word or []
        if character == "\\":
            word.append(next(characters, ""))
        elif character == quote:
            quote = ""
        elif not quote and character in "'\"":
            quote = character
        else:
            word.append(character)
    if quote:
        raise InvalidRequest(f"the quote {quote} is never closed")
    return words if word is None else [*words, "".join(word)]
