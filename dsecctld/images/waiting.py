"""Makes tasks wait for their stacks: a new job's, those that are retried, and after a restart."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial

from msgspec import msgpack
from sqlalchemy import ColumnElement, Connection, select

from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.changes import SET_PIN
from dsec.dsecctld.db.database import chunks
from dsec.dsecctld.db.serials import highest_id_ever
from dsec.dsecctld.db.tables import build_users, builds, job_stacks, jobs
from dsec.dsecctld.images.builds import Ordering, find_built, stacks_of
from dsec.dsecctld.images.catalog import Build, Catalog, StackId, Waiter
from dsec.dsecctld.images.pins import Pin, decode_pin
from dsec.dsecctld.jobs import LiveJob
from dsec.errors import NotFound
from dsec.indices import IndexSet
from dsec.scheduler.jobs import on_importing
from dsec.stacks import Work
from dsec.store.layers import LayerStore
from dsec.store.threads import off_loop

# By the job's id, and then by the stack's number.
Pins = dict[int, dict[int, Pin]]

_decode_work = msgpack.Decoder(Work).decode


def admit(ctl: Controller, job: LiveJob, pins: Mapping[int, Pin], indices: IndexSet) -> None:
    """These tasks have just been queued, and the builds for these pins have been ordered."""
    catalog = ctl.catalog
    if all(pin.is_ready for pin in pins.values()):
        return
    groups = defaultdict(list)
    for index in indices:
        groups[job.stack_number(index)].append(index)
    unbuilt = []
    for number, group in groups.items():
        if number not in pins or pins[number].is_ready:
            continue
        stack, pin = (job.header.id, number), pins[number]
        waiter = catalog.waiters.setdefault(stack, Waiter(pin, IndexSet()))
        waiter.indices |= IndexSet(group)
        unbuilt += group
        if waiter.pin.error:
            catalog.doomed.add(stack)
            catalog.due.set()
        else:
            for key in pin.unbuilt:
                catalog.builds[key].waiters.add(stack)
    on_importing(ctl.cluster, job.tasks, IndexSet(unbuilt))


async def pin_again(ctl: Controller, tasks: list[tuple[LiveJob, Collection[int]]]) -> Pins:
    """For tasks that have ended, whose layers gc may have taken. Hold the catalog's lock."""
    examples = {
        (job.header.id, job.stack_number(index)): job.header.id_of(index)
        for job, indices in tasks
        if job.header.terms.stack_count
        for index in indices
    }

    def read(connection: Connection) -> dict[StackId, Pin]:
        return {
            stack: pin
            for ids in chunks({job_id for job_id, _ in examples})
            for stack, pin in _read_pins(connection, job_stacks.c.job_id.in_(ids)).items()
            if stack in examples
        }

    def claim_layers() -> None:
        store = LayerStore(ctl.store)
        stacks = [part.stack for pin in pins.values() if not pin.error for part in pin.parts]
        if store.claim({layer for stack in stacks if stack for layer in stack.stored}):
            return
        claimed: set[str] = set()
        for stack, pin in pins.items():
            for part in () if pin.error else pin.parts:
                layers = set(part.stack.stored if part.stack else ()) - claimed
                if not store.claim(layers):
                    raise NotFound(
                        f"task {examples[stack]} can't run again: dimage gc has deleted"
                        f" {part.name} as it was at submission; submit the job anew"
                    )
                claimed |= layers

    if not examples:
        return {}
    pins = await ctl.database.read(read)
    await off_loop(claim_layers)
    return await _order_builds(ctl, pins)


async def resume(ctl: Controller) -> None:
    """At the start. A build stays with its node, which may still be running it."""
    catalog = ctl.catalog
    await ctl.database.read(partial(_load_builds, catalog))
    catalog.enqueue([build for build in catalog.builds.values() if build.may_start])
    unfinished = job_stacks.c.job_id.in_(select(jobs.c.id).where(jobs.c.ended_at.is_(None)))
    found = await ctl.database.read(partial(_read_pins, which=unfinished & ~job_stacks.c.ready))
    for job_id, pins in (await _order_builds(ctl, found)).items():
        job = ctl.jobs[job_id]
        admit(ctl, job, pins, job.tasks.waiting)


def _load_builds(catalog: Catalog, connection: Connection) -> None:
    catalog.last_build_id = highest_id_ever(connection, builds)
    asked = select(build_users).where(build_users.c.build_id == builds.c.id).exists()
    query = select(builds, asked.label("asked")).where(builds.c.ended_at.is_(None))
    for row in connection.execute(query.order_by(builds.c.id)):
        build = catalog.builds[row.work_key] = Build(
            id=row.id,
            key=row.work_key,
            work=_decode_work(row.work),
            had_login=row.had_login,
            asked=row.asked,
            node=row.node,
            started_at=row.started_at,
        )
        if build.node:
            catalog.running[build.id] = build


def _read_pins(connection: Connection, which: ColumnElement[bool]) -> dict[StackId, Pin]:
    rows = connection.execute(job_stacks.select().where(which))
    return {(row.job_id, row.number): decode_pin(row.pin) for row in rows}


async def _order_builds(ctl: Controller, stored: dict[StackId, Pin]) -> Pins:
    """What failed to build before may have been built since."""
    keys = {key for pin in stored.values() for key in pin.unbuilt}
    built = stacks_of(await ctl.database.read(partial(find_built, keys=keys)))
    ordering, changed = Ordering(ctl), []
    pins: Pins = defaultdict(dict)
    for (job_id, number), before in stored.items():
        pin = pins[job_id][number] = before.with_built(built, ctl.config.limits)
        if pin != before:
            changed.append(pin.row(job_id, number))
        for source in () if pin.error else pin.unbuilt.values():
            ordering.build(source)
    await ordering.commit((lambda c: c.execute(SET_PIN, changed)) if changed else None)
    return pins
