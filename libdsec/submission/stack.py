"""Reads the parts of a stack: each is a name or a local folder, and may take `{column}`."""

import os
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from dsec.errors import InvalidRequest
from dsec.spec import HOST_IMAGE, JobSpec, Row
from libdsec.submission import paths, values
from libdsec.submission.settings import Setting, Settings

COLUMN = re.compile(r"\{([^{}]+)\}")


def takes_column(value: object) -> bool:
    return isinstance(value, str) and COLUMN.search(value) is not None


def name_or_folder(value: object, beside: str | None = None) -> str:
    """A name as it is, or a folder as its absolute path. Where it could be both, it is the folder.

    A relative folder is looked for from the current one, and then from `beside`.
    """
    text = values.filled(value)
    if os.path.isdir(os.path.expanduser(text)):
        return paths.host_folder(text)
    if beside and os.path.isdir(near := os.path.join(beside, text)):
        return paths.host_folder(near)
    if isinstance(value, os.PathLike) or text.startswith(("/", ".", "~")) or text.endswith("/"):
        return paths.host_folder(text)  # It says what is wrong.
    return values.name(text)


def _name(value: object) -> str:
    return values.name(values.filled(value))


def _image(value: object) -> str:
    if (name := _name(value)).startswith(("/", ".", "~")):
        raise InvalidRequest(f"{name} is a path; give it a name first, with `dimage import`")
    return name.removeprefix("docker://")


class _Template(NamedTuple):
    setting: Setting
    text: str


class StackOptions:
    """--image, --workspace, --toolkit and --snapshot, for the job and then for each row."""

    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self._settings = settings
        self._warn = warn
        self._image = self._read("image", _image)
        self._workspace = self._read("workspace", name_or_folder)
        self._snapshot = self._read("snapshot", _name)
        self._toolkits = settings.every(
            "toolkit",
            lambda given: [
                self._part("toolkit", each, name_or_folder) for each in values.several(given)
            ],
        )
        parts = (self._image, self._workspace, self._snapshot, *self._toolkits)
        self._templates = [part for part in parts if isinstance(part, _Template)]
        manifest = settings.last("manifest").value if "manifest" in settings else None
        is_file = isinstance(manifest, str | os.PathLike)
        self._beside = os.path.dirname(values.os_text(manifest)) if is_file else None
        # Many rows name one folder, which is looked for once.
        self._found: dict[str, str] = {}
        self._snapshots: set[str] = set()
        self._warned: set[str] = set()

    @property
    def columns(self) -> list[str]:
        return [column for each in self._templates for column in COLUMN.findall(each.text)]

    def for_job(self, spec: JobSpec) -> JobSpec:
        settings = self._settings
        if self._templates and "manifest" not in settings:
            setting = self._templates[0].setting
            raise InvalidRequest(f"{setting} names a column, so it needs a --manifest")
        image = self._image.text if isinstance(self._image, _Template) else self._image
        by_manifest = "manifest" in settings and not settings.get("host_job", values.switch)
        by_backend = spec.backend != "container" and not settings.get("host_job", values.switch)
        if image is None and (self._workspace or self._toolkits or by_manifest or by_backend):
            image = HOST_IMAGE
        allow_snapshot = bool(settings.get("allow_snapshot", values.switch))
        if image is None and (self._snapshot or allow_snapshot):
            setting = settings.last("snapshot" if self._snapshot else "allow_snapshot")
            raise InvalidRequest(f"{setting} needs a sealed job; add --image, such as --image host")
        return replace(
            spec,
            image=image,
            workspace=self._workspace if isinstance(self._workspace, str) else None,
            toolkits=tuple(each for each in self._toolkits if isinstance(each, str)),
            snapshot=self._snapshot if isinstance(self._snapshot, str) else None,
            allow_snapshot=allow_snapshot,
            allow_sandboxes=bool(settings.get("allow_sandboxes", values.switch)),
        )

    def for_row(self, row: Row, fields: Mapping[str, Raw]) -> Row:
        if not self._templates:
            return row
        toolkits = None
        if any(isinstance(each, _Template) for each in self._toolkits):
            toolkits = tuple(
                toolkit
                for each in self._toolkits
                for toolkit in (
                    [each] if isinstance(each, str) else self._fill(each, fields, self._folder)
                )
            )
        return replace(
            row,
            image=self._fill_one(self._image, fields, _image),
            workspace=self._fill_one(self._workspace, fields, self._folder),
            toolkits=toolkits,
            snapshot=self._fill_one(self._snapshot, fields, self._new_snapshot),
        )

    def _read(self, key: str, parse: Callable[[object], str]) -> str | _Template | None:
        return self._settings.get(key, lambda value: self._part(key, value, parse))

    def _part(self, key: str, value: object, parse: Callable[[object], str]) -> str | _Template:
        if takes_column(value):
            return _Template(self._settings.last(key), values.name(value))
        return parse(value)

    def _folder(self, text: str) -> str:
        if text not in self._found:
            self._found[text] = name_or_folder(text, self._beside)
        return self._found[text]

    def _new_snapshot(self, text: str) -> str:
        if text in self._snapshots:
            raise InvalidRequest(f"an earlier row has the name {text!r} too")
        self._snapshots.add(text)
        return _name(text)

    def _fill_one(
        self, part: str | _Template | None, fields: Mapping[str, Raw], parse: Callable[[str], str]
    ) -> str | None:
        filled = self._fill(part, fields, parse) if isinstance(part, _Template) else []
        return filled[0] if filled else None

    def _fill(
        self, template: _Template, fields: Mapping[str, Raw], parse: Callable[[str], str]
    ) -> list[str]:
        """A column that stands alone may be empty, but for an image's, or a list of toolkits."""
        key, alone = template.setting.key, COLUMN.fullmatch(template.text)
        try:
            if alone and key == "toolkit" and bytes(fields[alone[1]]).startswith(b"["):
                items = msgspec.json.decode(fields[alone[1]], type=list[Raw])
                return [parse(_filled_cell(alone[1], item)) for item in items]
            if alone and key != "image" and not _cell(alone[1], fields[alone[1]]):
                if key not in self._warned:
                    self._warned.add(key)
                    self._warn(f"rows whose {alone[1]!r} is empty get no {key} from it")
                return []
            return [parse(COLUMN.sub(lambda at: _filled_cell(at[1], fields[at[1]]), template.text))]
        except InvalidRequest as error:
            raise InvalidRequest(f"--{key} {template.text}: {error}") from None


def _cell(column: str, field: Raw) -> str:
    """A number stays as it is written, so that 3.10 is not 3.1."""
    data = bytes(field).strip()
    if data.startswith((b"{", b"[")) or data in (b"true", b"false"):
        raise InvalidRequest(f"the column {column!r} holds neither text nor a number")
    if data.startswith(b'"'):
        return msgspec.json.decode(data, type=str).strip()
    return "" if data == b"null" else data.decode()


def _filled_cell(column: str, field: Raw) -> str:
    if not (text := _cell(column, field)):
        raise InvalidRequest(f"the column {column!r} is empty")
    return text
