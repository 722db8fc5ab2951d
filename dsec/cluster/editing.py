"""Changes settings in a `dsec.toml`, and leaves its comments and its other lines as they are."""

import json
import os
import re
import shutil
import tomllib
from contextlib import suppress
from pathlib import Path

from dsec.config.loading import as_text
from dsec.errors import InvalidRequest


def with_settings(path: Path, section: str, settings: dict[str, str]) -> str:
    """The file's text with these set."""
    text = as_text(path.read_bytes()) if path.exists() else ""
    wanted = tomllib.loads(text)
    wanted[section] = wanted.get(section, {}) | settings
    lines = "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in settings.items())
    old_lines = re.compile(rf"^[ \t#]*({'|'.join(settings)})[ \t]*=.*\n", re.MULTILINE)
    found = re.compile(rf"^([ \t]*\[[ \t]*{section}[ \t]*\].*\n)((?:(?![ \t]*\[).*\n)*)", re.M)
    text = text.removesuffix("\n") + "\n"
    text, count = found.subn(lambda m: m[1] + lines + old_lines.sub("", m[2]), text, count=1)
    text += "" if count else f"\n[{section}]\n{lines}"
    with suppress(tomllib.TOMLDecodeError):
        if tomllib.loads(text) == wanted:
            return text
    raise InvalidRequest(f"can't edit {path}; write its {section} settings under [{section}]")


def write_whole(path: Path, text: str) -> None:
    """On return it is on disk. A kill leaves the old text or the new."""
    path = path.resolve()
    draft = path.with_name(f"{path.name}.edited")
    with draft.open("w", encoding="utf-8") as file:
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        file.write(text)
    flush(draft)
    draft.replace(path)
    flush(path.parent)


def flush(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
