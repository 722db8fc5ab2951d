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
from dsec.dsecctld.db.changes import Changes, set_names, snapshot_row
from dsec.dsecctld.db.tables import definitions, interactive_specs, names
from dsec.dsecctld.idempotency import Receipt, once
from dsec.dsecctld.identity import Caller, Principal, Scope
from dsec.dsecctld.images.browse import layer_bytes
from dsec.dsecctld.images.catalog import Catalog, Hold, OrderedSnapshot
from dsec.dsecctld.images.names import find_imports, find_names, vet_name
from dsec.dsecctld.jobs import LiveJob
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
from dsec.spec import InteractiveSpec, JobSpec
from dsec.stacks import SNAPSHOT_PREFIX, Packed, Packing
from dsec.states import State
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
    user, packing = caller.principal.user, request.packing
    named = bool(request.name) or by_itself
    name = vet_name(request.name) if named else SNAPSHOT_PREFIX + secrets.token_hex(16)
    if len(packing.exclude) > _MAX_EXCLUDES:
        raise LimitExceeded(f"a snapshot takes {_MAX_EXCLUDES} patterns to exclude at most")
    target = await _find_running(ctl, caller, request)
    check = partial(_check_own_name, ctl, target, name)
    if by_itself:
        await ctl.database.read(check)
    with ctl.catalog.holding(Hold(since=time.time(), job_id=request.job_id)):
        packed = await _pack(ctl, target.attempt, packing)
        sizes = await off_loop(lambda: [layer_bytes(ctl, d) for d in packed.stack.layers[-1:]])
        row = snapshot_row(user, name, packing.kind, target.task, packed)
        row["by_itself"] = by_itself
        row["expires_at"] = None if named else time.time() + UNNAMED_KEPT_S
        forks = not named and packing.kind == "image"

        def write(connection: Connection) -> SnapshotInfo:
            if by_itself:
                check(connection)
            reply = SnapshotInfo(
                name=name,
                kind=packing.kind,
                size_bytes=sum(sizes),
                dropped=packed.dropped,
                spec=_spec_on(connection, target, name) if forks else None,
            )
            set_names(connection, [row])
            Changes(receipts=receipt(reply)).write(connection)
            return reply

        async with ctl.catalog.lock:
            return await ctl.database.write(write)


async def _find_running(ctl: Controller, caller: Caller, request: SnapshotRequest) -> _Target:
    header = await find_task(ctl, caller.principal, request)
    task, job = header.id_of(request.index), ctl.jobs.get(header.id)
    if not header.terms.sealed:
        raise InvalidRequest(f"task {task} can't be packed: {NOT_SEALED}")
    attempt = job.tasks.placed.get(request.index) if job else None
    if job and attempt and attempt.state is State.RUNNING:
        return _Target(job, attempt)
    if job and (attempt or job.tasks.waits(request.index)):
        raise Conflict(f"task {task} has not started yet, so there is nothing to pack")
    hint = "" if header.terms.interactive else "; to keep its files, submit it with --snapshot NAME"
    raise SandboxEnded(f"task {task} has ended{hint}")


async def _pack(ctl: Controller, attempt: Attempt, packing: Packing) -> Packed:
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
        return answer.packed
    error = answer.error or ErrorReply(code=DSecError.code, message="the node packed nothing")
    raise from_code(error.code, error.message)


def _spec_on(connection: Connection, target: _Target, image: str) -> InteractiveSpec:
    """The settings of a batch task carry over as far as a sandbox has them."""
    header, index = target.job.header, target.attempt.id.task_index
    if header.terms.interactive:
        which = {"job_id": header.id, "variant": header.terms.variant_of(index)}
        stored = connection.execute(select(interactive_specs.c.spec).filter_by(**which))
        own = msgpack.decode(stored.scalar_one(), type=InteractiveSpec)
        return replace(own, image=image, workspace=None, toolkits=())
    stored = connection.execute(select(definitions.c.spec).filter_by(job_id=header.id))
    spec = msgpack.decode(stored.scalar_one(), type=JobSpec)
    return InteractiveSpec(
        name=spec.name,
        labels=spec.labels,
        image=image,
        allow_snapshot=spec.allow_snapshot,
        env=spec.env,
        workdir=spec.workdir,
        cpu_millis=target.attempt.needs.cpu_millis,
        memory_bytes=target.attempt.needs.memory_bytes,
        time_limit_s=target.job.time_limit_s(index),
    )


def _check_own_name(ctl: Controller, target: _Target, name: str, connection: Connection) -> None:
    """A sandbox must not change what its owner's other jobs get by a name."""
    user, limit = target.job.header.user, ctl.config.limits.own_snapshots
    taken = find_names(connection, user, [name]).get(name)
    if taken and taken.by_itself and taken.task == target.task:
        return
    if taken or find_imports(connection, user, [name]):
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
