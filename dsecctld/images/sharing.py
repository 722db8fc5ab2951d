"""Gives a project a name for what a name of another project stands for now."""

import time
from functools import partial

from sqlalchemy import Connection

from dsec.api import Nothing, Sharing
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.changes import Changes
from dsec.dsecctld.idempotency import Receipt
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.images.names import find_name, space_of, vet_name
from dsec.dsecctld.images.storage import Storage, measuring
from dsec.errors import InvalidRequest


async def share(ctl: Controller, caller: Caller, request: Sharing, receipt: Receipt) -> Nothing:
    """The caller must be in both, or anyone could choose what another project's jobs run."""
    name = vet_name(request.new_name or request.name)
    async with ctl.catalog.lock:
        source, target = space_of(ctl, caller, request.project), space_of(ctl, caller, request.to)
        if source == target:
            raise InvalidRequest(
                f"this shares from {source.project} to itself; say with -A where the name is"
            )

        def write(storage: Storage, connection: Connection) -> None:
            original = find_name(connection, source, request.name)
            row = original._asdict() | target.key
            row |= {"name": name, "user_name": target.user, "created_at": time.time()}
            row |= {"shared_from": source.project, "by_itself": False, "expires_at": None}
            # The paths that were left out are no part of what is shared.
            if refusal := storage.give(connection, row | {"dropped": None}):
                raise refusal
            Changes(receipts=receipt(Nothing())).write(connection)

        await measuring(ctl, lambda: ctl.database.write(partial(write, Storage(ctl))))
    return Nothing()
