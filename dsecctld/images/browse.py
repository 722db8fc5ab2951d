"""Lists, shows and removes names, for `dimage` and `dsnap`."""

import asyncio
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from msgspec import msgpack
from msgspec.structs import asdict, replace
from sqlalchemy import Connection

from dsec.api import (
    ImageDetail,
    ImageInfo,
    ImagePage,
    ImageQuery,
    ImageRef,
    LayerInfo,
    Nothing,
    Removal,
)
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.changes import Changes
from dsec.dsecctld.db.database import AnyRow
from dsec.dsecctld.db.tables import imports, names
from dsec.dsecctld.idempotency import Receipt
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.images.names import find_name, plain
from dsec.errors import InvalidRequest, LimitExceeded, NotFound, PermissionDenied, StorageFailed
from dsec.spec import Stack
from dsec.stacks import Dropped
from dsec.store.folder import FolderStore
from dsec.store.keys import digest_of
from dsec.store.layers import LayerStore

PAGE_NAMES = 500
# Of one removal, during which no image can be looked up.
_MAX_REMOVED = 10_000

_encode = msgpack.Encoder(order="deterministic").encode


@lru_cache(maxsize=100_000)
def _size_bytes(store: Path, layer: str) -> int:
    return LayerStore(FolderStore(store)).describe(layer).size_bytes


def layer_bytes(ctl: Controller, layer: str) -> int:
    """It blocks. A layer that can't be read counts as empty, so that its name is still listed."""
    try:
        return _size_bytes(ctl.home.store, layer)
    except (NotFound, StorageFailed):
        return 0


async def list_images(ctl: Controller, caller: Caller, query: ImageQuery) -> ImagePage:
    # A user's name has no line break, and neither has an image's.
    name, _, user = query.cursor.partition("\n")
    statement = (
        names.select()
        .where((names.c.user_name == caller.principal.user) | names.c.shared)
        .where(names.c.expires_at.is_(None), names.c.name >= name)
        .where((names.c.name > name) | (names.c.user_name >= user))
        .order_by(names.c.name, names.c.user_name)
        .limit(PAGE_NAMES + 1)
    )
    if query.snapshots is not None:
        statement = statement.where(
            names.c.task.is_not(None) if query.snapshots else names.c.task.is_(None)
        )
    await ctl.journal.settle()
    rows = await ctl.database.read(lambda connection: connection.execute(statement).all())
    return ImagePage(
        images=await asyncio.to_thread(lambda: [_info(ctl, row) for row in rows[:PAGE_NAMES]]),
        cursor=f"{rows[-1].name}\n{rows[-1].user_name}" if len(rows) > PAGE_NAMES else "",
    )


async def show_image(ctl: Controller, caller: Caller, request: ImageRef) -> ImageDetail:
    row = await ctl.database.read(lambda c: find_name(c, caller.principal.user, request.name))
    stack = msgpack.decode(row.stack, type=Stack)

    def describe() -> ImageDetail:
        return ImageDetail(
            **asdict(_info(ctl, row)),
            layers=[LayerInfo(digest=d, size_bytes=layer_bytes(ctl, d)) for d in stack.layers],
            stored_bytes=LayerStore(FolderStore(ctl.home.store)).sizes(stack.layers).stored_bytes,
            on_host=stack.on_host,
            env=stack.env,
            workdir=stack.workdir,
            run_as=stack.user,
            dropped=msgpack.decode(row.dropped, type=Dropped) if row.dropped else Dropped(),
        )

    return await asyncio.to_thread(describe)


def _info(ctl: Controller, row: AnyRow) -> ImageInfo:
    stack = msgpack.decode(row.stack, type=Stack)
    return ImageInfo(
        name=row.name,
        kind=row.kind,
        user=row.user_name,
        shared=row.shared,
        task=row.task,
        source=row.source,
        digest=digest_of(_encode(replace(stack, image=""))),
        layer_count=len(stack.layers),
        size_bytes=sum(layer_bytes(ctl, layer) for layer in set(stack.layers)),
        created_at=datetime.fromtimestamp(row.created_at, UTC),
    )


async def remove(ctl: Controller, caller: Caller, request: Removal, receipt: Receipt) -> Nothing:
    if len(request.names) > _MAX_REMOVED:
        raise LimitExceeded(f"one request removes {_MAX_REMOVED:,} names at most")
    principal = caller.principal

    def remove_one(connection: Connection, name: str) -> None:
        # An import under way would bring the name back.
        coming = imports.delete().filter_by(user_name=principal.user, name=name)
        was_coming = not request.only_snapshots and connection.execute(coming).rowcount
        try:
            row = find_name(connection, principal.user, name)
        except NotFound:
            if was_coming:
                return
            raise
        if row.user_name != principal.user and was_coming:
            return
        if not principal.may_touch(row.user_name):
            raise PermissionDenied(f"{name!r} is shared by {row.user_name}; ask an admin")
        if request.only_snapshots and row.task is None:
            raise InvalidRequest(f"{name!r} is not a snapshot; remove it with dimage rm")
        connection.execute(names.delete().filter_by(user_name=row.user_name, name=name))

    def write(connection: Connection) -> None:
        for name in dict.fromkeys(map(plain, request.names)):
            remove_one(connection, name)
        Changes(receipts=receipt(Nothing())).write(connection)

    async with ctl.catalog.lock:
        await ctl.database.write(write)
    return Nothing()
