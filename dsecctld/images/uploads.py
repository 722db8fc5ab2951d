"""Takes the archives that clients send. Only who sent one may build from it, in that project."""

import time
from collections.abc import Collection
from functools import partial

from sqlalchemy import Connection, select

from dsec.api import UNNAMED_KEPT_S, Nothing, UploadInfo, UploadQuery, UploadRef
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.bulk import upsert
from dsec.dsecctld.db.database import chunks
from dsec.dsecctld.db.tables import uploads
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.images.catalog import Hold
from dsec.dsecctld.images.names import space_of
from dsec.dsecctld.images.spaces import Space
from dsec.dsecctld.images.storage import Storage, check_room
from dsec.errors import LimitExceeded, NotFound
from dsec.serving import Body
from dsec.store.threads import off_loop
from dsec.store.uploads import Upload, upload_key
from dsec.units import MIB, format_size

# So much is gathered for each trip to a thread.
_WRITE_BYTES = MIB
# A write may wait for gigabytes before it to reach the disk.
_WRITE_TIMEOUT_S = 600

_SET_UPLOAD = upsert(
    uploads, "user_name project digest size_bytes fresh_until", updated="fresh_until"
)


def find_uploads(connection: Connection, space: Space, digests: Collection[str]) -> dict[str, bool]:
    """Those that the user has sent there, and whether each is kept for its own sake."""
    query = select(uploads.c.digest, uploads.c.fresh_until)
    query = query.filter_by(user_name=space.user, project=space.project)
    return {
        digest: fresh_until is not None
        for chunk in chunks(digests)
        for digest, fresh_until in connection.execute(query.where(uploads.c.digest.in_(chunk)))
    }


def no_such_upload(digest: str) -> NotFound:
    return NotFound(f"you have no upload {digest[:80]}, or dimage gc has deleted it; send it again")


async def show_upload(ctl: Controller, caller: Caller, request: UploadQuery) -> UploadInfo:
    digest = request.digest
    stored = await off_loop(partial(ctl.store.stat, upload_key(digest)))
    async with ctl.catalog.lock:
        space = space_of(ctl, caller, request.project)
        # gc forgets an upload before it deletes it.
        sent = await ctl.database.read(lambda c: find_uploads(c, space, [digest]), brief=True)
        present = bool(sent and stored)
        if present:
            await _keep_fresh(ctl, space, digest, request.size_bytes)
    if not present:
        await check_room(ctl, space.project, "an upload", request.size_bytes)
    return UploadInfo(present=present, limit_bytes=ctl.config.limits.upload_bytes)


async def upload(ctl: Controller, caller: Caller, request: UploadRef, body: Body) -> Nothing:
    if body.size_bytes > ctl.config.limits.upload_bytes:
        raise LimitExceeded(
            f"the archive has {body.size_bytes:,} bytes, and the limit is"
            f" {format_size(ctl.config.limits.upload_bytes)} (limits.upload_bytes)"
        )
    project = space_of(ctl, caller, request.project).project
    hold = Hold(upload=request.digest, project=project)
    with ctl.catalog.holding(hold):
        if Storage(ctl).quotas(project):
            async with ctl.catalog.lock:  # Or two at once could both take the last room.
                await check_room(ctl, project, "an upload", body.size_bytes)
                hold.size_bytes = body.size_bytes
        await _receive(ctl, request.digest, body)
        async with ctl.catalog.lock:
            await _keep_fresh(ctl, space_of(ctl, caller, project), request.digest, body.size_bytes)
    return Nothing()


async def _receive(ctl: Controller, digest: str, body: Body) -> None:
    draft = await off_loop(partial(Upload, ctl.store, digest))
    try:
        pending = bytearray()
        async for piece in body.pieces:
            pending += piece
            if len(pending) >= _WRITE_BYTES:
                await off_loop(partial(draft.write, bytes(pending)), _WRITE_TIMEOUT_S)
                pending.clear()
        await off_loop(partial(draft.write, bytes(pending)), _WRITE_TIMEOUT_S)
        await off_loop(draft.commit, _WRITE_TIMEOUT_S)
    finally:
        await off_loop(draft.close)


async def _keep_fresh(ctl: Controller, space: Space, digest: str, size_bytes: int) -> None:
    """A row that is there keeps the size that was measured."""
    row = {
        "user_name": space.user,
        "project": space.project,
        "digest": digest,
        "size_bytes": size_bytes,
        "fresh_until": time.time() + UNNAMED_KEPT_S,
    }
    await ctl.database.write(lambda connection: connection.execute(_SET_UPLOAD, row))
