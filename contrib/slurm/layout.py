"""The lines of squeue and sinfo: `-o` with `%` codes, or `-O` with names."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

from dsec.commands.display import as_text, inert
from dsec.errors import InvalidRequest

Item = TypeVar("Item")

_NAMED_WIDTH = 20


class Field(NamedTuple, Generic[Item]):
    # For `-o`, if it has one.
    code: str
    title: str
    read: Callable[[Item], object]
    # Whether a value that is wider than its column is cut. A title always is.
    cuts: bool = True


class Layout(Generic[Item]):
    """`fields` are by the names that `-O` takes. A width pads and cuts; a dot aligns right."""

    def __init__(self, fields: Mapping[str, Field[Item]], text: str, *, by_name: bool) -> None:
        self.fields: list[Field[Item]] = []
        self._titles: list[str] = []
        self._known = fields
        if by_name:
            self._template = "".join(map(self._named, filter(None, text.split(","))))
            return
        if text == "%all":
            text = "|".join(f"%{field.code}" for field in fields.values() if field.code)
        self._template = re.sub(r"%%|%(\.?)([0-9]{0,4})(.?)", self._coded, text, flags=re.DOTALL)

    def _coded(self, match: re.Match[str]) -> str:
        if match[0] == "%%":
            return "%%"
        coded = {field.code: field for field in self._known.values() if field.code}
        if match[3] not in coded:
            known = " ".join(f"%{code}" for code in coded)
            raise InvalidRequest(f"{match[0]!r} is not a field here; choose from {known}")
        return self._add(coded[match[3]], match[1], int(match[2] or 0))

    def _named(self, text: str) -> str:
        name, colon, rest = text.partition(":")
        fields = {name.lower(): field for name, field in self._known.items()}
        if name.strip().lower() not in fields:
            raise InvalidRequest(
                f"{name!r} is not a field here; choose from {', '.join(self._known)}"
            )
        _, dot, width, suffix = re.split(r"^(\.?)([0-9]{0,4})", rest, maxsplit=1)
        size = int(width or 0) if colon else _NAMED_WIDTH
        return self._add(fields[name.strip().lower()], dot, size) + suffix.replace("%", "%%")

    def _add(self, field: Field[Item], dot: str, width: int) -> str:
        self.fields.append(field)
        self._titles.append(field.title[: width or None])
        cut = f".{width}" if field.cuts else ""
        return f"%{'' if dot else '-'}{width}{cut}s" if width else "%s"

    def print(self, items: Iterable[Item], *, header: bool) -> None:
        if header:
            print(self._template % tuple(self._titles))
        for item in items:
            print(self._template % tuple(inert(as_text(field.read(item))) for field in self.fields))
