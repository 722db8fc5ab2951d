"""Reads the options that say when, where and on whose share a job runs.

As in sbatch an empty value asks for nothing, so `-p ''` undoes a directive.
"""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import get_args

from msgspec.structs import replace

from dsec.api import Scheduling, Submission
from dsec.errors import InvalidRequest
from dsec.spec import Dependencies, GpuMode, JobSpec, is_gpu
from libdsec.submission import values
from libdsec.submission.settings import Settings

_GRES = r"(?:gres[/:])?([a-z][\w.-]*(?::[\w.+-]+?)??)(?:[:=](\d{1,15})([kmgtp]?))?"
_MAX_GRES_COUNT = 10**15
_LATEST_BEGIN_S = 2**37


def with_scheduling(spec: JobSpec, settings: Settings, warn: Callable[[str], None]) -> JobSpec:
    settings.get("dependency", lambda value: _warn_of_bare_ids(value, warn))
    return replace(
        spec,
        project=settings.get("account", one_name) or None,
        qos=settings.get("qos", one_name) or None,
        latency_class=settings.get("latency_class", values.latency_class) or "be",
        begin_at=settings.get("begin", begin_at),
        dependencies=settings.get("dependency", dependencies) or Dependencies(),
        partitions=settings.get("partition", names) or (),
        constraint=settings.get("constraint", one_name) or "",
        gres=with_gpus(
            settings.get("gres", gres) or {},
            *(settings.get(key, gpus) or {} for key in ("gpus", "gpus_per_node", "gpus_per_task")),
        ),
        gpu_mode=settings.get("gpu_mode", gpu_mode) or "shared",
    )


def cron(value: object) -> str:
    from dsec.cron import Cron, local_zone  # Few jobs have one, and dsub must start fast.

    Cron(text := values.filled(value), local_zone())
    return text


def on_schedule(submission: Submission, cron: str) -> Scheduling:
    from dsec.cron import local_zone

    return Scheduling(cron=cron, time_zone=local_zone(), submission=submission)


def one_name(value: object) -> str:
    return values.name(value).strip()


def names(value: object) -> tuple[str, ...]:
    words = map(one_name, _joined(value).split(","))
    return tuple(dict.fromkeys(word for word in words if word))


def _joined(value: object) -> str:
    return ",".join(map(values.text, values.several(value)))


def begin_at(value: object) -> float:
    from libdsec.moments import parse_moment

    now = datetime.now(UTC)
    try:
        if isinstance(value, timedelta):
            value = now + value
        elif not isinstance(value, datetime):
            value = parse_moment(values.text(value), now, ahead=True)
        if (seconds := value.timestamp()) <= _LATEST_BEGIN_S:
            return max(seconds, 0)
    except (OverflowError, ValueError):
        pass
    raise InvalidRequest(f"{value} is too far from now")


def dependencies(value: object) -> Dependencies:
    from dsec.dependencies import parse_dependencies

    return parse_dependencies(_joined(value))


def _warn_of_bare_ids(value: object, warn: Callable[[str], None]) -> None:
    if isinstance(value, str) and (found := re.search(r"(after(?!any)\w*):[\d_:]+,(\d+)", value)):
        kind, job = found.groups()
        warn(f"--dependency: as in Slurm, the bare {job} is afterany:{job}, and not {kind}:{job}")


def gres(value: object) -> dict[str, int]:
    """From `NAME[[:TYPE]:COUNT],...`, or from counts by `NAME[:TYPE]`."""
    if isinstance(value, Mapping):
        value = [f"{values.filled(name)}:{_count(count)}" for name, count in value.items()]
    counts: dict[str, int] = {}
    for item in names(value):
        if item.lower() == "none":
            continue
        if not (match := re.fullmatch(_GRES, item, re.ASCII | re.IGNORECASE)):
            raise InvalidRequest(f"{item!r} is not NAME[[:TYPE]:COUNT], such as license:2")
        unit = 1024 ** " kmgtp".index((match[3] or " ").lower())
        counts[match[1]] = _count(int(match[2] or 1) * unit)
    return {name: count for name, count in counts.items() if count}


def gpus(value: object) -> dict[str, int]:
    """From `[TYPE:]COUNT,...`."""
    items = names(str(value) if type(value) is int else value)
    for item in items:
        if not re.fullmatch(r"([\w.+-]+:)?\d{1,4}", item, re.ASCII):
            raise InvalidRequest(f"{item!r} is not [TYPE:]COUNT, such as 1 or h100:2")
    return gres([f"gpu:{item}" for item in items])


def with_gpus(counts: dict[str, int], *more: dict[str, int]) -> dict[str, int]:
    """A task is one script on one node, so every way to ask for GPUs must give the same."""
    own = {name: count for name, count in counts.items() if is_gpu(name)}
    first, *others = [asked for asked in (own, *more) if asked] or [{}]
    if any(asked != first for asked in others):
        raise InvalidRequest("GPUs are asked for twice, in ways that differ; keep one")
    return counts | first


def gpu_mode(value: object) -> GpuMode:
    modes: tuple[GpuMode, ...] = get_args(GpuMode)
    return values.one_of(*modes)(value)


def modules(value: object) -> tuple[str, ...]:
    for name in (found := names(value)):
        if not all(map(str.isidentifier, name.split("."))):
            raise InvalidRequest(f"{name!r} is not a module's name, such as numpy or scipy.linalg")
    return found


def _count(value: object) -> int:
    return values.integer(0, _MAX_GRES_COUNT)(value)
