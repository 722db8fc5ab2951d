"""Reads the values in `dsec.toml`, and says in plain words what is wrong with one."""

import re
import tomllib
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.inspect import FloatType, IntType, type_info
from msgspec.structs import fields

from dsec.errors import InvalidRequest
from dsec.units import format_size, parse_size, parse_time_limit

_NUMBER = re.compile(r"\s*[0-9]+(\.[0-9]+)?\s*")


def checked_sections(document: dict[str, Any], config: type[Struct]) -> dict[str, Any]:
    """`document`, with each size and time as a number."""
    known = {
        part.name: {f.name: f.type for f in fields(part.type)}
        for part in fields(config)
        if isinstance(part.type, type)
    }
    sections: dict[str, Any] = {}
    for name, section in document.items():
        if name not in known or not isinstance(section, dict):
            headers = ", ".join(f"[{header}]" for header in known)
            raise InvalidRequest(_misplaced(name, known) or f"`{name}` is not one of {headers}")
        sections[name] = {}
        for key, value in section.items():
            if key not in known[name]:
                raise InvalidRequest(
                    _misplaced(key, known)
                    or f"[{name}] has no setting `{key}`; it has {', '.join(known[name])}"
                )
            try:
                sections[name][key] = _value(key, value, known[name][key])
            except InvalidRequest as error:
                raise InvalidRequest(f"[{name}] {key}: {error}") from None
    return sections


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
    return str(error)


def _misplaced(key: str, known: dict[str, dict[str, Any]]) -> str | None:
    homes = " or ".join(f"[{name}]" for name, settings in known.items() if key in settings)
    return f"`{key}` belongs under {homes}" if homes else None


def _value(key: str, value: object, kind: Any) -> object:
    if key == "listen":
        host, _, port = str(value).rpartition(":")
        is_address = host and re.fullmatch("[0-9]{1,5}", port) and int(port) < 65536
        if not (isinstance(value, str) and (is_address or not value)):
            raise InvalidRequest(f'{value!r} is not HOST:PORT, such as "127.0.0.1:6817"')
    number = _from_text(key, value) if isinstance(value, str) else value
    try:
        return msgspec.convert(number, kind, strict=not isinstance(number, str))
    except msgspec.ValidationError as error:
        expected = type_info(kind)
        if not isinstance(expected, IntType | FloatType):
            raise InvalidRequest(str(error)) from None
        raise InvalidRequest(f"{value!r} is not {_describe(key, expected)}") from None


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
