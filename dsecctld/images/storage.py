"""What projects hold in the store, and whether more fits their quotas."""

import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from msgspec import msgpack
from sqlalchemy import ColumnElement, Connection, Table, func, select

from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.changes import Values, set_names
from dsec.dsecctld.db.tables import names, uploads
from dsec.dsecctld.projects.tree import is_within, lineage
from dsec.errors import LimitExceeded, NotFound, StorageFailed
from dsec.spec import Stack
from dsec.store.sharing import outline
from dsec.units import format_size

_decode_stack = msgpack.Decoder(Stack).decode


def layer_bytes(ctl: Controller, layer: str) -> int:
    """It blocks. A layer that can't be read counts as empty, so that its name is still listed."""
    try:
        return outline(ctl.store, layer).size_bytes
    except (NotFound, StorageFailed):
        return 0


@dataclass(slots=True)
class _Held:
    # How often names have each.
    layers: Counter[str] = field(default_factory=Counter)
    total_bytes: int = 0


class Storage:
    """Make one on the event loop, and use it within one transaction. Its methods block.

    A project with no quota at or above it costs nothing here. Any other has its names read once.
    """

    def __init__(self, ctl: Controller) -> None:
        self._ctl = ctl
        self._arriving = [(h.project, h.size_bytes) for h in ctl.catalog.holds if h.size_bytes]
        self._held: dict[str, _Held] = {}

    def quotas(self, project: str) -> dict[str, int]:
        above = self._ctl.projects.upwards(project)
        return {p.name: p.quota["storage_bytes"] for p in above if "storage_bytes" in p.quota}

    def used_bytes(self, connection: Connection, projects: Collection[str]) -> dict[str, int]:
        self._load(connection, projects)
        return {project: self._held[project].total_bytes for project in projects}

    def refusal(
        self, connection: Connection, project: str, what: str, size_bytes: int | None
    ) -> LimitExceeded | None:
        """With no size, only a project that is full refuses."""
        quotas = self.quotas(project)
        self._load(connection, quotas)
        for top, limit in quotas.items():
            if error := self._past(top, limit, what, size_bytes):
                return error
        return None

    def give(self, connection: Connection, row: Values) -> LimitExceeded | None:
        """Sets the name, unless that adds to a project and takes it past its quota."""
        if quotas := self.quotas(row["project"]):
            self._load(connection, quotas)
            key = {column: row[column] for column in ("name", "project", "owner")}
            before = connection.scalar(select(names.c.stack).filter_by(**key))
            change = Counter(_decode_stack(row["stack"]).layers)
            change.subtract(_decode_stack(before).layers if before else ())
            for top, limit in quotas.items():
                growth = self._growth(self._held[top], change)
                if growth > 0 and (error := self._past(top, limit, repr(row["name"]), growth)):
                    return error
            for top in quotas:
                self._add(self._held[top], change)
        set_names(connection, [row])
        return None

    def _past(
        self, top: str, limit: int, what: str, size_bytes: int | None
    ) -> LimitExceeded | None:
        used = self._held[top].total_bytes
        if used + (1 if size_bytes is None else size_bytes) <= limit:
            return None
        size = "" if size_bytes is None else f" of {format_size(size_bytes)}"
        return LimitExceeded(
            f"there is no room for {what}{size}: the project {top} holds {format_size(used)}, and"
            f" its storage quota is {format_size(limit)}; remove names, or have the quota raised"
        )

    def _growth(self, held: _Held, change: Counter[str]) -> int:
        return sum(
            layer_bytes(self._ctl, layer) * (bool(had + count) - bool(had))
            for layer, count in change.items()
            if not (had := held.layers[layer]) or not had + count
        )

    def _add(self, held: _Held, change: Counter[str]) -> None:
        held.total_bytes += self._growth(held, change)
        held.layers.update(change)

    def _load(self, connection: Connection, projects: Iterable[str]) -> None:
        new, now = {name: _Held() for name in projects if name not in self._held}, time.time()

        def holders(project: str) -> list[_Held]:
            return [new[name] for name in lineage(project) if name in new]

        for top in [name for name in new if len(holders(name)) == 1]:
            current = names.c.expires_at.is_(None) | (names.c.expires_at > now)
            named = select(names.c.project, names.c.stack).where(_within(names, top), current)
            for project, stack in connection.execute(named):
                layers = Counter(_decode_stack(stack).layers)
                for held in holders(project):
                    self._add(held, layers)
            sent = (
                select(uploads.c.project, func.sum(uploads.c.size_bytes))
                .where(_within(uploads, top), uploads.c.fresh_until > now)
                .group_by(uploads.c.project)
            )
            arriving = [each for each in self._arriving if is_within(each[0], top)]
            for project, size_bytes in (*connection.execute(sent), *arriving):
                for held in holders(project):
                    held.total_bytes += size_bytes
        self._held |= new


def _within(table: Table, top: str) -> ColumnElement[bool]:
    return (table.c.project == top) | table.c.project.startswith(f"{top}/", autoescape=True)


async def check_room(
    ctl: Controller, project: str, what: str, size_bytes: int | None = None
) -> None:
    storage = Storage(ctl)
    if storage.quotas(project) and (
        error := await ctl.database.read(lambda c: storage.refusal(c, project, what, size_bytes))
    ):
        raise error
