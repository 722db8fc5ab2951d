"""The `dsec.toml` that a new cluster starts with: every setting at its default, commented out."""

import json
from contextlib import suppress
from pathlib import Path

from msgspec.structs import asdict

from dsec.config import Config, Section
from dsec.config.values import header_of
from dsec.units import KIB, format_size, parse_size

_HEADER = """\
# This cluster's settings, each at its default. To change one, remove its `#` and edit the value.
# Sizes and times may be text, such as "4G" and "10m". `dsec doctor` checks this file.
# The daemons read it when they start: `dsec down && dsec up` applies a change.
"""
_NODES = """\
# What nodes have beside CPUs and memory, for --constraint and --gres. For example:
#   [nodes."node[1-4]"]
#   features = ["nvme"]
#   gres = { license = 2 }
"""
_SERVICES = """\
# What a name in --network stands for. pypi, npm, apt and others are built in. For example:
#   [services.pypi]
#   mirror = "https://mirror.example.com/simple"
#   [services.models]
#   hosts = ["llm.example.com:8443"]
"""
_BURST = """\
# Nodes that run only while they are needed, as Slurm jobs or by your own commands. For example:
#   [burst.hpc]
#   nodes = "hpc[1-8]"
#   cpus = 16
#   memory_bytes = "64G"
#   sbatch = ["--partition=batch", "--time=8:00:00"]
"""
_LANGUAGES = """\
# What FnCall can run. python, shell, c and cpp are built in. For example:
#   [languages.rust]
#   file = "main.rs"
#   build = ["rustc", "-O", "-o", "main", "main.rs"]
#   run = ["./main"]
"""


def write_if_missing(path: Path) -> None:
    sections = []
    for name, section in asdict(Config()).items():
        if isinstance(section, dict):
            sections += [_section(header_of(name, key), inner) for key, inner in section.items()]
        else:
            sections.append(_section(f"[{name}]", section))
    with suppress(FileExistsError), path.open("x") as file:
        file.write("\n".join([_HEADER, *sections, _NODES, _BURST, _SERVICES, _LANGUAGES]))


def _section(header: str, section: Section) -> str:
    """The header is live, so that a line works as soon as it is uncommented."""
    lines = (
        # TOML has no way to write None.
        f"# `{key}` is not set\n" if value is None else f"# {key} = {_toml(key, value)}\n"
        for key, value in asdict(section).items()
    )
    return f"{header}\n{''.join(lines)}"


def _toml(key: str, value: object) -> str:
    if key.endswith("_bytes") and isinstance(value, int) and value >= KIB:
        text = format_size(value)
        return json.dumps(text if parse_size(text) == value else value)
    return json.dumps(value)
