"""What a caller asks of a sandbox, and the spec that this becomes."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

import msgspec

from dsec.errors import InvalidRequest
from dsec.network_rules import read_rules
from dsec.spec import HOST_IMAGE, USUAL_VM, FullVM, GpuMode, InteractiveSpec, LatencyClass, Rules
from dsec.units import MIB, parse_time_limit
from libdsec import checks
from libdsec.submission import scheduling, values
from libdsec.submission.stack import name_or_folder

_Value = TypeVar("_Value")
_Args = TypeVar("_Args", bound="DSecContainerRunArgs")
# Seconds, or text as `dsub --time` takes it.
_Time = float | timedelta | str

_MAX_SECONDS = 10 * 365 * 86400


@dataclass(kw_only=True, slots=True)
class DSecContainerRunArgs:
    """A container sandbox. What is None takes the cluster's default, or the image's."""

    # `host`, a name, or a registry's reference, which is imported at its first use.
    container_image: str = HOST_IMAGE
    # Each is a name or a local folder. A workspace's appears at /workspace, a toolkit's at /.
    workspace: checks.StrPath | None = None
    toolkits: Sequence[checks.StrPath] = ()
    # The sandbox may run `dsnap pack self NAME`.
    allow_snapshot: bool = False
    # Limits, not reservations. A megabyte is 2**20 bytes.
    memory_limit_mb: float | None = None
    cpu_cores_limit: float | None = None
    # The time without a call after which the sandbox is stopped, or paused. Zero is never.
    ttl_running_stop: _Time | None = None
    ttl_running_pause: _Time | None = None
    # The time in one pause after which it is stopped.
    ttl_paused_stop: _Time | None = None
    # What it may reach: services, hosts and addresses, each True or False, or as `--network`.
    network_rules: Mapping[str, bool] | Iterable[str] = field(default_factory=dict)
    # Paths that not even root inside can change, or read. Relative ones start at `workdir`.
    protect: checks.StrPath | Iterable[checks.StrPath] = ()
    hide: checks.StrPath | Iterable[checks.StrPath] = ()
    # What it may write. Zero is no bound.
    disk_limit_mb: float | None = None
    # NAME or UID, with :GROUP if wanted.
    init_user: str | int | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    workdir: checks.StrPath | None = None
    name: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    # Of all the time that it runs. Zero is no limit.
    time_limit: _Time | None = None
    # Best effort, or latency sensitive: then its CPUs are reserved, and others give way to it.
    latency_class: LatencyClass = "be"
    # As `dsub` takes -A, -q, -p, -C and --gres.
    project: str | None = None
    qos: str | None = None
    partition: str | Sequence[str] | None = None
    constraint: str | None = None
    gres: str | Mapping[str, int] | None = None
    # A number, or as `dsub` takes --gpus.
    gpus: int | str | None = None
    gpu_mode: GpuMode = "shared"


@dataclass(kw_only=True, slots=True)
class DSecMicroVMRunArgs(DSecContainerRunArgs):
    """A sandbox with a kernel of its own, on the same images as a container."""


@dataclass(kw_only=True, slots=True)
class DSecVMRunArgs(DSecContainerRunArgs):
    """A whole machine with a screen. `container_image` names its disk, from `dimage disk`."""

    # Its system starts `dsec-agent --guest`, which commands and files need.
    has_agent: bool = True
    # With no agent, the ports that `http` and `forward` can reach.
    ports: Sequence[int] = ()


def of_kind(args: object, kind: type[_Args]) -> _Args:
    """So that `run_microvm` never gives a container."""
    if args is None:
        return kind()
    if not isinstance(args, kind):
        raise InvalidRequest(f"args must be a {kind.__name__}, not {type(args).__name__}")
    return args


def new_spec(args: DSecContainerRunArgs) -> InteractiveSpec:
    """Its folders are still paths."""
    if not isinstance(args, DSecContainerRunArgs):
        raise InvalidRequest(f"args must be a DSecContainerRunArgs, not {type(args).__name__}")
    vm = _full_vm(args) if isinstance(args, DSecVMRunArgs) else None
    return InteractiveSpec(
        backend="vm" if vm else "microvm" if isinstance(args, DSecMicroVMRunArgs) else "container",
        vm=vm or USUAL_VM,
        name=checks.text("name", args.name or ""),
        labels=checks.pairs("labels", args.labels or {}),
        image=checks.word("container_image", args.container_image).removeprefix("docker://"),
        workspace=None if args.workspace is None else _part("workspace", args.workspace),
        toolkits=_toolkits(args.toolkits or ()),
        allow_snapshot=checks.switch("allow_snapshot", args.allow_snapshot),
        env=checks.pairs("env", args.env or {}),
        workdir=None if args.workdir is None else _workdir(args.workdir),
        user=None if args.init_user is None else checks.user("init_user", args.init_user),
        rules=Rules(
            network=network_rules(args.network_rules),
            protect=ruled_paths("protect", args.protect),
            hide=ruled_paths("hide", args.hide),
        ),
        disk_bytes=_scaled("disk_limit_mb", args.disk_limit_mb, 0, 2**30, MIB),
        cpu_millis=_scaled("cpu_cores_limit", args.cpu_cores_limit, 0.01, 10**6, 1000),
        memory_bytes=_scaled("memory_limit_mb", args.memory_limit_mb, 4, 2**30, MIB),
        time_limit_s=_time_limit_s(args.time_limit),
        idle_stop_s=_seconds("ttl_running_stop", args.ttl_running_stop),
        idle_pause_s=_seconds("ttl_running_pause", args.ttl_running_pause),
        paused_stop_s=_seconds("ttl_paused_stop", args.ttl_paused_stop),
        latency_class=_parsed("latency_class", args.latency_class, values.latency_class) or "be",
        project=_parsed("project", args.project, scheduling.one_name) or None,
        qos=_parsed("qos", args.qos, scheduling.one_name) or None,
        partitions=_parsed("partition", args.partition, scheduling.names) or (),
        constraint=_parsed("constraint", args.constraint, scheduling.one_name) or "",
        gres=scheduling.with_gpus(
            _parsed("gres", args.gres, scheduling.gres) or {},
            _parsed("gpus", args.gpus, scheduling.gpus) or {},
        ),
        gpu_mode=_parsed("gpu_mode", args.gpu_mode, scheduling.gpu_mode) or "shared",
    )


def _full_vm(args: DSecVMRunArgs) -> FullVM:
    if not isinstance(args.ports, Sequence) or isinstance(args.ports, str | bytes):
        raise InvalidRequest(f"ports must be a list of numbers, not {type(args.ports).__name__}")
    ports = tuple(checks.integer("ports", port, 1, 65535) for port in args.ports)
    if checks.switch("has_agent", args.has_agent):
        return USUAL_VM  # It reaches every port.
    return FullVM(has_agent=False, ports=ports)


def encode_spec(spec: InteractiveSpec) -> bytes:
    """As JSON, by which equal ones are told."""
    encoded = msgspec.json.encode(spec)
    try:
        # The controller would refuse the whole request, and with it other callers' sandboxes.
        msgspec.json.decode(encoded, type=InteractiveSpec)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"bad DSecContainerRunArgs: {error}") from None
    return encoded


def _parsed(what: str, value: object, parse: Callable[[object], _Value]) -> _Value | None:
    try:
        return None if value is None else parse(value)
    except InvalidRequest as error:
        raise InvalidRequest(f"{what}: {error}") from None


def _part(what: str, value: object) -> str:
    checks.word(what, value)
    try:
        return name_or_folder(value)
    except InvalidRequest as error:
        raise InvalidRequest(f"{what}: {error}") from None


def _toolkits(value: object) -> tuple[str, ...]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InvalidRequest(f"toolkits must be a list, not {type(value).__name__}")
    return tuple(_part("toolkits", each) for each in value)


def _workdir(value: object) -> str:
    if not (workdir := checks.word("workdir", value)).startswith("/"):
        raise InvalidRequest(f"workdir must be an absolute path, not {workdir!r}")
    return workdir


def _scaled(what: str, value: object, low: float, high: float, unit: int) -> int | None:
    return None if value is None else round(checks.number(what, value, low, high) * unit)


def _seconds(what: str, value: object) -> float | None:
    if isinstance(value, str):
        try:
            value = parse_time_limit(value)
        except InvalidRequest as error:
            raise InvalidRequest(f"{what}: {error}") from None
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if value is None or value == math.inf:
        return None if value is None else 0
    return checks.number(what, value, 0, _MAX_SECONDS)


def _time_limit_s(value: object) -> int | None:
    seconds = _seconds("time_limit", value)
    return None if seconds is None else math.ceil(seconds)


def network_rules(value: object) -> dict[str, bool]:
    return _parsed("network_rules", value, read_rules) or {}


def ruled_paths(what: str, value: object) -> tuple[str, ...]:
    return _parsed(what, value, values.ruled_paths) or ()
