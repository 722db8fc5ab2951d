"""Has nodes run the builds, records how each ends, and lets the tasks that wait for it go on."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator

from msgspec import msgpack
from msgspec.structs import replace
from sqlalchemy import Connection, bindparam

from dsec import link
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.changes import SET_PIN, name_row
from dsec.dsecctld.db.database import chunks
from dsec.dsecctld.db.tables import build_users, builds, imports
from dsec.dsecctld.images.catalog import Build, Catalog, StackId
from dsec.dsecctld.images.pins import Pin, key_of
from dsec.dsecctld.images.spaces import Space
from dsec.dsecctld.images.storage import Storage, measuring
from dsec.errors import StorageFailed, Unavailable
from dsec.scheduler.jobs import on_built, on_unbuildable
from dsec.stacks import Diff, Export, FromFolder

_RETRY_S = 0.5
# After the platform has failed a build. It doubles each time, up to a minute.
_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.25, 60
# An error is kept with each task that it ends.
_MAX_ERROR_CHARACTERS = 1000

_SET_BUILD = builds.update().where(builds.c.id == bindparam("build"))
_NAMED_BY = imports.c.build_id == bindparam("build")

log = logging.getLogger(__name__)


def on_progress(catalog: Catalog, node: str, report: link.BuildProgress) -> None:
    if (build := catalog.running.get(report.build_id)) and build.node == node:
        build.progress = report


def on_answer(ctl: Controller, node: str, report: link.Built) -> None:
    build = ctl.catalog.running.get(report.build_id)
    if build is None or build.node != node:
        return
    made = report.file if isinstance(build.work, Diff | Export) else report.stack
    if made and not report.error:
        if report.stack and isinstance(build.work, FromFolder):
            report = replace(report, stack=replace(report.stack, workdir=build.work.at))
        _end(ctl.catalog, build, report)
    elif report.lasting:
        _fail(ctl.catalog, build, report.error)
    else:
        _lose(ctl, build, f"node {node}: {report.error or 'it built nothing'}")


def on_node_joined(ctl: Controller, node: str) -> None:
    for build in ctl.catalog.running.values():
        if build.node == node:
            _send(ctl, build)
    ctl.catalog.due.set()


def on_node_lost(ctl: Controller, node: str) -> None:
    for build in [build for build in ctl.catalog.running.values() if build.node == node]:
        _lose(ctl, build, f"node {node} stopped responding")


def _send(ctl: Controller, build: Build) -> None:
    if build.node and (outbox := ctl.peers[build.node].outbox):
        outbox.put(build.order())


def _take_off_node(catalog: Catalog, build: Build) -> None:
    catalog.running.pop(build.id, None)
    build.node = build.progress = None
    catalog.due.set()


def _end(catalog: Catalog, build: Build, result: link.Built) -> None:
    _take_off_node(catalog, build)
    build.result = result
    catalog.ending[build.id] = build


def _fail(catalog: Catalog, build: Build, error: str) -> None:
    error = error[:_MAX_ERROR_CHARACTERS] or "the node gave no cause"
    if build.had_login and not build.credentials:
        error += "; the controller has restarted and keeps no logins, so ask for it again"
    _end(catalog, build, link.Built(build_id=build.id, error=error))


def _lose(ctl: Controller, build: Build, error: str) -> None:
    """The platform has failed the build, so it is tried again, as a task would be."""
    log.warning("build %d: %r", build.id, error)
    build.losses += 1
    if build.losses > ctl.config.controller.max_requeues:
        _fail(ctl.catalog, build, error)
        return

    def go_on() -> None:
        build.pausing = False
        ctl.catalog.enqueue([build])

    _take_off_node(ctl.catalog, build)
    build.pausing = True
    pause_s = min(_FIRST_PAUSE_S * 2 ** min(build.losses - 1, 16), _MAX_PAUSE_S)
    asyncio.get_running_loop().call_later(pause_s, go_on)


async def run_builds(ctl: Controller) -> None:
    catalog = ctl.catalog

    async def catch_up() -> None:
        async with catalog.lock:
            await _end_doomed_tasks(ctl)
            await _record_ends(ctl)
            await _start_builds(ctl)
            await _record_ends(ctl)  # Those just dropped, before anyone can wait for them.

    while True:
        await catalog.due.wait()
        catalog.due.clear()
        try:
            await measuring(ctl, catch_up)
        except (StorageFailed, Unavailable):
            await asyncio.sleep(_RETRY_S)
            catalog.due.set()


async def _start_builds(ctl: Controller) -> None:
    catalog, started = ctl.catalog, list(_assign(ctl))
    if not started:
        return
    rows = [{"build": b.id, "node": b.node, "started_at": b.started_at} for b in started]
    try:
        await ctl.database.write(lambda connection: connection.execute(_SET_BUILD, rows))
    except StorageFailed:
        for build in started:
            _take_off_node(catalog, build)
        catalog.enqueue(started)
        raise
    for build in started:
        _send(ctl, build)


def _assign(ctl: Controller) -> Iterator[Build]:
    catalog = ctl.catalog
    if ctl.cluster.quiesced or not catalog.queues:
        return
    load = Counter(build.node for build in catalog.running.values())
    nodes = [name for name, node in ctl.cluster.nodes.items() if node.usable]
    while catalog.queues and nodes:
        node = min(nodes, key=load.__getitem__)
        if load[node] >= ctl.config.controller.builds_per_node:
            return
        queue = catalog.queues.popleft()
        build = queue.popleft()
        if queue:
            catalog.queues.append(queue)
        if not build.may_start:
            continue
        if not (build.asked or any(_still_waits(ctl, stack) for stack in build.waiters)):
            _end(catalog, build, link.Built(build_id=build.id, error="no task waits for it"))
            continue
        build.node, build.started_at = node, build.started_at or time.time()
        catalog.running[build.id] = build
        load[node] += 1
        yield build


def _still_waits(ctl: Controller, stack: StackId) -> bool:
    job, waiter = ctl.cluster.jobs.get(stack[0]), ctl.catalog.waiters.get(stack)
    return bool(job and waiter and any(index in job.unbuilt for index in waiter.indices))


async def _record_ends(ctl: Controller) -> None:
    """One commit holds the builds' ends, the names that they give, and the pins that they fill."""
    catalog = ctl.catalog
    ended = list(catalog.ending.values())
    if not ended:
        return
    await ctl.journal.settle()  # The rows of a job that was just created.
    ctl.journal.check_writable()
    results = {build.key: build.result for build in ended if build.result}
    built = {key: result.stack for key, result in results.items() if result.stack}
    waiting = {stack for build in ended for stack in build.waiters if stack in catalog.waiters}
    pins = {s: catalog.waiters[s].pin.with_built(built, ctl.config.limits) for s in waiting}
    storage = Storage(ctl, coming=built.values())

    def write(connection: Connection) -> None:
        for result in results.values():
            _write_end(connection, storage, result)
        for chunk in chunks(pin.row(*stack) for stack, pin in pins.items()):
            connection.execute(SET_PIN, chunk)

    await ctl.database.write(write)
    for build in ended:
        del catalog.ending[build.id], catalog.builds[build.key]
        build.credentials = None
        catalog.watchers.changed(build.id)
    for stack, pin in pins.items():
        # Only in memory, so that a retry builds it again.
        catalog.waiters[stack].pin = pin = _with_failures(pin, results)
        if pin.error:
            catalog.doomed.add(stack)
        elif pin.is_ready:
            indices = catalog.waiters.pop(stack).indices
            if job := ctl.cluster.jobs.get(stack[0]):
                on_built(ctl.cluster, job, indices)
    ctl.journal.record()
    await _end_doomed_tasks(ctl)


def _with_failures(pin: Pin, results: dict[str, link.Built]) -> Pin:
    for part in pin.parts:
        if part.source and (result := results.get(key_of(part.source))):
            return replace(pin, error=f"can't import {part.name}: {result.error}")
    return pin


def _write_end(connection: Connection, storage: Storage, result: link.Built) -> None:
    which = {"build": result.build_id}
    stack = msgpack.encode(result.stack) if result.stack else None
    end = {"ended_at": time.time(), "stack": stack, "file": result.file}
    said = {"error": result.error or None, "warning": result.warning or None}
    connection.execute(_SET_BUILD, which | end | said)
    if result.stack:
        for row in connection.execute(imports.select().where(_NAMED_BY), which).all():
            space = Space.of_row(row)
            named = name_row(space, row.name, row.kind, row.source, result.stack)
            if refusal := storage.give(connection, named):
                asker = {
                    "build_id": row.build_id,
                    "user_name": space.user,
                    "project": space.project,
                }
                connection.execute(
                    build_users.update().filter_by(**asker).values(refusal=str(refusal))
                )
    connection.execute(imports.delete().where(_NAMED_BY), which)


async def _end_doomed_tasks(ctl: Controller) -> None:
    catalog = ctl.catalog
    if not catalog.doomed:
        return
    async with ctl.ending:
        for stack in sorted(catalog.doomed):
            waiter = catalog.waiters.pop(stack)
            if job := ctl.cluster.jobs.get(stack[0]):
                reason = waiter.pin.error
                ctl.journal.record(on_unbuildable(ctl.cluster, job, waiter.indices, reason))
        catalog.doomed.clear()
