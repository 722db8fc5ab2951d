"""Sends a node its orders, adding the job definitions, rows, specs and stacks that stay on disk."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain

from aiohttp import web
from msgspec import msgpack
from msgspec.structs import replace
from sqlalchemy import Connection, bindparam, select

from dsec import link
from dsec.config import Config, Limits
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.tables import definitions, interactive_specs, job_stacks, jobs, manifest_rows
from dsec.dsecctld.images.pins import HOST_STACK, decode_pin
from dsec.dsecctld.peers import Outbox
from dsec.dsecctld.recent import Recent
from dsec.dsecctld.standing import partition_on
from dsec.dsecctld.worker_tasks import variables_of
from dsec.spec import Account, InteractiveSpec, JobSpec, Stack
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
        definitions.c.spec,
    )
    .join(definitions)
    .where(jobs.c.id == bindparam("job"))
)
_ROWS = select(manifest_rows.c.task_index, manifest_rows.c.data).where(
    manifest_rows.c.job_id == bindparam("job"),
    manifest_rows.c.task_index.in_(bindparam("indices", expanding=True)),
)
_SPECS = select(interactive_specs.c.variant, interactive_specs.c.spec).where(
    interactive_specs.c.job_id == bindparam("job"),
    interactive_specs.c.variant.in_(bindparam("variants", expanding=True)),
)
_PINS = select(job_stacks.c.number, job_stacks.c.pin).where(
    job_stacks.c.job_id == bindparam("job"),
    job_stacks.c.number.in_(bindparam("numbers", expanding=True)),
)
_decode_spec = msgpack.Decoder(InteractiveSpec).decode


class _Frame:
    """The next orders from an outbox, and what has to be read for them."""

    def __init__(self, ctl: Controller, outbox: Outbox) -> None:
        self.orders: list[link.Order] = []
        # The job to define before the order at each position.
        self.define: dict[int, int] = {}
        # The indices whose rows are needed, by job.
        self.rows: dict[int, list[int]] = defaultdict(list)
        # The variant of each interactive task, by job and index.
        self.variants: dict[int, dict[int, int]] = defaultdict(dict)
        # The number of each task's stack, likewise.
        self.stacks: dict[int, dict[int, int]] = defaultdict(dict)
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
                if job_id not in ctl.jobs:
                    continue  # It has ended meanwhile.
                terms = ctl.jobs[job_id].header.terms
                if job_id not in outbox.defined:
                    outbox.defined.add(job_id)
                    self.define[len(self.orders)] = job_id
                if terms.interactive:
                    self.variants[job_id][index] = terms.variant_of(index)
                elif row_bytes:
                    self.rows[job_id].append(index)
                if terms.stack_count:
                    self.stacks[job_id][index] = ctl.jobs[job_id].stack_number(index)
                elif terms.sealed:
                    order = replace(order, stack=HOST_STACK)
                if terms.allow_sandboxes:
                    order = replace(order, variables=variables_of(ctl, order.attempt))
                size_bytes += row_bytes
            elif isinstance(order, link.UndefineJob):
                if order.job_id not in outbox.defined:
                    continue
                outbox.defined.remove(order.job_id)
            self.orders.append(order)

    def from_memory(self, recent: dict[int, Recent]) -> list[link.Order] | None:
        """None if anything has to be read."""
        job_ids = set(chain(self.define.values(), self.variants, self.stacks))
        if self.rows or not recent.keys() >= job_ids:
            return None
        specs = {
            (job_id, variant): recent[job_id].specs[variant]
            for job_id, variants in self.variants.items()
            for variant in variants.values()
        }
        stacks = {
            (job_id, number): recent[job_id].stacks[number]
            for job_id, numbers in self.stacks.items()
            for number in numbers.values()
        }
        return self._completed(lambda job_id: recent[job_id].definition, {}, specs, stacks)

    def from_disk(self, limits: Limits, connection: Connection) -> list[link.Order]:
        rows = {
            (job_id, index): data
            for job_id, indices in self.rows.items()
            for index, data in connection.execute(_ROWS, {"job": job_id, "indices": indices})
        }
        specs = {
            (job_id, variant): _decode_spec(spec)
            for job_id, variants in self.variants.items()
            for variant, spec in connection.execute(
                _SPECS, {"job": job_id, "variants": list(set(variants.values()))}
            )
        }
        stacks = {
            (job_id, number): decode_pin(pin).stack()
            for job_id, numbers in self.stacks.items()
            for number, pin in connection.execute(
                _PINS, {"job": job_id, "numbers": list(set(numbers.values()))}
            )
        }
        return self._completed(partial(_definition, connection, limits=limits), rows, specs, stacks)

    def _completed(
        self,
        definition: Callable[[int], link.DefineJob],
        rows: dict[tuple[int, int], bytes],
        specs: dict[tuple[int, int], InteractiveSpec],
        stacks: dict[tuple[int, int], Stack],
    ) -> list[link.Order]:
        orders: list[link.Order] = []
        for position, order in enumerate(self.orders):
            if position in self.define:
                orders.append(definition(self.define[position]))
            if isinstance(order, link.Start):
                job_id, index, _ = order.attempt
                if job_id in self.rows:
                    order = replace(order, row=rows[job_id, index])
                elif job_id in self.variants:
                    order = replace(order, interactive=specs[job_id, self.variants[job_id][index]])
                if job_id in self.stacks:
                    order = replace(order, stack=stacks[job_id, self.stacks[job_id][index]])
            orders.append(order)
        return orders


async def dispatch(
    ctl: Controller, node: str, outbox: Outbox, socket: web.WebSocketResponse
) -> None:
    while True:
        await outbox.has_orders.wait()
        frame = _Frame(ctl, outbox)
        if not outbox.orders:
            outbox.has_orders.clear()
        orders = frame.from_memory(ctl.recent)
        if orders is None:
            orders = await ctl.database.read_for_node(partial(frame.from_disk, ctl.config.limits))
        if frame.stacks:
            _note_layers(ctl, orders)
        if orders:
            await send(ctl, socket, [_for_node(order, node, ctl.config) for order in orders])


def _note_layers(ctl: Controller, orders: list[link.Order]) -> None:
    """For stacks that were imported after their job came, or that a restart left on disk."""
    for order in orders:
        if isinstance(order, link.Start) and order.stack:
            job_id, index, _ = order.attempt
            if (job := ctl.jobs.get(job_id)) and not job.tasks.layers_of(index):
                job.note_layers(job.stack_number(index), order.stack.layers)


def _for_node(order: link.Order, node: str, config: Config) -> link.Order:
    """A task is told the one partition that it runs in."""
    if not (isinstance(order, link.DefineJob) and len(order.spec.partitions) > 1):
        return order
    spec = order.spec
    partition = partition_on(node, spec.partitions, spec.time_limit_s or 0, config)
    return replace(order, spec=replace(spec, partitions=(partition,)))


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
        limits=limits,
    )
