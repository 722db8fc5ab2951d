"""Builds a `Submission` from a script, its directives and the caller's options."""

import os
import re
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar, Unpack, get_args

from msgspec.structs import replace

from dsec.api import Submission
from dsec.errors import InvalidRequest
from dsec.indices import IndexSet
from dsec.spec import Backend, Foreground, JobSpec, Row, Rules
from libdsec.submission import paths, scheduling, values
from libdsec.submission.directives import read_directives
from libdsec.submission.environment import exported
from libdsec.submission.options import StrPath, SubmitOptions, check_keywords
from libdsec.submission.script import Script, open_script, run_arguments, wrap_command
from libdsec.submission.settings import Setting, Settings
from libdsec.submission.stack import StackOptions, takes_column

_Item = TypeVar("_Item")
Warn = Callable[[str], None]


class Prepared(NamedTuple):
    """A submission, and how dsub should answer: directives may set that too."""

    submission: Submission
    wait: bool
    parsable: bool
    cron: str | None
    # The options that a flag or a directive set.
    chosen: Container[str]


def build_submission(
    script: StrPath | None = None, args: Sequence[str] = (), **options: Unpack[SubmitOptions]
) -> Submission:
    """What `dsub [OPTIONS] SCRIPT [ARGS]` would send, with each folder still a path.

    Its warnings become `UserWarning`s.
    """
    check_keywords(options)
    notes: list[str] = []
    submission = prepare(script, args, options, notes.append).submission
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return submission


def prepare(
    source: StrPath | Script | None, args: Sequence[str], options: Mapping[str, object], warn: Warn
) -> Prepared:
    given = [Setting(key, value) for key, value in options.items() if value is not None]
    script = _script(source, Settings((), given))
    settings = Settings([] if source is None else read_directives(script, warn), given)
    stack = StackOptions(settings, warn)
    spec = stack.for_job(_base_spec(script, args, settings))
    spec = scheduling.with_scheduling(_with_resources(spec, settings), settings, warn)
    spec, rows = _with_tasks(spec, settings, stack, warn)
    spec = _with_host_files(spec, settings, warn)
    _warn_of_shared_files(spec, warn)
    submission = Submission(spec=spec, rows=rows, test_only=_is_on(settings, "test_only"))
    wait, parsable = _is_on(settings, "wait"), _is_on(settings, "parsable")
    return Prepared(submission, wait, parsable, settings.get("cron", scheduling.cron), settings)


def prepare_foreground(
    argv: Sequence[str], options: Mapping[str, object], foreground: Foreground, warn: Warn
) -> JobSpec:
    """The job of drun: one task that runs `argv`, once."""
    settings = Settings((), [Setting(k, v) for k, v in options.items() if v is not None])
    stack = StackOptions(settings, warn)
    spec = stack.for_job(_base_spec(run_arguments(argv[0]), argv, settings))
    spec = _with_resources(replace(spec, foreground=foreground, requeue=False), settings)
    spec, _ = _with_tasks(scheduling.with_scheduling(spec, settings, warn), settings, stack, warn)
    return _with_host_files(spec, settings, warn)


def _warn_of_shared_files(spec: JobSpec, warn: Warn) -> None:
    if spec.array is None or spec.array.isdecimal() or spec.append_output:
        return
    for flag, pattern in (("--output", spec.output), ("--error", spec.error)):
        symbols = set(re.findall(r"%[0-9]*(.)", pattern or ""))
        if pattern not in (None, os.devnull) and not symbols & set("ajJ"):
            warn(
                f"{flag} has no %a or %j, so the tasks will overwrite each other's output; "
                "add one, or use --open-mode append"
            )


def _is_on(settings: Settings, key: str) -> bool:
    return bool(settings.get(key, values.switch))


def _script(source: StrPath | Script | None, given: Settings) -> Script:
    wrapped = given.get("wrap", lambda command: wrap_command(values.os_text(command)))
    if wrapped and source is not None:
        raise InvalidRequest("give a script or --wrap, not both; quote a command that has spaces")
    if wrapped:
        return wrapped
    if source is None:
        raise InvalidRequest("give a script, or a command with --wrap")
    return source if isinstance(source, Script) else open_script(values.os_text(source))


def _base_spec(script: Script, args: Sequence[str], settings: Settings) -> JobSpec:
    if isinstance(args, str):
        raise InvalidRequest("the script's arguments are a list, not one string")
    network = settings.get("network", values.network)
    return JobSpec(
        name=settings.get("job_name", values.name) or script.name,
        comment=settings.get("comment", values.name) or "",
        labels=dict(settings.every("label", values.labels)),
        script=script.body,
        args=tuple(map(values.text, args)),
        submit_host=os.uname().nodename,
        backend=settings.get("backend", values.one_of(*get_args(Backend))) or "container",
        preload=settings.get("preload", scheduling.modules) or (),
        network="host" if network == "host" else "none",
        rules=Rules(
            network=network if isinstance(network, dict) else {},
            protect=values.ruled_paths(settings.every("protect", values.globs)),
            hide=values.ruled_paths(settings.every("hide", values.globs)),
        ),
        disk_bytes=settings.get("disk", values.disk_bytes),
        inputs=_last_of_each(settings.every("input", values.inputs), lambda file: file.path),
        collect=_last_of_each(settings.every("collect", values.globs), str),
        nice=settings.get("nice", values.nice) or 0,
        hold=_is_on(settings, "hold"),
        requeue=settings.get("requeue", values.switch) is not False,
        retries=settings.get("retries", values.integer(0, 100)) or 0,
        nodelist=settings.get("nodelist", values.node_names) or (),
        exclude=settings.get("exclude", values.node_names) or (),
    )


def _last_of_each(items: list[_Item], key: Callable[[_Item], str]) -> tuple[_Item, ...]:
    return tuple({key(item): item for item in items}.values())


def _takes_column(settings: Settings, key: str) -> bool:
    return key in settings and takes_column(settings.last(key).value)


def _with_resources(spec: JobSpec, settings: Settings) -> JobSpec:
    settings.get("nodes", values.one_node)
    settings.get("ntasks", values.one_task)
    cpu_millis = settings.get("cpus_per_task", values.cpu_millis)
    memory_bytes = time_limit_s = None
    if per_cpu_bytes := settings.get("mem_per_cpu", values.size_bytes):
        # The product needs the number of CPUs now, so the cluster's default can't apply.
        cpu_millis = cpu_millis or 1000
        memory_bytes = max(per_cpu_bytes * cpu_millis // 1000, values.MIN_MEMORY_BYTES)
    elif not _takes_column(settings, "mem"):
        memory_bytes = settings.get("mem", values.memory_bytes)
    if not _takes_column(settings, "time"):
        time_limit_s = settings.get("time", values.time_limit_s)
    return replace(
        spec,
        cpu_millis=cpu_millis,
        memory_bytes=memory_bytes,
        time_limit_s=time_limit_s,
        warning=settings.get("signal", values.warning_signal),
        oversubscribe=_is_on(settings, "oversubscribe"),
    )


def _with_tasks(
    spec: JobSpec, settings: Settings, stack: StackOptions, warn: Warn
) -> tuple[JobSpec, list[Row]]:
    indices, throttle = settings.get("array", values.array) or (None, 0)
    templates = {key: settings.last(key) for key in ("mem", "time") if _takes_column(settings, key)}
    rows: list[Row] = []
    if "manifest" in settings:
        from libdsec.submission.manifest import manifest_rows  # A plain job starts faster without.

        columns = [file.column for file in spec.inputs]
        manifest = settings.last("manifest").value
        rows = manifest_rows(manifest, indices, columns, templates, warn, stack)
        indices = indices or IndexSet(range(len(rows)))
    elif spec.inputs or templates:
        setting = settings.last("input") if spec.inputs else next(iter(templates.values()))
        raise InvalidRequest(f"{setting} names a column, so it needs a --manifest")
    elif "array" in settings and indices is None:
        raise InvalidRequest(f"{settings.last('array')} needs indices, such as 0-99%{throttle}")
    return replace(spec, array=str(indices) if indices else None, throttle=throttle), rows


def _with_host_files(spec: JobSpec, settings: Settings, warn: Warn) -> JobSpec:
    """The folders, files and variables that the job takes from the submitter."""
    environment = partial(exported, sealed=spec.sealed, warn=warn)
    env = settings.get("export", environment)
    if spec.sealed:
        submit_dir = base = default_output = None
        workdir = settings.get("chdir", paths.sandbox_path)
    else:
        submit_dir = paths.current_folder()
        workdir = base = settings.get("chdir", paths.host_folder) or submit_dir
        default_name = "dsec-%A_%a.out" if spec.array else "dsec-%j.out"
        default_output = None if spec.foreground else paths.file_pattern(default_name, base, warn)
        env = environment("ALL") if env is None else env
    pattern = partial(paths.file_pattern, base=base, warn=warn)
    binds = settings.every("bind", partial(paths.binds, sealed=spec.sealed))
    return replace(
        spec,
        env=env or {},
        workdir=workdir,
        submit_dir=submit_dir,
        binds=_last_of_each(binds, lambda bind: bind.target),
        output=settings.get("output", pattern) or default_output,
        error=settings.get("error", pattern),
        append_output=settings.get("open_mode", values.one_of("append", "truncate")) == "append",
    )
