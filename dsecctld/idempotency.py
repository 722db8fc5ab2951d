"""Makes a request act once, however often it is sent.

The reply is stored as a receipt, in the same transaction as the request's effect. A repeat gets
that reply; one that arrives while the first is under way waits for it.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, bindparam, select

from dsec.api import MAX_KEY_CHARACTERS, Creation, Import, Scheduling, Submission
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.database import Values, chunks
from dsec.dsecctld.db.tables import receipts
from dsec.dsecctld.identity import Caller
from dsec.errors import Conflict, InvalidRequest, StorageFailed

Request = TypeVar("Request", bound=Struct)
Reply = TypeVar("Reply")
# Gives the rows to commit for a reply: one, or none if the request had no key.
Receipt = Callable[[object], list[Values]]

_FIND = select(receipts.c.request_sha256, receipts.c.reply).where(
    receipts.c.user_name == bindparam("user_name"), receipts.c.key == bindparam("key")
)
_encode = msgspec.json.Encoder(order="deterministic").encode


def no_receipt(reply: object) -> list[Values]:
    """For a request without a key, and for the controller's own."""
    return []


def once(
    act: Callable[[Controller, Caller, Request, Receipt], Awaitable[Reply]], reply: type[Reply]
) -> Callable[[Controller, Caller, Request], Awaitable[Reply]]:
    async def handle(ctl: Controller, caller: Caller, request: Request) -> Reply:
        user, key = caller.principal.user, caller.idempotency_key
        if not key:
            return await act(ctl, caller, request, no_receipt)
        if len(key) > MAX_KEY_CHARACTERS or not (key.isascii() and key.isprintable()):
            raise InvalidRequest(
                f"an idempotency key is printable ASCII, {MAX_KEY_CHARACTERS} characters at most"
            )
        while first := ctl.requests.get((user, key)):
            await first.wait()
        ctl.requests[user, key] = asyncio.Event()
        try:
            return await replay_or_act(ctl, caller, request, {"user_name": user, "key": key})
        finally:
            ctl.requests.pop((user, key)).set()

    async def replay_or_act(
        ctl: Controller, caller: Caller, request: Request, key: Values
    ) -> Reply:
        def look_up(connection: Connection) -> tuple[str, Reply | None]:
            digest = _sha256(request)
            found = connection.execute(_FIND, key).first()
            if found and found.request_sha256 != digest:
                raise Conflict("this idempotency key was used for another request")
            return digest, msgspec.msgpack.decode(found.reply, type=reply) if found else None

        # Noted first: a receipt that waits in a failed batch may be committed during the look-up.
        failure = ctl.journal.failure
        digest, earlier = await ctl.database.read(look_up, brief=caller.is_brief)
        if earlier is not None:
            return earlier
        if failure:
            raise StorageFailed(f"{failure}; nothing was changed")

        def receipt(answer: object) -> list[Values]:
            return [{**key, "request_sha256": digest, "reply": msgspec.msgpack.encode(answer)}]

        return await act(ctl, caller, request, receipt)

    return handle


def _sha256(request: Struct) -> str:
    digest = hashlib.sha256(type(request).__name__.encode())
    if isinstance(request, Scheduling):
        digest.update(_encode((request.cron, request.time_zone)))
        request = request.submission
    if isinstance(request, Submission):  # In pieces, or its rows would be in memory twice.
        for rows in chunks(request.rows):
            digest.update(_encode(rows))
        request = replace(request, rows=[])
    if isinstance(request, Submission | Creation | Import):  # A hash could give away a password.
        request = replace(request, credentials={})
    digest.update(_encode(request))
    return digest.hexdigest()
