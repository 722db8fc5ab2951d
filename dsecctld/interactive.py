"""Checks the specs of interactive tasks, and makes one job of those that may share one."""

import time
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from dsec import constraints
from dsec.config import Config
from dsec.dsecctld import standing
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.identity import Principal
from dsec.dsecctld.images.pins import Pin
from dsec.dsecctld.images.waiting import admit
from dsec.dsecctld.jobs import Header, LiveJob, Terms, Variant
from dsec.dsecctld.recent import Recent, remember
from dsec.dsecctld.sizes import check_labels, check_strings, check_toolkits
from dsec.dsecctld.vetting import check_gpus, check_machine, check_rules, label_texts, stack_count
from dsec.indices import IndexSet
from dsec.link import DefineJob
from dsec.scheduler.jobs import on_submitted
from dsec.spec import NO_RULES, GpuMode, InteractiveSpec, JobSpec, LatencyClass
from dsec.stacks import StackNames

_DEFAULT_NAME = "sandbox"

_encode = msgpack.Encoder(order="deterministic").encode


class Common(NamedTuple):
    """What all the tasks of a job agree in."""

    project: str
    qos: str
    latency_class: LatencyClass
    partitions: tuple[str, ...]
    constraint: str
    gres: tuple[tuple[str, int], ...]
    gpu_mode: GpuMode
    backend: str


class VettedTask(NamedTuple):
    spec: InteractiveSpec
    encoded: bytes
    variant: Variant
    common: Common
    names: StackNames
    pin: Pin = Pin()


def vet_task(given: InteractiveSpec, project: str, qos: str, config: Config) -> VettedTask:
    """It may run in a thread."""
    defaults = config.defaults
    check_toolkits(given.toolkits, config.limits)
    check_strings((), given.env)
    check_labels(given.labels)
    check_rules(given.rules, config)
    check_gpus(given)
    check_machine(given)
    constraints.check(given.constraint)
    partitions = standing.vet_partitions(given.partitions, config)
    time_limit_s = standing.time_limit_or_default(given.time_limit_s, partitions, config)
    standing.check_time_limit(time_limit_s, partitions, config)
    # Or a longer task of the same job could take from this one the only partition that it fits.
    partitions = standing.allowing(time_limit_s, partitions, config)
    common = Common(
        project,
        qos,
        given.latency_class,
        partitions,
        given.constraint,
        tuple(sorted(given.gres.items())),
        given.gpu_mode,
        given.backend,
    )
    variant = Variant(
        name=given.name or _DEFAULT_NAME,
        labels=label_texts(given.labels),
        cpu_millis=given.cpu_millis or round(defaults.cpus * 1000),
        memory_bytes=given.memory_bytes or defaults.memory_bytes,
        time_limit_s=time_limit_s,
        allow_snapshot=given.allow_snapshot,
    )
    spec = replace(
        given,
        name=variant.name,
        cpu_millis=variant.cpu_millis,
        memory_bytes=variant.memory_bytes,
        time_limit_s=variant.time_limit_s,
        idle_stop_s=_or_default(given.idle_stop_s, defaults.idle_stop_s),
        idle_pause_s=_or_default(given.idle_pause_s, defaults.idle_pause_s),
        paused_stop_s=_or_default(given.paused_stop_s, defaults.paused_stop_s),
        project=project,
        qos=qos,
        partitions=partitions,
    )
    names = StackNames(image=spec.image, workspace=spec.workspace, toolkits=spec.toolkits)
    return VettedTask(spec, _encode(spec), variant, common, names)


def _or_default(asked_s: float | None, default_s: float) -> float:
    return default_s if asked_s is None else asked_s


def terms_of(common: Common, first: Variant) -> Terms:
    """Of a job with this one task."""
    return Terms(
        is_array=False,
        cpu_millis=first.cpu_millis,
        memory_bytes=first.memory_bytes,
        time_limit_s=first.time_limit_s,
        backend=common.backend,
        qos=common.qos,
        latency_class=common.latency_class,
        partitions=common.partitions,
        constraint=common.constraint,
        gres=dict(common.gres),
        gpu_mode=common.gpu_mode,
        variants=(first,),
    )


def add_job(
    ctl: Controller,
    owner: Principal,
    new: list[VettedTask],
    keys: dict[str, int],
    *,
    is_array: bool,
    group_size: int,
) -> LiveJob:
    """It enters the queue at once, so that one commit holds it, its keys and its placements."""
    distinct = list({task.encoded: task for task in new}.values())
    places = {task.encoded: place for place, task in enumerate(distinct)}
    first, indices, alike = distinct[0], IndexSet(range(len(new))), len(distinct) == 1
    stacks = {task.names: task.pin for task in distinct}
    numbers, pins = {names: number for number, names in enumerate(stacks)}, list(stacks.values())
    spec = _job_spec(first.spec, str(indices) if is_array else None, alike=alike)
    ctl.last_job_id += 1
    header = Header(
        id=ctl.last_job_id,
        user=owner.user,
        project=first.common.project,
        name=spec.name if all(task.variant.name == spec.name for task in distinct) else None,
        submitted_at=time.time(),
        indices=indices,
        terms=replace(
            terms_of(first.common, first.variant),
            is_array=is_array,
            group_size=group_size,
            worker_task=owner.worker_task,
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
            "project": header.project,
            "key": key,
            "job_id": header.id,
            "task_index": index,
            "task_id": header.id_of(index),
        }
        for key, index in keys.items()
    ]
    if all(pin.is_ready for pin in pins):
        definition = DefineJob(
            job_id=header.id,
            user=header.user,
            project=header.project,
            account=owner.account,
            spec=spec,
            limits=ctl.config.limits,
        )
        recent = Recent(definition, [t.spec for t in distinct], [pin.stack() for pin in pins])
        remember(ctl.recent, recent, sum(map(len, places)) + len(_encode(recent.stacks)))
    job = ctl.jobs[header.id] = LiveJob.without_tasks(header, None, ctl.config)
    job.tasks.ready = IndexSet(range(len(new)))
    job.note_pins(dict(enumerate(pins)))
    on_submitted(ctl.cluster, job.tasks)
    admit(ctl, job, dict(enumerate(pins)), indices)
    ctl.journal.record_job(rows)
    if owner.worker_task:
        ctl.workers_jobs.put_nowait((owner.worker_task, header.id))
    return job


def _job_spec(first: InteractiveSpec, array: str | None, *, alike: bool) -> JobSpec:
    return JobSpec(
        name=first.name,
        labels=first.labels if alike else {},
        interactive=True,
        script=b"",
        array=array,
        image=first.image,
        workspace=first.workspace,
        toolkits=first.toolkits,
        rules=first.rules if alike else NO_RULES,
        disk_bytes=first.disk_bytes if alike else None,
        cpu_millis=first.cpu_millis,
        memory_bytes=first.memory_bytes,
        time_limit_s=first.time_limit_s,
        project=first.project,
        qos=first.qos,
        latency_class=first.latency_class,
        partitions=first.partitions,
        constraint=first.constraint,
        gres=first.gres,
        gpu_mode=first.gpu_mode,
        backend=first.backend,
        preload=first.preload,
    )
