"""Checks a submission by itself, and fills in the cluster's defaults. It may run in a thread."""

import os
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import msgspec
from msgspec.structs import replace

from dsec import constraints
from dsec.allowlist import resolve
from dsec.api import CREATE, Submission
from dsec.config import Config, Limits
from dsec.dsecctld import standing
from dsec.dsecctld.identity import Principal
from dsec.dsecctld.images.names import vet_name
from dsec.dsecctld.images.pins import HOST_NAMES
from dsec.dsecctld.jobs import RowLimits, Terms
from dsec.dsecctld.sizes import check_size, check_sizes, check_toolkits
from dsec.errors import InvalidRequest, LimitExceeded, PermissionDenied
from dsec.indices import IndexSet
from dsec.languages import python_of
from dsec.services import known_services
from dsec.spec import HOST_IMAGE, InteractiveSpec, JobSpec, Row, Rules, is_gpu
from dsec.stacks import StackNames

# Rows that each bring other keys must not make the list of columns as long as the manifest.
_MAX_COLUMNS = 4096

NOT_SEALED = (
    "a host job writes to the host's folders, and has no layer of its own;"
    " submit it with --image host to get a sealed job"
)

decode_row = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass(frozen=True, slots=True)
class Vetted:
    spec: JobSpec
    # Its different stacks, by number. A host job has none.
    stacks: list[StackNames]
    # The name for each task's snapshot, or for none.
    snapshots: list[str]
    indices: IndexSet
    terms: Terms
    manifest_columns: list[str]
    row_limits: RowLimits | None


def vet(submission: Submission, principal: Principal, config: Config, home: Path) -> Vetted:
    """Its project and QoS have been chosen."""
    spec, rows, defaults = submission.spec, submission.rows, config.defaults
    standing.check_nice(spec.nice, principal)
    if spec.interactive:
        raise InvalidRequest(f"an interactive task is not submitted; create it at {CREATE.path}")
    if spec.foreground and spec.retries:
        raise InvalidRequest("a foreground task runs once, so it takes no retries")
    indices = _indices(spec, config.limits)
    check_sizes(spec, config.limits)
    if spec.network == "host" and spec.rules.network:
        raise InvalidRequest("a job on the host's network can't have network rules")
    check_rules(spec.rules, config)
    check_gpus(spec)
    _check_reaches_cluster(spec, config)
    host_uid = _host_uid(spec, principal, home)
    columns = _check_rows(spec, rows, indices, config.limits)
    stacks, stack_numbers = _stacks(spec, rows, config.limits)
    snapshots = _snapshot_names(spec, rows, indices)
    _check_backend(spec, bool(snapshots))

    cpu_millis = spec.cpu_millis or round(defaults.cpus * 1000)
    memory_bytes = spec.memory_bytes or defaults.memory_bytes
    assert spec.qos
    constraints.check(spec.constraint)
    partitions = standing.vet_partitions(spec.partitions, config)
    time_limit_s = standing.time_limit_or_default(spec.time_limit_s, partitions, config)
    limits = RowLimits(
        memory_bytes=_per_row([row.memory_bytes for row in rows], memory_bytes),
        time_limit_s=_per_row([row.time_limit_s for row in rows], time_limit_s),
        stack_numbers=stack_numbers if len(stacks) > 1 else [],
    )
    terms = Terms(
        is_array=spec.array is not None,
        cpu_millis=cpu_millis,
        memory_bytes=memory_bytes,
        time_limit_s=time_limit_s,
        backend=spec.backend,
        nodelist=spec.nodelist,
        exclude=spec.exclude,
        host_uid=host_uid,
        qos=spec.qos,
        latency_class=spec.latency_class,
        partitions=partitions,
        constraint=spec.constraint,
        gres=spec.gres,
        gpu_mode=spec.gpu_mode,
        begin_at=spec.begin_at,
        dependencies=spec.dependencies,
        nice=spec.nice,
        throttle=spec.throttle,
        retries=spec.retries,
        requeue=spec.requeue,
        comment=spec.comment,
        labels=label_texts(spec.labels),
        largest_row_bytes=max((len(row.data) for row in rows), default=0),
        oversubscribe=spec.oversubscribe,
        foreground=spec.foreground is not None,
        sealed=spec.sealed,
        stack_count=stack_count(stacks),
        snapshot=bool(snapshots),
        allow_snapshot=spec.allow_snapshot,
        allow_sandboxes=spec.allow_sandboxes,
    )
    return Vetted(
        replace(
            spec,
            cpu_millis=cpu_millis,
            memory_bytes=memory_bytes,
            time_limit_s=time_limit_s,
            partitions=partitions,
        ),
        stacks,
        snapshots,
        indices,
        terms,
        columns,
        limits if limits != RowLimits() else None,
    )


def check_rules(rules: Rules, config: Config) -> None:
    if rules.network:
        resolve(rules.network, known_services(config.services))


def check_gpus(spec: JobSpec | InteractiveSpec) -> None:
    if spec.gpu_mode == "exclusive" and not any(map(is_gpu, spec.gres)):
        raise InvalidRequest("an exclusive GPU mode needs --gpus, or gpus= in Python")


def _check_reaches_cluster(spec: JobSpec, config: Config) -> None:
    if spec.allow_sandboxes and not config.controller.listen:
        raise InvalidRequest(
            "--allow-sandboxes needs `listen` under both [controller] and [node] in dsec.toml,"
            " since a task reaches the cluster by TCP"
        )
    if spec.allow_sandboxes and not (spec.network == "host" or spec.rules.network):
        raise InvalidRequest(
            "--allow-sandboxes needs a way to the controller and the nodes;"
            " add --network host, or rules for their addresses"
        )


def _check_backend(spec: JobSpec, has_snapshots: bool) -> None:
    check_machine(spec)
    if spec.backend != "fncall":
        if spec.preload:
            raise InvalidRequest("--preload needs --backend fncall")
        return
    if spec.preload and not python_of(spec.script):
        raise InvalidRequest("--preload needs a script that starts like #!/usr/bin/env python3")
    lacking = {
        "be a host job": not spec.sealed,
        "have a snapshot": has_snapshots or spec.allow_snapshot,
        "have sandboxes": spec.allow_sandboxes,
        "have output files; dlog has its output": spec.output or spec.error,
        "have a writable bind; add :ro": not all(bind.read_only for bind in spec.binds),
        "have a bind in /tmp or /dev/shm, which are emptied": any(
            f"{bind.target}/".startswith(("/tmp/", "/dev/shm/")) for bind in spec.binds
        ),
        "be on the host's network": spec.network == "host",
    }
    for what in filter(lacking.get, lacking):
        raise InvalidRequest(f"a FnCall leaves nothing behind, so it can't {what}")


def check_machine(spec: JobSpec | InteractiveSpec) -> None:
    """What a virtual machine can't be given."""
    if spec.backend not in ("microvm", "vm"):
        return
    lacking: dict[str, object] = {"have a GPU of the host's": any(map(is_gpu, spec.gres))}
    if isinstance(spec, JobSpec):
        lacking |= {
            "be a host job": not spec.sealed,
            "have output files; dlog has its output": spec.output or spec.error,
            "have a bind; use a workspace or dcp": spec.binds,
            "be on the host's network; give it network rules": spec.network == "host",
        }
    if spec.backend == "vm":
        lacking |= {
            "boot the image host; import a disk with `dimage disk`": spec.image == HOST_IMAGE,
            "have a workspace or a toolkit; upload the files": spec.workspace or spec.toolkits,
            "have file rules": spec.rules.protect or spec.rules.hide,
        }
    for what in filter(lacking.get, lacking):
        raise InvalidRequest(f"a {'full VM' if spec.backend == 'vm' else 'microVM'} can't {what}")


def label_texts(labels: dict[str, str]) -> tuple[str, ...]:
    return tuple(f"{key}={value}" for key, value in labels.items())


def stack_count(stacks: list[StackNames]) -> int:
    """For `Terms`."""
    return 0 if stacks == [HOST_NAMES] else len(stacks)


def _stacks(spec: JobSpec, rows: list[Row], limits: Limits) -> tuple[list[StackNames], list[int]]:
    """The different stacks, and the number of each row's among them."""
    if spec.image is None:
        parts: list[JobSpec | Row] = [spec, *rows]
        if spec.allow_snapshot or any(part.snapshot is not None for part in parts):
            raise InvalidRequest(f"the job can't have snapshots: {NOT_SEALED}")
        if any(part.image or part.workspace or part.toolkits for part in parts):
            raise InvalidRequest("a host job has no image, workspace or toolkit")
        return [], []
    found: dict[StackNames, int] = {}
    numbers = []
    for row in rows or [Row(data=msgspec.Raw())]:
        names = StackNames(
            image=spec.image if row.image is None else row.image,
            workspace=spec.workspace if row.workspace is None else row.workspace,
            toolkits=spec.toolkits if row.toolkits is None else row.toolkits,
        )
        numbers.append(found.setdefault(names, len(found)))
    for names in found:
        check_toolkits(names.toolkits, limits)
    return list(found), numbers


def _snapshot_names(spec: JobSpec, rows: list[Row], indices: IndexSet) -> list[str]:
    if spec.snapshot is None and all(row.snapshot is None for row in rows):
        return []
    first_with: dict[str, int] = {}
    for index, row in zip_longest(indices, rows):
        name = spec.snapshot if row is None or row.snapshot is None else row.snapshot
        if name is None:
            raise InvalidRequest(f"row {index} has no name for its snapshot, and others have")
        if (other := first_with.setdefault(vet_name(name), index)) != index:
            raise InvalidRequest(
                f"tasks {other} and {index} would both name their snapshot {name!r};"
                " give each its own, with a {column} of the manifest"
            )
    return list(first_with)


def _per_row(values: list[int | None], default: int) -> list[int]:
    if values.count(None) == len(values):
        return []
    return [default if value is None else value for value in values]


def _indices(spec: JobSpec, limits: Limits) -> IndexSet:
    indices = IndexSet([0]) if spec.array is None else IndexSet.parse(spec.array)
    if not indices:
        raise InvalidRequest("the array has no index")
    if len(indices) > limits.array_tasks:
        raise LimitExceeded(
            f"the array has {len(indices):,} tasks, and the limit is {limits.array_tasks:,}"
            " (limits.array_tasks); split it into several jobs"
        )
    return indices


def _host_uid(spec: JobSpec, principal: Principal, home: Path) -> int | None:
    """The user as whom the job touches the host's files, if it does."""
    paths = [("the bind", bind.source) for bind in spec.binds]
    paths += [("the output file", path) for path in (spec.output, spec.error) if path]
    if not spec.sealed:
        if not (spec.workdir and spec.submit_dir):
            raise InvalidRequest("a host job needs both workdir and submit_dir")
        paths += [("the working folder", spec.workdir), ("the submit folder", spec.submit_dir)]
    for what, path in paths:
        if Path(os.path.normpath("/" + path.lstrip("/"))).is_relative_to(home):
            raise InvalidRequest(
                f"{what} {path!r} is inside the cluster's own folder, which no task may see"
            )
    if not paths:
        return None
    if principal.account is None:
        lack = f"{principal.user} has no Unix account here"
        if principal.project:
            lack = "this token has no Unix account (see `dproject token create --host-access`)"
        raise PermissionDenied(
            f"{lack}, so only a sealed job without binds or output files is possible"
        )
    return principal.account.uid


def _check_rows(spec: JobSpec, rows: list[Row], indices: IndexSet, limits: Limits) -> list[str]:
    """Returns the manifest's columns, in the order that they first appear."""
    if not rows:
        if spec.inputs:
            raise InvalidRequest("an input is a field of a manifest row, and there is no manifest")
        return []
    if len(rows) != len(indices):
        raise InvalidRequest(f"the job has {len(indices):,} tasks, but {len(rows):,} manifest rows")
    wanted = {file.column for file in spec.inputs}
    columns: dict[str, None] = {}
    for index, row in zip(indices, rows, strict=True):
        if len(row.data) > limits.row_bytes:
            check_size(f"row {index}", len(row.data), limits.row_bytes, "limits.row_bytes")
        try:
            fields = decode_row(str(row.data, "utf-8")).keys()
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidRequest(f"row {index} is not a JSON object: {error}") from None
        if not wanted <= fields:
            raise InvalidRequest(
                f"row {index} has no column {min(wanted - fields)!r} for its input"
            )
        if not fields <= columns.keys():
            columns |= dict.fromkeys(fields)
            if len(columns) > _MAX_COLUMNS:
                raise LimitExceeded(f"at row {index} the manifest has over {_MAX_COLUMNS} columns")
    return list(columns)
