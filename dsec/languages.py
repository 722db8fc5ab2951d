"""The languages that FnCall runs. `[languages.NAME]` adds one, or replaces one."""

import os
import re
from collections.abc import Mapping

from dsec.config import Language
from dsec.errors import InvalidRequest

# The file that `build` must make.
PROGRAM = "main"

_BUILT_IN = {
    "python": Language(file="main.py", run=("python3", "main.py"), warm=True),
    "shell": Language(file="main.sh", run=("bash", "main.sh")),
    "c": Language(
        file="main.c", build=("cc", "-O2", "-o", PROGRAM, "main.c", "-lm"), run=("./main",)
    ),
    "cpp": Language(
        file="main.cpp",
        build=("c++", "-O2", "-std=gnu++20", "-o", PROGRAM, "main.cpp"),
        run=("./main",),
    ),
}
_ALIASES = {"python3": "python", "py": "python", "bash": "shell", "sh": "shell", "c++": "cpp"}
_PYTHON = re.compile(
    rb"#![ \t]*(?:/usr/bin/env +(?:-S +)?)?((?:\S*/)?python3?[\d.]*(?: +-\w+)*)[ \t]*\n"
)


def python_of(script: bytes) -> tuple[str, ...]:
    """The command in its `#!` line, if that is a Python."""
    found = _PYTHON.match(script)
    return tuple(os.fsdecode(found[1]).split()) if found else ()


def find_language(name: str, configured: Mapping[str, Language]) -> Language:
    usual = _ALIASES.get(name.lower(), name.lower())
    if language := configured.get(name) or configured.get(usual) or _BUILT_IN.get(usual):
        return language
    known = ", ".join(sorted({*_BUILT_IN, *configured}))
    raise InvalidRequest(f"there is no language {name!r}; the languages are {known}")
