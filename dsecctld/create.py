"""Creates interactive tasks, as one job, or finds those that their keys already name.

The job enters the queue at once, so that one commit holds it, its keys and its first placements.
"""

import asyncio
import time
from functools import cache, partial
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace
from sqlalchemy import Connection, bindparam, select

from dsec.api import MAX_CREATION_SANDBOXES, Created, Creation, ErrorReply
from dsec.config import Config
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.database import chunks
from dsec.dsecctld.db.tables import attempts, sandbox_keys, tasks
from dsec.dsecctld.idempotency import Receipt
from dsec.dsecctld.identity import Caller, Principal
from dsec.dsecctld.images.pinning import pinning
from dsec.dsecctld.images.pins import Pin
from dsec.dsecctld.images.waiting import admit
from dsec.dsecctld.jobs import Header, LiveJob, Terms, Variant
from dsec.dsecctld.recent import Recent, remember
from dsec.dsecctld.room import check_queue_has_room, check_some_node_could, queue_refusal
from dsec.dsecctld.vetting import label_texts, stack_count, vet_interactive
from dsec.errors import DSecError, InvalidRequest, LimitExceeded, StorageFailed
from dsec.indices import IndexSet
from dsec.link import DefineJob
from dsec.scheduler.jobs import on_cancel, on_submitted
from dsec.scheduler.model import Needs
from dsec.spec import DEFAULT_PROJECT, InteractiveSpec, JobSpec
from dsec.stacks import StackNames
from dsec.states import State

# A key is taken unless its task has ended without a start.
_TAKEN_KEYS = (
    select(sandbox_keys.c.key, sandbox_keys.c.task_id)
    .select_from(sandbox_keys)
    .outerjoin(
        tasks,
        (tasks.c.job_id == sandbox_keys.c.job_id)
        & (tasks.c.task_index == sandbox_keys.c.task_index),
    )
    .outerjoin(
        attempts,
        (attempts.c.job_id == tasks.c.job_id)
        & (attempts.c.task_index == tasks.c.task_index)
        & (attempts.c.number == tasks.c.final_attempt),
    )
    .where(
        sandbox_keys.c.user_name == bindparam("user"),
        sandbox_keys.c.key.in_(bindparam("keys", expanding=True)),
        tasks.c.state.is_(None)
        | (tasks.c.state == State.PENDING.value)
        | attempts.c.started_at.is_not(None),
    )
)
_encode = msgpack.Encoder(order="deterministic").encode


class _Vetted(NamedTuple):
    spec: InteractiveSpec
    encoded: bytes
    variant: Variant
    names: StackNames
    pin: Pin = Pin()


async def create(
    ctl: Controller, caller: Caller, request: Creation, receipt: Receipt
) -> list[Created]:
    _check_shape(ctl, request)
    vet = partial(_vet, request.specs, ctl.config)
    specs = _that_could_run(ctl, vet() if caller.is_brief else await asyncio.to_thread(vet))
    stacks = dict.fromkeys(spec.names for spec in specs if isinstance(spec, _Vetted))
    async with pinning(ctl, caller.principal.user, stacks, request.credentials) as pins:
        specs = [_pinned(spec, pins) for spec in specs]
        if keys := {wanted.key for wanted in request.sandboxes if wanted.key}:
            # With the lock held and the journal settled, no key is taken or freed unseen.
            async with ctl.ending:
                await ctl.journal.settle()
                ctl.journal.check_writable()
                read = partial(_taken_keys, caller.principal.user, keys)
                taken = await ctl.database.read(read, brief=caller.is_brief)
                reply, job = _enqueue(ctl, caller.principal, request, specs, taken)
        else:
            reply, job = _enqueue(ctl, caller.principal, request, specs, {})
    try:
        await ctl.journal.commit(receipt(reply))
    except StorageFailed:
        failure = ctl.journal.failure
        if job:  # Its caller will never learn the ids, so nobody would stop them.
            async with ctl.ending:
                ctl.journal.record(on_cancel(ctl.cluster, job.tasks, job.header.indices))
        raise StorageFailed(f"{failure}; no sandbox was created") from None
    return reply


def _check_shape(ctl: Controller, request: Creation) -> None:
    count = max(len(request.sandboxes), len(request.specs))
    limit = min(MAX_CREATION_SANDBOXES, ctl.config.limits.array_tasks)
    if count > limit:
        raise LimitExceeded(
            f"the request is for {count:,} sandboxes, and the limit is {limit:,};"
            " split it into several"
        )
    if any(wanted.spec >= len(request.specs) for wanted in request.sandboxes):
        raise InvalidRequest(f"a sandbox names a spec beyond the {len(request.specs)} given")


def _vet(specs: list[InteractiveSpec], config: Config) -> list[_Vetted | DSecError]:
    def vet(given: InteractiveSpec) -> _Vetted | DSecError:
        try:
            spec = vet_interactive(given, config)
        except DSecError as error:
            return error
        assert spec.cpu_millis
        assert spec.memory_bytes
        assert spec.time_limit_s is not None
        variant = Variant(
            name=spec.name,
            labels=label_texts(spec.labels),
            cpu_millis=spec.cpu_millis,
            memory_bytes=spec.memory_bytes,
            time_limit_s=spec.time_limit_s,
            allow_snapshot=spec.allow_snapshot,
        )
        names = StackNames(image=spec.image, workspace=spec.workspace, toolkits=spec.toolkits)
        return _Vetted(spec, _encode(spec), variant, names)

    return [vet(spec) for spec in specs]


def _that_could_run(ctl: Controller, specs: list[_Vetted | DSecError]) -> list[_Vetted | DSecError]:
    @cache
    def refusal(cpu_millis: int, memory_bytes: int) -> DSecError | None:
        try:
            check_some_node_could(ctl.cluster.nodes, Needs(cpu_millis, memory_bytes, shared=True))
        except InvalidRequest as error:
            return error
        return None

    return [
        spec
        if isinstance(spec, DSecError)
        else refusal(spec.variant.cpu_millis, spec.variant.memory_bytes) or spec
        for spec in specs
    ]


def _pinned(
    spec: _Vetted | DSecError, pins: dict[StackNames, Pin | DSecError]
) -> _Vetted | DSecError:
    if isinstance(spec, DSecError):
        return spec
    pin = pins[spec.names]
    return spec._replace(pin=pin) if isinstance(pin, Pin) else pin


def _taken_keys(user: str, keys: set[str], connection: Connection) -> dict[str, str]:
    return {
        key: task_id
        for chunk in chunks(keys)
        for key, task_id in connection.execute(_TAKEN_KEYS, {"user": user, "keys": chunk})
    }


def _enqueue(
    ctl: Controller,
    owner: Principal,
    request: Creation,
    specs: list[_Vetted | DSecError],
    taken: dict[str, str],
) -> tuple[list[Created], LiveJob | None]:
    ctl.journal.check_writable()
    new: list[_Vetted] = []
    new_keys: dict[str, int] = {}
    # A new task's index stands in for its answer, with whether its key found it.
    answers: list[Created | tuple[int, bool]] = []
    full: DSecError | None = None
    for wanted in request.sandboxes:
        spec = specs[wanted.spec]
        if wanted.key in taken:
            answers.append(Created(id=taken[wanted.key], existed=True))
        elif wanted.key in new_keys:
            answers.append((new_keys[wanted.key], True))
        elif isinstance(spec, DSecError):
            if request.together:
                raise spec
            answers.append(_refused(spec))
        elif not request.together and (full := full or queue_refusal(ctl, 1, len(new) + 1)):
            answers.append(_refused(full))
        else:
            if wanted.key:
                new_keys[wanted.key] = len(new)
            answers.append((len(new), False))
            new.append(spec)
    if not new:
        return [answer for answer in answers if isinstance(answer, Created)], None
    check_queue_has_room(ctl, jobs=1, tasks=len(new))
    job = _add_job(ctl, owner, new, new_keys, is_array=request.together or len(new) > 1)
    return [
        a if isinstance(a, Created) else Created(id=job.header.id_of(a[0]), existed=a[1])
        for a in answers
    ], job


def _refused(error: DSecError) -> Created:
    return Created(error=ErrorReply(code=error.code, message=str(error)))


def _add_job(
    ctl: Controller, owner: Principal, new: list[_Vetted], keys: dict[str, int], *, is_array: bool
) -> LiveJob:
    distinct = list({task.encoded: task for task in new}.values())
    places = {task.encoded: place for place, task in enumerate(distinct)}
    first, indices, alike = distinct[0].variant, IndexSet(range(len(new))), len(distinct) == 1
    stacks = {task.names: task.pin for task in distinct}
    numbers, pins = {names: number for number, names in enumerate(stacks)}, list(stacks.values())
    spec = JobSpec(
        name=first.name,
        labels=distinct[0].spec.labels if alike else {},
        interactive=True,
        script=b"",
        array=str(indices) if is_array else None,
        image=distinct[0].spec.image,
        workspace=distinct[0].spec.workspace,
        toolkits=distinct[0].spec.toolkits,
        cpu_millis=first.cpu_millis,
        memory_bytes=first.memory_bytes,
        time_limit_s=first.time_limit_s,
    )
    ctl.last_job_id += 1
    header = Header(
        id=ctl.last_job_id,
        user=owner.user,
        project=DEFAULT_PROJECT,
        name=first.name if all(task.variant.name == first.name for task in distinct) else None,
        submitted_at=time.time(),
        indices=indices,
        terms=Terms(
            is_array=is_array,
            cpu_millis=first.cpu_millis,
            memory_bytes=first.memory_bytes,
            time_limit_s=first.time_limit_s,
            backend=spec.backend,
            largest_row_bytes=max(map(len, places)),
            stack_count=stack_count(list(stacks)),
            variants=tuple(replace(t.variant, stack_number=numbers[t.names]) for t in distinct),
            task_variants=() if alike else tuple(places[task.encoded] for task in new),
        ),
    )
    rows = header.rows(spec, owner.account, pins)
    rows.specs = [
        {"job_id": header.id, "variant": place, "spec": encoded}
        for encoded, place in places.items()
    ]
    rows.keys = [
        {
            "user_name": owner.user,
            "key": key,
            "job_id": header.id,
            "task_index": index,
            "task_id": header.id_of(index),
        }
        for key, index in keys.items()
    ]
    definition = DefineJob(
        job_id=header.id,
        user=header.user,
        project=header.project,
        account=owner.account,
        spec=spec,
        limits=ctl.config.limits,
    )
    if all(pin.is_ready for pin in pins):
        recent = Recent(definition, [t.spec for t in distinct], [pin.stack() for pin in pins])
        remember(ctl.recent, recent, sum(map(len, places)) + len(_encode(recent.stacks)))
    job = ctl.jobs[header.id] = LiveJob.without_tasks(header, None)
    job.tasks.ready = IndexSet(range(len(new)))
    on_submitted(ctl.cluster, job.tasks)
    admit(ctl, job, dict(enumerate(pins)), indices)
    ctl.journal.record_job(rows)
    return job
