"""Creates interactive tasks, as few jobs as can be, or finds those that their keys already name."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from dsec.api import MAX_CREATION_SANDBOXES, Created, Creation, ErrorReply
from dsec.config import Config
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.idempotency import Receipt
from dsec.dsecctld.identity import Caller, Principal, check_still_valid
from dsec.dsecctld.images.pinning import pinning
from dsec.dsecctld.images.pins import Pin
from dsec.dsecctld.interactive import Common, VettedTask, add_job, terms_of, vet_task
from dsec.dsecctld.jobs import LiveJob
from dsec.dsecctld.keys import Key, find_taken, keys_of
from dsec.dsecctld.room import (
    check_could_run,
    check_groups_could_run,
    check_queue_has_room,
    queue_refusal,
)
from dsec.dsecctld.worker_tasks import in_own_pools
from dsec.errors import Conflict, DSecError, InvalidRequest, LimitExceeded, StorageFailed
from dsec.scheduler.jobs import on_cancel
from dsec.spec import InteractiveSpec
from dsec.stacks import StackNames

# With its user and project, a key must fit the 2,704 bytes of an entry in PostgreSQL's index.
_MAX_KEY_BYTES = 2000

# A spec as it will run, or why it won't.
_Verdict = VettedTask | DSecError
# The project and the QoS, by those that were asked for.
_Choices = dict[tuple[str | None, str | None], tuple[str, str] | DSecError]


@dataclass(slots=True)
class _NewJob:
    tasks: list[VettedTask] = field(default_factory=list)
    keys: dict[str, int] = field(default_factory=dict)


class _NewTask(NamedTuple):
    """Stands in for an answer until its job has an id."""

    job: Common
    task_index: int
    existed: bool = False


async def create(
    ctl: Controller, caller: Caller, request: Creation, receipt: Receipt
) -> list[Created]:
    _check_shape(ctl, request)
    if worker := caller.principal.worker_task:
        request = in_own_pools(worker, request)
    vet = partial(_vet, request.specs, _choose(ctl, caller.principal, request.specs), ctl.config)
    specs = _that_could_run(ctl, vet() if caller.is_brief else await asyncio.to_thread(vet))
    stacks: dict[str, dict[StackNames, None]] = {}
    for spec in specs:
        if isinstance(spec, VettedTask):
            stacks.setdefault(spec.common.project, {})[spec.names] = None
    async with pinning(ctl, caller.principal.user, stacks, request.credentials) as pins:
        specs = [_pinned(spec, pins) for spec in specs]
        keys = keys_of(ctl.projects, caller.principal, request)
        if any(keys):
            # With the lock held and the journal settled, no key is taken or freed unseen.
            async with ctl.ending:
                await ctl.journal.settle()
                ctl.journal.check_writable()
                read = partial(find_taken, caller.principal.user, keys)
                taken = await ctl.database.read(read, brief=caller.is_brief)
                reply, jobs = _enqueue(ctl, caller, request, specs, keys, taken)
        else:
            reply, jobs = _enqueue(ctl, caller, request, specs, keys, {})
    try:
        await ctl.journal.commit(receipt(reply))
    except StorageFailed:
        failure = ctl.journal.failure
        async with ctl.ending:
            for job in jobs:  # Its caller will never learn the ids, so nobody would stop them.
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
    if any(len(wanted.key.encode()) > _MAX_KEY_BYTES for wanted in request.sandboxes):
        raise LimitExceeded(f"a sandbox's key may take {_MAX_KEY_BYTES:,} bytes in UTF-8")
    if request.group_size > 1 and not request.together:
        raise InvalidRequest("only sandboxes that are created together can form groups")
    if len(request.sandboxes) % request.group_size:
        raise InvalidRequest(
            f"{len(request.sandboxes):,} sandboxes make no whole groups of {request.group_size:,}"
        )


def _choose(ctl: Controller, principal: Principal, specs: list[InteractiveSpec]) -> _Choices:
    def choose(name: str | None, qos: str | None) -> tuple[str, str] | DSecError:
        try:
            project = ctl.projects.choose(principal, name)
            return project, ctl.projects.choose_qos(project, qos, ctl.config)
        except DSecError as error:
            return error

    return {asked: choose(*asked) for asked in {(spec.project, spec.qos) for spec in specs}}


def _vet(specs: list[InteractiveSpec], choices: _Choices, config: Config) -> list[_Verdict]:
    def vet(spec: InteractiveSpec) -> _Verdict:
        chosen = choices[spec.project, spec.qos]
        try:
            return chosen if isinstance(chosen, DSecError) else vet_task(spec, *chosen, config)
        except DSecError as error:
            return error

    return [vet(spec) for spec in specs]


def _that_could_run(ctl: Controller, specs: list[_Verdict]) -> list[_Verdict]:
    refusals: dict[tuple[object, ...], DSecError | None] = {}

    def checked(task: VettedTask) -> _Verdict:
        size = task.variant
        kind = task.common, size.cpu_millis, size.memory_bytes
        if kind not in refusals:
            refusals[kind] = None
            try:
                check_could_run(ctl, task.common.project, terms_of(task.common, size), None)
            except DSecError as error:
                refusals[kind] = error
        return refusals[kind] or task

    return [spec if isinstance(spec, DSecError) else checked(spec) for spec in specs]


def _pinned(spec: _Verdict, pins: dict[str, dict[StackNames, Pin | DSecError]]) -> _Verdict:
    if isinstance(spec, DSecError):
        return spec
    pin = pins[spec.common.project][spec.names]
    return spec._replace(pin=pin) if isinstance(pin, Pin) else pin


def _enqueue(
    ctl: Controller,
    caller: Caller,
    request: Creation,
    specs: list[_Verdict],
    keys: list[Key | None],
    taken: dict[Key, str],
) -> tuple[list[Created], list[LiveJob]]:
    ctl.journal.check_writable()
    answers, new = _sort_out(ctl, request, specs, keys, taken)
    # Pinning may have taken long.
    check_still_valid(ctl.tokens, caller)
    for common in new:
        ctl.projects.choose(caller.principal, common.project)
    if request.together and new:
        _check_together(ctl, request, answers, new)
    jobs = {
        common: add_job(
            ctl,
            caller.principal,
            job.tasks,
            job.keys,
            is_array=request.together or len(job.tasks) > 1,
            group_size=request.group_size,
        )
        for common, job in new.items()
    }
    return [
        a
        if isinstance(a, Created)
        else Created(id=jobs[a.job].header.id_of(a.task_index), existed=a.existed)
        for a in answers
    ], list(jobs.values())


def _sort_out(
    ctl: Controller,
    request: Creation,
    specs: list[_Verdict],
    keys: list[Key | None],
    taken: dict[Key, str],
) -> tuple[list[Created | _NewTask], dict[Common, _NewJob]]:
    answers: list[Created | _NewTask] = []
    new: dict[Common, _NewJob] = {}
    new_keys: dict[Key, _NewTask] = {}
    count = 0
    for wanted, key in zip(request.sandboxes, keys, strict=True):
        spec = specs[wanted.spec]
        if key in taken:
            answers.append(Created(id=taken[key], existed=True))
        elif key in new_keys:
            answers.append(new_keys[key]._replace(existed=True))
        elif isinstance(spec, DSecError):
            if request.together:
                raise spec
            answers.append(_refused(spec))
        elif not request.together and (
            full := queue_refusal(ctl, len(new) + (spec.common not in new), count + 1)
        ):
            answers.append(_refused(full))
        else:
            job = new.get(spec.common) or new.setdefault(spec.common, _NewJob())
            answers.append(task := _NewTask(spec.common, len(job.tasks)))
            if key:
                new_keys[key], job.keys[key[1]] = task, task.task_index
            job.tasks.append(spec)
            count += 1
    return answers, new


def _check_together(
    ctl: Controller,
    request: Creation,
    answers: list[Created | _NewTask],
    new: dict[Common, _NewJob],
) -> None:
    jobs = list(new)
    if len(jobs) > 1:
        name, *values = next(
            (name, one, other)
            for name, one, other in zip(Common._fields, *jobs[:2], strict=True)
            if one != other
        )
        raise InvalidRequest(
            f"sandboxes that are created together are one job, with one {name}, but these have"
            f" {values[0]!r} and {values[1]!r}; create them apart"
        )
    tasks, size = new[jobs[0]].tasks, request.group_size
    check_queue_has_room(ctl, jobs=1, tasks=len(tasks))
    if size == 1:
        return
    counts = Counter(place // size for place, answer in enumerate(answers) if not answer.existed)
    for group, count in counts.items():
        if count < size:
            raise Conflict(
                f"the keys of {size - count} of the {size} sandboxes in group {group} are taken,"
                " so it can't start whole; give that group new keys"
            )
    terms = replace(terms_of(jobs[0], tasks[0].variant), group_size=size)
    check_groups_could_run(ctl, jobs[0].project, terms, [task.variant for task in tasks])


def _refused(error: DSecError) -> Created:
    return Created(error=ErrorReply(code=error.code, message=str(error)))
