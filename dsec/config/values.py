"""Reads the values in `dsec.toml`, and says in plain words what is wrong with one."""

import re
import tomllib
from typing import Any, get_args, get_origin

import msgspec
from msgspec import Struct
from msgspec.inspect import FloatType, IntType, type_info
from msgspec.structs import fields

from dsec.errors import InvalidRequest
from dsec.units import format_size, parse_size, parse_time_limit

_NUMBER = re.compile(r"\s*[0-9]+(\.[0-9]+)?\s*")
_EXAMPLES = {
    **dict.fromkeys(("build", "run"), 'a list of words, such as ["node", "main.js"]'),
    **dict.fromkeys(("start", "stop"), 'a list of words, such as ["/usr/local/bin/vm", "up"]'),
    **dict.fromkeys(("sbatch", "flags"), 'a list of flags, such as ["--name=value"]'),
    "default": "true or false, with no quotes",
    "features": 'a list of names, such as ["nvme", "avx512"]',
    "guarded": 'a list of ranges, such as ["10.1.0.0/16"]',
    "health_program": 'a list of words, such as ["/usr/local/sbin/check-node", "--quick"]',
    "hosts": 'a list of names, such as ["pypi.org", "*.example.com:8443"]',
    "env": 'a table of text, such as { PIP_INDEX_URL = "{url}" }',
    "gres": 'a table of counts above zero, such as { license = 2, "fpga:u50" = 1 }',
    "nodes": 'a host list, such as "node[1-4]" or "node1,node3"',
    "preempts": 'a list of names, such as ["low"]',
}


def checked_sections(document: dict[str, Any], config: type[Struct]) -> dict[str, Any]:
    """`document`, with each size and time as a number.

    A field of `config` that is a dict holds a section for each name, such as [qos.high].
    """
    known, named = {}, set()
    for part in fields(config):
        kind: Any = part.type
        if get_origin(kind) is dict:
            named.add(part.name)
            kind = get_args(kind)[1]
        known[part.name] = {setting.name: setting.type for setting in fields(kind)}
    headers = {name: f"[{name}.NAME]" if name in named else f"[{name}]" for name in known}

    def misplaced(key: str) -> str | None:
        homes = " or ".join(headers[name] for name, settings in known.items() if key in settings)
        return f"`{key}` belongs under {homes}" if homes else None

    def checked(header: str, section: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        values = {}
        for key, value in section.items():
            if key not in settings:
                raise InvalidRequest(
                    misplaced(key)
                    or f"{header} has no setting `{key}`; it has {', '.join(settings)}"
                )
            try:
                values[key] = _value(key, value, settings[key])
            except InvalidRequest as error:
                raise InvalidRequest(f"{header} {key}: {error}") from None
        return values

    sections: dict[str, Any] = {}
    for name, section in document.items():
        if name not in known or not isinstance(section, dict):
            raise InvalidRequest(
                misplaced(name) or f"`{name}` is not one of {', '.join(headers.values())}"
            )
        if name not in named:
            sections[name] = checked(headers[name], section, known[name])
            continue
        sections[name] = {}
        for key, inner in section.items():
            if not isinstance(inner, dict):
                raise InvalidRequest(
                    misplaced(key) or f"`{key}` needs a section of its own, {header_of(name, key)}"
                )
            sections[name][key] = checked(header_of(name, key), inner, known[name])
    return sections


def header_of(section: str, name: str) -> str:
    quoted = name if re.fullmatch(r"[\w-]+", name, re.ASCII) else f'"{name}"'
    return f"[{section}.{quoted}]"


def explain_syntax(error: tomllib.TOMLDecodeError, text: str) -> str:
    place = re.search(r"at line (\d+)", str(error))
    lines = text.split("\n")
    number = int(place[1]) if place else len(lines)
    setting = re.fullmatch(r"\s*([\w.]+)\s*=\s*([\w.:-]+)\s*(#.*)?", lines[number - 1])
    if setting:
        try:
            tomllib.loads(f"value = {setting[2]}")
        except tomllib.TOMLDecodeError:
            return f'line {number}: put it in quotes: {setting[1]} = "{setting[2]}"'
    if hosts := re.fullmatch(r"\s*\[nodes\.([\w.,-]*[\[,][^\s\"']*)\]\s*(#.*)?", lines[number - 1]):
        return f"line {number}: put the nodes in quotes: {header_of('nodes', hosts[1])}"
    # Escaped, so that a no-break space or a curly quote shows.
    return f"{error}: {lines[number - 1][:100]!a}"


def _value(key: str, value: object, kind: Any) -> object:
    if key == "listen":
        host, _, port = str(value).rpartition(":")
        is_address = host and re.fullmatch("[0-9]{1,5}", port) and int(port) < 65536
        if not (isinstance(value, str) and (is_address or not value)):
            raise InvalidRequest(f'{value!r} is not HOST:PORT, such as "127.0.0.1:6817"')
    if key == "urls" and not (isinstance(value, list) and all(map(_is_https_origin, value))):
        raise InvalidRequest(f'{value!r} is not a list of URLs, such as ["https://head:6817"]')
    if key in _EXAMPLES:
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError:
            raise InvalidRequest(f"{value!r} is not {_EXAMPLES[key]}") from None
    number = _from_text(key, value) if isinstance(value, str) else value
    try:
        return msgspec.convert(number, kind, strict=not isinstance(number, str))
    except msgspec.ValidationError as error:
        expected = type_info(kind)
        if not isinstance(expected, IntType | FloatType):
            raise InvalidRequest(str(error)) from None
        raise InvalidRequest(f"{value!r} is not {_describe(key, expected)}") from None


def _is_https_origin(url: object) -> bool:
    found = re.fullmatch(r"https://([\w.-]+|\[[\da-fA-F:.]+\])(:(\d{1,5}))?/?", str(url), re.ASCII)
    return bool(found and 0 < int(found[3] or 443) < 65536)


def _from_text(key: str, text: str) -> object:
    # The flags read a bare number as MiB or minutes, and these names say bytes or seconds.
    bare = text.strip() if _NUMBER.fullmatch(text) else None
    if key.endswith("_bytes"):
        if bare:
            raise InvalidRequest(
                f'"{bare}" has no unit; write "{bare}M" for MiB, or {bare} with no quotes for bytes'
            )
        return parse_size(text)
    if key.endswith("_s"):
        if bare:
            raise InvalidRequest(
                f'"{bare}" has no unit; write "{bare}m" for minutes, or "{bare}s" for seconds'
            )
        return parse_time_limit(text)
    return text


def _describe(key: str, kind: IntType | FloatType) -> str:
    is_size, unit = key.endswith("_bytes"), " s" * key.endswith("_s")
    bounds = " and ".join(
        f"{words} {format_size(int(bound)) if is_size else bound}{unit}"
        for words, bound in (("more than", kind.gt), ("at least", kind.ge), ("at most", kind.le))
        if bound is not None
    )
    if is_size:
        return f'a size of {bounds}; a bare number is bytes, so write it like "512M"'
    return f"a {'whole ' * isinstance(kind, IntType)}number of {bounds}"
