"""Reads the file into a `Config`, or says where it is wrong."""

import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from dsec.config.checks import check_config
from dsec.config.sections import Config
from dsec.config.values import checked_sections, explain_syntax
from dsec.errors import InvalidRequest


def load_config(path: Path, beneath: dict[str, Any] | None = None) -> Config:
    """Read the file, if there is one. Sizes and times may be text, such as "4G" and "10m".

    What it leaves out comes from `beneath`, but for a [store] that has a location of its own.
    """
    try:
        raw = b"" if beneath and not path.exists() else path.read_bytes()
        text = as_text(raw)
        sections = checked_sections(tomllib.loads(text), Config)
        for name, section in (beneath or {}).items():
            own = sections.get(name, {})
            sections[name] = own if name == "store" and "location" in own else section | own
        config = msgspec.convert(_over_defaults(sections), Config)
        check_config(config)
        return config
    except FileNotFoundError:
        return Config()
    except tomllib.TOMLDecodeError as error:
        raise InvalidRequest(f"{path}: {explain_syntax(error, text)}") from None
    except (OSError, ValueError, msgspec.ValidationError, InvalidRequest) as error:
        # Those sections' own checks name them.
        cause = re.sub(
            r" - at `\$\.(dashboard|database|slurm|store|monitoring|network)`$", "", str(error)
        )
        raise InvalidRequest(f"{path}: {cause}") from None


def as_text(raw: bytes) -> str:
    """Also as an editor on Windows saves it."""
    encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return re.sub("\r\n?", "\n", raw.decode(encoding))


def _over_defaults(sections: dict[str, Any]) -> dict[str, Any]:
    """A [qos.NAME] adds to the built-in ones, or changes one. Partitions replace `main`."""
    qos = {name: asdict(level) for name, level in Config().qos.items()}
    for name, settings in sections.get("qos", {}).items():
        qos[name] = qos.get(name, {}) | settings
    partitions = sections.get("partitions") or {"main": {}}
    if not any(settings.get("default") for settings in partitions.values()):
        for settings in partitions.values():
            if settings.setdefault("default", True):
                break
    return sections | {"qos": qos, "partitions": partitions}
