"""What a caller asks of a FnCall, and the call and the workers' spec that this becomes."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from operator import attrgetter
from typing import get_args

from msgspec.structs import replace

from dsec import calls
from dsec.errors import InvalidRequest
from dsec.spec import HOST_IMAGE, GpuMode, InteractiveSpec, LatencyClass
from libdsec import checks
from libdsec.run_args import DSecContainerRunArgs, new_spec
from libdsec.submission import scheduling

_CALL_PATH = re.compile(get_args(calls.CallPath)[1].pattern)


@dataclass(kw_only=True, slots=True)
class DSecFnCallArgs:
    """A short program that keeps no state."""

    code: checks.Data = ""
    # python, shell, c, cpp, or one of the cluster's own.
    language: str = "python"
    stdin: checks.Data = b""
    # By their paths in the folder where it starts.
    files: Mapping[str, checks.Data] = field(default_factory=dict)
    args: Sequence[str] = ()
    # In seconds, without the wait for a worker and without compiling.
    timeout: float | None = 10
    # Kept of each stream: its first half and its last. None is as much as the cluster keeps.
    output_limit_bytes: int | None = None

    # Calls that agree in all the rest share a pool.
    # Python modules that are loaded ahead.
    preload: str | Iterable[str] = ()
    # By default, as many as the cluster has CPUs for.
    max_workers: int | None = None
    # These are as for `DSecContainerRunArgs`, and are about each worker.
    ttl_running_stop: float | timedelta | str = 30
    container_image: str = HOST_IMAGE
    workspace: checks.StrPath | None = None
    toolkits: Sequence[checks.StrPath] = ()
    memory_limit_mb: float | None = None
    cpu_cores_limit: float | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    network_rules: Mapping[str, bool] | Iterable[str] = field(default_factory=dict)
    hide: checks.StrPath | Iterable[checks.StrPath] = ()
    latency_class: LatencyClass = "be"
    project: str | None = None
    qos: str | None = None
    partition: str | Sequence[str] | None = None
    constraint: str | None = None
    gres: str | Mapping[str, int] | None = None
    gpus: int | str | None = None
    gpu_mode: GpuMode = "shared"

    def __post_init__(self) -> None:
        # They are read more than once.
        for name in ("args", "preload", "toolkits", "network_rules", "hide"):
            if isinstance(value := getattr(self, name), Iterator):
                setattr(self, name, tuple(value))


_SHARED = [each.name for each in fields(DSecFnCallArgs) if hasattr(DSecContainerRunArgs, each.name)]
_pool_fields = attrgetter("preload", "max_workers", *_SHARED)


def pool_key(args: DSecFnCallArgs) -> str:
    """Equal for calls that can share workers. It is far cheaper than `worker_spec`."""
    return repr(_pool_fields(args))


def worker_spec(args: DSecFnCallArgs) -> InteractiveSpec:
    """Its folders are still paths."""
    spec = new_spec(DSecContainerRunArgs(**{name: getattr(args, name) for name in _SHARED}))
    try:
        preload = scheduling.modules(args.preload or "")
    except InvalidRequest as error:
        raise InvalidRequest(f"preload: {error}") from None
    return replace(spec, name="fncall", backend="fncall", preload=preload, idle_pause_s=0)


def new_call(args: DSecFnCallArgs) -> calls.FnCall:
    if not isinstance(args, DSecFnCallArgs):
        raise InvalidRequest(f"args must be a DSecFnCallArgs, not {type(args).__name__}")
    if isinstance(args.args, str | bytes) or not isinstance(args.args, Iterable):
        raise InvalidRequest(f"args must be a list, not {type(args.args).__name__}")
    limit = args.output_limit_bytes
    return calls.FnCall(
        language=checks.word("language", args.language),
        code=checks.data("code", args.code),
        files=_files(args.files) if args.files else {},
        args=tuple(checks.text("each of args", word) for word in args.args),
        stdin=checks.data("stdin", args.stdin or b""),
        timeout_s=checks.timeout_s(args.timeout),
        output_bytes=None
        if limit is None
        else checks.integer("output_limit_bytes", limit, 0, 2**53),
    )


def _files(given: object) -> dict[str, bytes]:
    if not isinstance(given, Mapping):
        raise InvalidRequest(
            f"files must be a dict of paths and contents, not {type(given).__name__}"
        )
    files = {}
    for name, content in given.items():
        path = checks.word("a path in files", name).removeprefix("./")
        if not _CALL_PATH.match(path):
            raise InvalidRequest(f"files: {path!r} must be a relative path, such as data/input.txt")
        files[path] = checks.data(f"files[{path!r}]", content)
    return files
