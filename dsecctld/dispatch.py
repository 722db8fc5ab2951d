"""Sends a node its orders, adding the job definitions and manifest rows that stay on disk."""

import asyncio
from collections import defaultdict
from functools import partial

from aiohttp import web
from msgspec import msgpack
from msgspec.structs import replace
from sqlalchemy import Connection, bindparam, select

from dsec import link
from dsec.config import Limits
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.tables import definitions, jobs, manifest_rows
from dsec.dsecctld.peers import Outbox
from dsec.spec import Account, JobSpec, Stack
from dsec.units import MIB

# A frame ends with the order that takes it past one of these.
_FRAME_ROW_BYTES = 4 * MIB
_FRAME_ORDERS = 1000
_FRAME_DEFINITIONS = 8

_DEFINITION = (
    select(
        jobs.c.user_name,
        jobs.c.project,
        definitions.c.account,
        definitions.c.stack,
        definitions.c.spec,
    )
    .join(definitions)
    .where(jobs.c.id == bindparam("job"))
)
_ROWS = select(manifest_rows.c.task_index, manifest_rows.c.data).where(
    manifest_rows.c.job_id == bindparam("job"),
    manifest_rows.c.task_index.in_(bindparam("indices", expanding=True)),
)


class _Frame:
    """The next orders from an outbox, and what has to be read for them."""

    def __init__(self, outbox: Outbox) -> None:
        self.orders: list[link.Order] = []
        # The job to define before the order at each position.
        self.define: dict[int, int] = {}
        # The indices whose rows are needed, by job.
        self.rows: dict[int, list[int]] = defaultdict(list)
        size_bytes = 0
        while (
            outbox.orders
            and size_bytes < _FRAME_ROW_BYTES
            and len(self.orders) < _FRAME_ORDERS
            and len(self.define) < _FRAME_DEFINITIONS
        ):
            order, row_bytes = outbox.orders.popleft()
            if isinstance(order, link.Start):
                job_id, index, _ = order.attempt
                if job_id not in outbox.defined:
                    outbox.defined.add(job_id)
                    self.define[len(self.orders)] = job_id
                if row_bytes:
                    self.rows[job_id].append(index)
                    size_bytes += row_bytes
            elif isinstance(order, link.UndefineJob):
                if order.job_id not in outbox.defined:
                    continue
                outbox.defined.remove(order.job_id)
            self.orders.append(order)

    def completed(self, limits: Limits, connection: Connection) -> list[link.Order]:
        rows = {
            (job_id, index): data
            for job_id, indices in self.rows.items()
            for index, data in connection.execute(_ROWS, {"job": job_id, "indices": indices})
        }
        orders: list[link.Order] = []
        for position, order in enumerate(self.orders):
            if position in self.define:
                orders.append(_definition(connection, self.define[position], limits))
            if isinstance(order, link.Start) and order.attempt.job_id in self.rows:
                order = replace(order, row=rows[order.attempt[:2]])
            orders.append(order)
        return orders


async def dispatch(ctl: Controller, outbox: Outbox, socket: web.WebSocketResponse) -> None:
    while True:
        await outbox.has_orders.wait()
        frame = _Frame(outbox)
        if not outbox.orders:
            outbox.has_orders.clear()
        orders = frame.orders
        if frame.define or frame.rows:
            orders = await ctl.database.read_for_node(partial(frame.completed, ctl.config.limits))
        if orders:
            await send(ctl, socket, orders)


async def send(ctl: Controller, socket: web.WebSocketResponse, orders: list[link.Order]) -> None:
    # A node that talks but does not listen must not make its outbox grow for ever.
    async with asyncio.timeout(ctl.config.controller.node_timeout_s):
        await socket.send_bytes(msgpack.encode(link.Orders(epoch=ctl.epoch, orders=orders)))


def _definition(connection: Connection, job_id: int, limits: Limits) -> link.DefineJob:
    row = connection.execute(_DEFINITION, {"job": job_id}).one()
    return link.DefineJob(
        job_id=job_id,
        user=row.user_name,
        project=row.project,
        account=msgpack.decode(row.account, type=Account | None),
        spec=msgpack.decode(row.spec, type=JobSpec),
        stack=msgpack.decode(row.stack, type=Stack | None),
        limits=limits,
    )
