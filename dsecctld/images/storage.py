"""What projects hold in the store, and whether more fits their quotas.

Only the store knows a layer's size, and no transaction may wait for the store. So one that meets a
layer for the first time is rolled back, and `measuring` runs it again once the size is known.
"""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from msgspec import msgpack
from sqlalchemy import BigInteger, ColumnElement, Connection, Table, func, select

from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.changes import set_names
from dsec.dsecctld.db.database import Values
from dsec.dsecctld.db.tables import names, uploads
from dsec.dsecctld.projects.tree import is_within, lineage
from dsec.errors import LimitExceeded
from dsec.spec import Stack
from dsec.store.layers import batches
from dsec.store.sharing import outline
from dsec.store.threads import in_threads, off_loop
from dsec.units import format_size

# For so many layers. It is short, since a request may hold the catalog's lock meanwhile.
_MEASURED_AT_ONCE, _PATIENCE_S = 64, 5

T = TypeVar("T")
_decode_stack = msgpack.Decoder(Stack).decode


def layer_bytes(ctl: Controller, layer: str) -> int:
    """It blocks. A layer that can't be read counts as empty, so that its name is still listed."""
    return outline(ctl.store, layer).size_bytes


class _Unmeasured(Exception):
    def __init__(self, layers: set[str]) -> None:
        self.layers = layers


async def measuring(ctl: Controller, work: Callable[[], Awaitable[T]]) -> T:
    """For work with a `Storage`, which it makes anew each time. It may raise `Unavailable`."""
    sizes, unreadable = ctl.catalog.layer_sizes, set[str]()
    try:
        while True:
            try:
                return await work()
            except _Unmeasured as lacking:
                layers = lacking.layers
            for batch in batches(layers, _MEASURED_AT_ONCE):
                sizes |= await off_loop(partial(_measure, ctl, batch), _PATIENCE_S)
                unreadable.update(layer for layer in batch if not sizes[layer])
    finally:
        for layer in unreadable:  # It may be mended.
            sizes.pop(layer, None)


def _measure(ctl: Controller, layers: Collection[str]) -> dict[str, int]:
    found = in_threads(partial(layer_bytes, ctl), layers, ctl.store.concurrency)
    return dict(zip(layers, found, strict=True))


@dataclass(slots=True)
class _Held:
    # How often names have each.
    layers: Counter[str] = field(default_factory=Counter)
    total_bytes: int = 0


class Storage:
    """Make one on the event loop, and use it within one transaction, under `measuring`.

    A project with no quota at or above it costs nothing here. Any other has its names read once.
    """

    def __init__(self, ctl: Controller, coming: Iterable[Stack | None] = ()) -> None:
        """If many stacks are `coming` to be named, they are measured together."""
        self._ctl = ctl
        self._known = ctl.catalog.layer_sizes
        self._coming = {layer for stack in coming if stack for layer in stack.stored}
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
            change = Counter(_decode_stack(row["stack"]).stored)
            change.subtract(_decode_stack(before).stored if before else ())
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

    def _sizes(self, layers: Iterable[str]) -> dict[str, int]:
        found = {layer: self._known.get(layer, -1) for layer in layers}
        if lacking := {layer for layer, size_bytes in found.items() if size_bytes < 0}:
            raise _Unmeasured(lacking | self._coming)
        return found

    def _growth(self, held: _Held, change: Counter[str]) -> int:
        return sum(
            size_bytes * (bool(held.layers[layer] + change[layer]) - bool(held.layers[layer]))
            for layer, size_bytes in self._sizes(change).items()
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
                layers = _decode_stack(stack).stored
                for held in holders(project):
                    held.layers.update(layers)
            sent = (
                select(uploads.c.project, func.sum(uploads.c.size_bytes).cast(BigInteger))
                .where(_within(uploads, top), uploads.c.fresh_until > now)
                .group_by(uploads.c.project)
            )
            arriving = [each for each in self._arriving if is_within(each[0], top)]
            for project, size_bytes in (*connection.execute(sent), *arriving):
                for held in holders(project):
                    held.total_bytes += size_bytes
        sizes = self._sizes(layer for held in new.values() for layer in held.layers)
        for held in new.values():
            held.total_bytes += sum(sizes[layer] for layer in held.layers)
        self._held |= new


def _within(table: Table, top: str) -> ColumnElement[bool]:
    return (table.c.project == top) | table.c.project.startswith(f"{top}/", autoescape=True)


async def check_room(
    ctl: Controller, project: str, what: str, size_bytes: int | None = None
) -> None:
    async def check() -> None:
        storage = Storage(ctl)
        refusal = partial(storage.refusal, project=project, what=what, size_bytes=size_bytes)
        if storage.quotas(project) and (error := await ctl.database.read(refusal)):
            raise error

    await measuring(ctl, check)


async def stored_bytes(ctl: Controller, projects: Collection[str]) -> dict[str, int]:
    return await measuring(
        ctl, lambda: ctl.database.read(partial(Storage(ctl).used_bytes, projects=projects))
    )
