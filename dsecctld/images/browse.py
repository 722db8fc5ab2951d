"""Lists, shows and removes names, for `dimage` and `dsnap`."""

from datetime import UTC, datetime

from msgspec import msgpack
from msgspec.structs import asdict, replace
from sqlalchemy import Connection, select, tuple_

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
from dsec.dsecctld.images.names import find_name, plain, space_of
from dsec.dsecctld.images.spaces import Space, usable
from dsec.dsecctld.images.storage import layer_bytes
from dsec.errors import InvalidRequest, LimitExceeded, NotFound, PermissionDenied
from dsec.spec import Stack
from dsec.stacks import Dropped
from dsec.store.keys import digest_of
from dsec.store.sharing import room
from dsec.store.threads import off_loop

PAGE_NAMES = 500
# Of one removal, during which no image can be looked up.
_MAX_REMOVED = 10_000
# The first listing after a start reads many descriptors.
_READ_TIMEOUT_S = 300

_encode = msgpack.Encoder(order="deterministic").encode


async def list_images(ctl: Controller, caller: Caller, query: ImageQuery) -> ImagePage:
    space = space_of(ctl, caller, query.project)
    # None of the three has a line break.
    key, start = names.c["name", "project", "owner"], [*query.cursor.split("\n"), "", ""][:3]
    statement = (
        names.select()
        .where(usable(names), names.c.expires_at.is_(None), tuple_(*key) >= tuple(start))
        .order_by(*key)
        .limit(PAGE_NAMES + 1)
    )
    if query.snapshots is not None:
        statement = statement.where(
            names.c.task.is_not(None) if query.snapshots else names.c.task.is_(None)
        )
    await ctl.journal.settle()
    rows = await ctl.database.read(
        lambda connection: connection.execute(statement, space.key).all()
    )
    return ImagePage(
        images=await off_loop(lambda: [_info(ctl, r) for r in rows[:PAGE_NAMES]], _READ_TIMEOUT_S),
        cursor="\n".join(rows[-1]._mapping[c] for c in key) if len(rows) > PAGE_NAMES else "",
    )


async def show_image(ctl: Controller, caller: Caller, request: ImageRef) -> ImageDetail:
    space = space_of(ctl, caller, request.project)
    row = await ctl.database.read(lambda c: find_name(c, space, request.name))
    stack = msgpack.decode(row.stack, type=Stack)
    # Only names that the caller can list, or the figure would tell what others have.
    query = select(names.c.stack).where(
        usable(names),
        names.c.expires_at.is_(None),
        tuple_(*names.c["name", "project", "owner"]) != (row.name, row.project, row.owner),
    )
    stacks = await ctl.database.read(lambda connection: connection.scalars(query, space.key).all())

    def describe() -> ImageDetail:
        others = {layer for each in stacks for layer in msgpack.decode(each, type=Stack).stored}
        return ImageDetail(
            **asdict(_info(ctl, row)),
            layers=[LayerInfo(digest=d, size_bytes=layer_bytes(ctl, d)) for d in stack.layers],
            **room(ctl.store, stack.stored, others)._asdict(),
            on_host=stack.on_host,
            env=stack.env,
            workdir=stack.workdir,
            run_as=stack.user,
            dropped=msgpack.decode(row.dropped, type=Dropped) if row.dropped else Dropped(),
        )

    return await off_loop(describe, _READ_TIMEOUT_S)


def _info(ctl: Controller, row: AnyRow) -> ImageInfo:
    stack = msgpack.decode(row.stack, type=Stack)
    return ImageInfo(
        name=row.name,
        kind=row.kind,
        project=row.project,
        user=row.user_name,
        public=Space.of_row(row).public,
        shared_from=row.shared_from,
        task=row.task,
        source=row.source,
        digest=digest_of(_encode(replace(stack, image=""))),
        layer_count=len(stack.layers),
        size_bytes=sum(layer_bytes(ctl, layer) for layer in set(stack.stored)),
        created_at=datetime.fromtimestamp(row.created_at, UTC),
    )


async def remove(ctl: Controller, caller: Caller, request: Removal, receipt: Receipt) -> Nothing:
    if len(request.names) > _MAX_REMOVED:
        raise LimitExceeded(f"one request removes {_MAX_REMOVED:,} names at most")
    space = space_of(ctl, caller, request.project)

    def remove_one(connection: Connection, name: str) -> None:
        # An import under way would bring the name back.
        own = (imports.c.owner == space.key["owner"]) | (imports.c.user_name == space.user)
        coming = imports.delete().filter_by(name=name, project=space.project).where(own)
        was_coming = not request.only_snapshots and connection.execute(coming).rowcount
        try:
            row = find_name(connection, space, name)
        except NotFound:
            if was_coming:
                return
            raise
        found = Space.of_row(row)
        if found.public and not (caller.principal.is_admin and space.project == found.project):
            if was_coming:
                return
            raise PermissionDenied(
                f"{name!r} is shared with everyone; an admin can remove it, with -A {found.project}"
            )
        if request.only_snapshots and row.task is None:
            raise InvalidRequest(f"{name!r} is not a snapshot; remove it with dimage rm")
        connection.execute(names.delete().filter_by(name=name, **found.key))

    def write(connection: Connection) -> None:
        for name in dict.fromkeys(map(plain, request.names)):
            remove_one(connection, name)
        Changes(receipts=receipt(Nothing())).write(connection)

    async with ctl.catalog.lock:
        await ctl.database.write(write)
    return Nothing()
