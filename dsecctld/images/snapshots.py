"""Has a running task's node pack it, and names the result: for a user, or for the sandbox."""

import asyncio
import secrets
import time
from functools import partial
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace
from sqlalchemy import Connection, func, select

from dsec import link
from dsec.api import UNNAMED_KEPT_S, ErrorReply, SnapshotInfo, SnapshotRequest
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.changes import Changes, snapshot_row
from dsec.dsecctld.db.tables import definitions, interactive_specs, names
from dsec.dsecctld.idempotency import Receipt, once
from dsec.dsecctld.identity import Caller, Principal, Scope
from dsec.dsecctld.images.catalog import Catalog, Hold, OrderedSnapshot
from dsec.dsecctld.images.names import check_not_shared, find_imports, find_names, vet_name
from dsec.dsecctld.images.spaces import Space
from dsec.dsecctld.images.storage import Storage, check_room, layer_bytes, measuring
from dsec.dsecctld.jobs import Header, LiveJob
from dsec.dsecctld.projects.view import View
from dsec.dsecctld.selection import find_task
from dsec.dsecctld.vetting import NOT_SEALED
from dsec.errors import (
    Conflict,
    DSecError,
    InvalidRequest,
    LimitExceeded,
    PermissionDenied,
    SandboxEnded,
    from_code,
)
from dsec.ids import AttemptId
from dsec.scheduler.model import Attempt
from dsec.spec import InteractiveSpec, JobSpec, Rules
from dsec.stacks import SNAPSHOT_PREFIX, Packed, Packing
from dsec.states import STARTED
from dsec.store.threads import off_loop

# Each is matched against every changed file, while the sandbox rests.
_MAX_EXCLUDES = 256
# Of one sandbox's own requests.
_ASKS_AT_ONCE = 8


class _Target(NamedTuple):
    job: LiveJob
    attempt: Attempt

    @property
    def task(self) -> str:
        return self.job.header.id_of(self.attempt.id.task_index)


def on_answer(catalog: Catalog, node: str, report: link.Snapshotted) -> None:
    ordered = catalog.snapshots.get(report.snapshot_id)
    if ordered and ordered.node == node and not ordered.answer.done():
        ordered.answer.set_result(report)


def on_node_joined(ctl: Controller, node: str) -> None:
    for ordered in ctl.catalog.snapshots.values():
        if ordered.node == node and not ordered.answer.done():
            _send(ctl, node, ordered.order)


def on_node_lost(catalog: Catalog, node: str) -> None:
    error = ErrorReply(code=SandboxEnded.code, message=f"node {node} stopped responding")
    for snapshot_id in catalog.snapshots:
        on_answer(catalog, node, link.Snapshotted(snapshot_id=snapshot_id, error=error))


def _send(ctl: Controller, node: str, order: link.Order) -> None:
    if outbox := ctl.peers[node].outbox:
        outbox.put(order)


async def snapshot(
    ctl: Controller,
    caller: Caller,
    request: SnapshotRequest,
    receipt: Receipt,
    *,
    by_itself: bool = False,
) -> SnapshotInfo:
    packing = request.packing
    named = bool(request.name) or by_itself
    name = vet_name(request.name) if named else SNAPSHOT_PREFIX + secrets.token_hex(16)
    is_tasks_own = by_itself or (named and caller.principal.worker_task is not None)
    if len(packing.exclude) > _MAX_EXCLUDES:
        raise LimitExceeded(f"a snapshot takes {_MAX_EXCLUDES} patterns to exclude at most")
    header = await find_task(ctl, caller.principal, request)
    if not by_itself:
        View.of(ctl.projects, caller.principal).check_enters(header)
    target = _find_running(ctl, header, request.index)
    space = Space(header.project, caller.principal.user)

    def check(connection: Connection) -> None:
        if is_tasks_own:
            _check_own_name(ctl, target, space, name, connection)
        check_not_shared(connection, space, [name])

    await ctl.database.read(check, brief=not is_tasks_own)
    await check_room(ctl, space.project, "a snapshot")
    with ctl.catalog.holding(Hold(since=time.time(), job_id=request.job_id)):
        packed, rules = await _pack(ctl, target.attempt, packing)
        new = packed.stack.layers[-1:] + packed.stack.machine[:1]
        sizes = await off_loop(lambda: [layer_bytes(ctl, layer) for layer in new])
        row = snapshot_row(space, name, packing.kind, target.task, packed)
        row["by_itself"] = is_tasks_own
        row["expires_at"] = None if named else time.time() + UNNAMED_KEPT_S
        forks = not named and packing.kind == "image"

        def write(storage: Storage, connection: Connection) -> SnapshotInfo:
            check(connection)
            reply = SnapshotInfo(
                name=name,
                project=space.project,
                kind=packing.kind,
                size_bytes=sum(sizes),
                dropped=packed.dropped,
                spec=replace(_spec_on(connection, target, name), rules=rules) if forks else None,
            )
            if refusal := storage.give(connection, row):
                raise refusal
            Changes(receipts=receipt(reply)).write(connection)
            return reply

        async with ctl.catalog.lock:
            ctl.projects.check_may_run(space.user, space.project)
            return await measuring(ctl, lambda: ctl.database.write(partial(write, Storage(ctl))))


async def check_task_snapshots(ctl: Controller, space: Space, wanted: list[str]) -> None:
    """At submission. When a task completes its snapshot is named whatever has come since."""
    await check_room(ctl, space.project, "a snapshot")
    await ctl.database.read(lambda connection: check_not_shared(connection, space, wanted))


def _find_running(ctl: Controller, header: Header, index: int) -> _Target:
    task, job = header.id_of(index), ctl.jobs.get(header.id)
    if not header.terms.sealed:
        raise InvalidRequest(f"task {task} can't be packed: {NOT_SEALED}")
    attempt = job.tasks.placed.get(index) if job else None
    if job and attempt and attempt.state in STARTED:
        return _Target(job, attempt)
    if job and (attempt or job.tasks.waits(index)):
        raise Conflict(f"task {task} has not started yet, so there is nothing to pack")
    hint = "" if header.terms.interactive else "; to keep its files, submit it with --snapshot NAME"
    raise SandboxEnded(f"task {task} has ended{hint}")


async def _pack(ctl: Controller, attempt: Attempt, packing: Packing) -> tuple[Packed, Rules]:
    order = link.Snapshot(snapshot_id=secrets.token_hex(16), attempt=attempt.id, packing=packing)
    ordered = OrderedSnapshot(attempt.node.name, order, asyncio.get_running_loop().create_future())
    if ctl.cluster.current(ordered.node, attempt.id) is not attempt:
        raise SandboxEnded("the task has ended")
    ctl.catalog.snapshots[order.snapshot_id] = ordered
    try:
        _send(ctl, ordered.node, order)
        answer = await ordered.answer
    finally:
        del ctl.catalog.snapshots[order.snapshot_id]
    if answer.packed:
        return answer.packed, answer.rules
    error = answer.error or ErrorReply(code=DSecError.code, message="the node packed nothing")
    raise from_code(error.code, error.message)


def _spec_on(connection: Connection, target: _Target, image: str) -> InteractiveSpec:
    """The settings of a batch task carry over as far as a sandbox has them."""
    header, index = target.job.header, target.attempt.id.task_index
    if header.terms.interactive:
        which = {"job_id": header.id, "variant": header.terms.variant_of(index)}
        stored = connection.execute(select(interactive_specs.c.spec).filter_by(**which))
        own = msgpack.decode(stored.scalar_one(), type=InteractiveSpec)
        return replace(own, project=header.project, image=image, workspace=None, toolkits=())
    stored = connection.execute(select(definitions.c.spec).filter_by(job_id=header.id))
    spec = msgpack.decode(stored.scalar_one(), type=JobSpec)
    return InteractiveSpec(
        name=spec.name,
        labels=spec.labels,
        image=image,
        allow_snapshot=spec.allow_snapshot,
        env=spec.env,
        workdir=spec.workdir,
        disk_bytes=spec.disk_bytes,
        cpu_millis=target.attempt.needs.cpu_millis,
        memory_bytes=target.attempt.needs.memory_bytes,
        time_limit_s=target.attempt.time_limit_s,
        backend=spec.backend,
        project=spec.project,
        qos=spec.qos,
        latency_class=spec.latency_class,
        partitions=spec.partitions,
        constraint=spec.constraint,
        gres=spec.gres,
        gpu_mode=spec.gpu_mode,
    )


def _check_own_name(
    ctl: Controller, target: _Target, space: Space, name: str, connection: Connection
) -> None:
    """A sandbox must not change what other jobs get by a name."""
    limit = ctl.config.limits.own_snapshots
    taken = find_names(connection, space, [name]).get(name)
    if taken and taken.by_itself and taken.task == target.task:
        return
    if taken or find_imports(connection, space, [name]):
        raise PermissionDenied(f"the name {name!r} is taken, and a sandbox may not move it")
    if "/" in name and set(name.partition("/")[0]) & set(".:"):
        raise PermissionDenied(f"a sandbox may not use the name {name!r}: it reads as a registry's")
    made = select(func.count()).where(names.c.task == target.task, names.c.by_itself)
    if connection.execute(made).scalar_one() >= limit:
        raise LimitExceeded(f"a task may name {limit:,} snapshots of itself (limits.own_snapshots)")


_snapshot_by_itself = once(partial(snapshot, by_itself=True), SnapshotInfo)


async def answer_sandboxes(ctl: Controller) -> None:
    under_way: dict[str, AttemptId] = {}

    async def answer(node: str, ask: link.AskSnapshot) -> None:
        reply = link.SnapshotAnswer(request_id=ask.request_id)
        try:
            if sum(attempt == ask.attempt for attempt in under_way.values()) > _ASKS_AT_ONCE:
                raise LimitExceeded(f"a sandbox may ask for {_ASKS_AT_ONCE} snapshots at a time")
            reply = replace(reply, snapshot=await _grant(ctl, node, ask))
        except DSecError as error:
            reply = replace(reply, error=ErrorReply(code=error.code, message=str(error)))
        finally:
            del under_way[ask.request_id]
        _send(ctl, node, reply)

    async with asyncio.TaskGroup() as group:
        while True:
            node, ask = await ctl.catalog.asks.get()
            if ask.request_id not in under_way:
                under_way[ask.request_id] = ask.attempt
                group.create_task(answer(node, ask))


async def _grant(ctl: Controller, node: str, ask: link.AskSnapshot) -> SnapshotInfo:
    job_id, index, _ = ask.attempt
    if ctl.cluster.current(node, ask.attempt) is None:
        raise SandboxEnded("the task has ended")
    header = ctl.jobs[job_id].header
    if not header.terms.allows_snapshot(index):
        raise PermissionDenied("this sandbox may not pack itself; start it with --allow-snapshot")
    await ctl.journal.settle()  # It may have asked before its start was committed.
    caller = Caller(
        principal=Principal(header.user, frozenset([Scope.JOBS]), None),
        by_unix_socket=False,
        idempotency_key=f"sandbox {ask.attempt} {ask.request_id}",
        is_brief=False,
        token_sha256="",
    )
    request = SnapshotRequest(job_id=job_id, index=index, name=ask.name, packing=ask.packing)
    return await _snapshot_by_itself(ctl, caller, request)
