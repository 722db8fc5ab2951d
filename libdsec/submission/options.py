"""Every option of a submission, declared once for flags, directives and the SDK's keywords."""

import os
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Annotated, Literal, NamedTuple, TypedDict

StrPath = str | os.PathLike[str]


class Flag(NamedTuple):
    help: str
    # None for a switch, which takes no value.
    metavar: str | None = None
    letter: str | None = None
    repeats: bool = False
    # The value is optional, so it must be joined on with `=`. This stands for a missing one.
    bare_value: str | None = None


class SubmitOptions(TypedDict, total=False):
    """dsub's long flags. Each takes the flag's text, or a Python value; None leaves it unset."""

    array: Annotated[
        str | Iterable[int] | None,
        Flag("One task per index: 0-99, 1,5,9 or 0-99:2. %N runs N at most.", "INDICES", "a"),
    ]
    manifest: Annotated[
        StrPath | Iterable[Mapping[str, object]] | None,
        Flag("One task per row of a JSON Lines, JSON, CSV or TSV file, gzipped or not.", "FILE"),
    ]
    wrap: Annotated[str | None, Flag("Run this with /bin/sh, in place of a script.", "CMD")]
    job_name: Annotated[str | None, Flag("By default, the script's name.", "NAME", "J")]
    comment: Annotated[str | None, Flag("A note that is kept with the job.", "TEXT")]
    label: Annotated[
        str | Iterable[str] | Mapping[str, str] | None, Flag("Tag the job.", "K=V", repeats=True)
    ]

    cpus_per_task: Annotated[str | float | None, Flag("CPUs; a fraction works too.", "N", "c")]
    mem: Annotated[
        str | float | None, Flag("Memory: 512M, 4G or a manifest's {column}. MiB if bare.", "SIZE")
    ]
    mem_per_cpu: Annotated[str | float | None, Flag("Memory for each CPU.", "SIZE")]
    disk: Annotated[str | float | None, Flag("What a task may write. 0 is no bound.", "SIZE")]
    time: Annotated[
        str | float | timedelta | None,
        Flag("Time limit: minutes, MM:SS, [D-]HH:MM:SS, 10s or {column}.", "TIME", "t"),
    ]
    signal: Annotated[
        str | int | None,
        Flag("Signal the task S seconds (60) before its time limit.", "[B:]SIG[@S]"),
    ]
    oversubscribe: Annotated[
        bool | None, Flag("Reserve nothing: CPUs and memory are only limits.", letter="s")
    ]
    gres: Annotated[
        str | Iterable[str] | Mapping[str, int] | None,
        Flag("Counted resources that the nodes declare.", "NAME[[:TYPE]:N],..."),
    ]
    gpus: Annotated[str | int | None, Flag("GPUs for each task, as --gres gpu:N.", "[TYPE:]N", "G")]
    gpus_per_node: Annotated[str | int | None, Flag("The same.", "[TYPE:]N")]
    gpus_per_task: Annotated[str | int | None, Flag("The same.", "[TYPE:]N")]
    gpu_mode: Annotated[
        Literal["shared", "exclusive"] | None,
        Flag("Whether other tasks may use its GPUs. By default they may.", "shared|exclusive"),
    ]
    latency_class: Annotated[
        Literal["be", "ls"] | None,
        Flag("Best effort (the default), or latency sensitive.", "be|ls"),
    ]
    nodes: Annotated[str | int | None, Flag("A task runs on one node.", "1", "N")]
    ntasks: Annotated[str | int | None, Flag("A task runs its script once.", "1", "n")]

    image: Annotated[
        str | None,
        Flag("Make a sealed job on this image: host, a name, python:3.12 or {column}.", "IMAGE"),
    ]
    workspace: Annotated[
        StrPath | None,
        Flag("Lay this on the image, and start there. A folder is at /workspace.", "NAME|DIR"),
    ]
    toolkit: Annotated[
        StrPath | Iterable[StrPath] | None,
        Flag("Lay this on top. A folder merges at /.", "NAME|DIR", repeats=True),
    ]
    snapshot: Annotated[str | None, Flag("Pack the sandbox when the task completes.", "NAME")]
    allow_snapshot: Annotated[bool | None, Flag("Let a task run `dsnap pack self NAME`.")]
    allow_sandboxes: Annotated[
        bool | None, Flag("Give each task a token for sandboxes of its own, which end with it.")
    ]
    host_job: Annotated[bool | None, Flag("Make a host job, even with a manifest.")]
    backend: Annotated[
        Literal["container", "fncall", "microvm", "vm"] | None,
        Flag("What each task runs in: container, fncall (a warm one), microvm or vm.", "KIND"),
    ]
    preload: Annotated[
        str | Iterable[str] | None, Flag("Python modules that fncall loads ahead.", "MODULE,...")
    ]
    network: Annotated[
        str | Iterable[str] | Mapping[str, bool] | None,
        Flag("none (the default), host, or what to allow: pypi,192.0.2.7:443/tcp.", "RULES"),
    ]
    protect: Annotated[
        StrPath | Iterable[StrPath] | None,
        Flag("Not even root inside can change this.", "PATH", repeats=True),
    ]
    hide: Annotated[
        StrPath | Iterable[StrPath] | None,
        Flag("Not even root inside can read this.", "PATH", repeats=True),
    ]
    bind: Annotated[
        StrPath | Iterable[StrPath] | None,
        Flag("Show a host path in the sandbox.", "SRC[:DST][:ro]", repeats=True),
    ]
    input: Annotated[
        str | Iterable[str] | Mapping[str, StrPath] | None,
        Flag("Write a field of the task's row to a file.", "COLUMN:PATH", repeats=True),
    ]
    collect: Annotated[
        StrPath | Iterable[StrPath] | None,
        Flag("Keep the files that match, for dcp.", "GLOB", repeats=True),
    ]

    output: Annotated[
        StrPath | None, Flag("Write output to this file, such as logs/%A_%a.out.", "PATTERN", "o")
    ]
    error: Annotated[StrPath | None, Flag("Write standard error apart.", "PATTERN", "e")]
    open_mode: Annotated[
        Literal["append", "truncate"] | None,
        Flag("How those files are opened. By default, truncate.", "append|truncate"),
    ]
    chdir: Annotated[StrPath | None, Flag("The folder that a task starts in.", "DIR", "D")]
    export: Annotated[
        str | Iterable[str] | Mapping[str, str] | None,
        Flag("The environment: ALL, NONE, NIL or [ALL,]NAME[=VALUE],...", "VARIABLES"),
    ]

    account: Annotated[str | None, Flag("The project whose share it uses.", "PROJECT", "A")]
    qos: Annotated[str | None, Flag("Its urgency, such as high, normal or low.", "QOS", "q")]
    nice: Annotated[str | int | None, Flag("Lower its priority by this.", "N", bare_value="100")]
    begin: Annotated[
        str | datetime | timedelta | None,
        Flag("Start no sooner: 16:00, tomorrow, now+1hour or 2030-01-31T12:00.", "TIME", "b"),
    ]
    dependency: Annotated[
        str | Iterable[str] | None,
        Flag("Wait for jobs: afterok:12, afterany:12:13, singleton and so on.", "LIST", "d"),
    ]
    hold: Annotated[bool | None, Flag("Start nothing until `dctl release`.", letter="H")]
    requeue: Annotated[bool | None, Flag("Run a task again if the platform loses it (default).")]
    no_requeue: Annotated[bool | None, Flag("Never run a task again that the platform lost.")]
    retries: Annotated[str | int | None, Flag("Run a failed task up to N more times.", "N")]
    partition: Annotated[
        str | Iterable[str] | None, Flag("Run in any of these; dinfo lists them.", "NAMES", "p")
    ]
    constraint: Annotated[
        str | None, Flag("Run on nodes with these features: a&b, or a|b.", "FEATURES", "C")
    ]
    nodelist: Annotated[
        str | Iterable[str] | None, Flag("Run only on these nodes: node[1-4].", "NODES", "w")
    ]
    exclude: Annotated[str | Iterable[str] | None, Flag("Avoid these nodes.", "NODES", "x")]

    cron: Annotated[
        str | None, Flag("Submit it at these times, and not now: '0 3 * * *' or @daily.", "SPEC")
    ]
    test_only: Annotated[bool | None, Flag("Check the job, and queue nothing.")]


SUBMIT_FLAGS: dict[str, Flag] = {
    key: annotation.__metadata__[0] for key, annotation in SubmitOptions.__annotations__.items()
}
# These shape the command's answer and not the job, so the SDK has no use for them.
FLAGS = SUBMIT_FLAGS | {
    "parsable": Flag("Print the job's id alone."),
    "wait": Flag("Wait for the job, and exit 0 only if every task completed.", letter="W"),
}
# drun's. One task that runs once, with no row and no script, has no use for the rest.
_FOREGROUND_HELP = {
    "job_name": "By default, the program's name.",
    "image": "Make a sealed job on this image: host, a name or python:3.12.",
    "mem": "Memory: 512M or 4G. MiB if bare.",
    "time": "Time limit: minutes, MM:SS, [D-]HH:MM:SS or 10s.",
    "output": "Write output to this file, and print none.",
}
FOREGROUND_FLAGS = {
    key: flag._replace(help=_FOREGROUND_HELP.get(key, flag.help))
    for key, flag in SUBMIT_FLAGS.items()
    if key not in {"array", "manifest", "input", "host_job", "wrap", "test_only"}
    and key not in {"requeue", "no_requeue", "retries", "cron"}
}


def check_keywords(options: SubmitOptions) -> None:
    if unknown := sorted(options.keys() - SUBMIT_FLAGS.keys()):
        raise TypeError(f"unknown option {unknown[0]!r}; the options are {', '.join(SUBMIT_FLAGS)}")


def long_flag(key: str) -> str:
    return "--" + key.replace("_", "-")
