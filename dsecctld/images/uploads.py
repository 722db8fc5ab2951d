"""Takes the archives that clients send. Only a user who has sent one may build from it."""

import time
from collections.abc import Collection
from functools import partial

from sqlalchemy import Connection, select

from dsec.api import UNNAMED_KEPT_S, Nothing, UploadInfo, UploadRef
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.changes import upsert
from dsec.dsecctld.db.database import chunks
from dsec.dsecctld.db.tables import uploads
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.images.catalog import Hold
from dsec.errors import LimitExceeded, NotFound
from dsec.serving import Body
from dsec.store.threads import off_loop
from dsec.store.uploads import Upload, upload_key
from dsec.units import MIB, format_size

# So much is gathered for each trip to a thread.
_WRITE_BYTES = MIB
# A write may wait for gigabytes before it to reach the disk.
_WRITE_TIMEOUT_S = 600

_SET_UPLOAD = upsert(uploads, "user_name digest fresh_until", updated="fresh_until")


def find_uploads(connection: Connection, user: str, digests: Collection[str]) -> dict[str, bool]:
    """Those that the user has sent, and whether each is kept for its own sake."""
    query = select(uploads.c.digest, uploads.c.fresh_until).where(uploads.c.user_name == user)
    return {
        digest: fresh_until is not None
        for chunk in chunks(digests)
        for digest, fresh_until in connection.execute(query.where(uploads.c.digest.in_(chunk)))
    }


def no_such_upload(digest: str) -> NotFound:
    return NotFound(f"you have no upload {digest[:80]}, or dimage gc has deleted it; send it again")


async def show_upload(ctl: Controller, caller: Caller, request: UploadRef) -> UploadInfo:
    user, digest = caller.principal.user, request.digest
    stored = await off_loop(partial(ctl.store.stat, upload_key(digest)))
    async with ctl.catalog.lock:
        # gc forgets an upload before it deletes it.
        sent = await ctl.database.read(lambda c: find_uploads(c, user, [digest]), brief=True)
        present = bool(sent and stored)
        if present:
            await _keep_fresh(ctl, user, digest)
    return UploadInfo(present=present, limit_bytes=ctl.config.limits.upload_bytes)


async def upload(ctl: Controller, caller: Caller, request: UploadRef, body: Body) -> Nothing:
    if body.size_bytes > ctl.config.limits.upload_bytes:
        raise LimitExceeded(
            f"the archive has {body.size_bytes:,} bytes, and the limit is"
            f" {format_size(ctl.config.limits.upload_bytes)} (limits.upload_bytes)"
        )
    with ctl.catalog.holding(Hold(upload=request.digest)):
        draft = await off_loop(partial(Upload, ctl.store, request.digest))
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
        async with ctl.catalog.lock:
            await _keep_fresh(ctl, caller.principal.user, request.digest)
    return Nothing()


async def _keep_fresh(ctl: Controller, user: str, digest: str) -> None:
    row = {"user_name": user, "digest": digest, "fresh_until": time.time() + UNNAMED_KEPT_S}
    await ctl.database.write(lambda connection: connection.execute(_SET_UPLOAD, row))
