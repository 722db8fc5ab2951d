"""The half of `dcp` that fetches the files that `--collect` kept."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from dsec import api
from dsec.commands.archive import Archive
from dsec.commands.asking import task_ref
from dsec.commands.entry import complain
from dsec.errors import InvalidRequest, NotFound
from libdsec.transport.blocking import Connection


def fetch_collected(
    connection: Connection,
    tasks: Iterable[api.TaskInfo],
    path: str,
    destination: str,
    *,
    by_index: bool,
) -> tuple[int, int, int]:
    """Counts the files written, the tasks whose files could not be, and the unfinished tasks."""
    wanted = PurePosixPath(path.lstrip("/"))
    copied = unfinished = failed = 0
    for task in tasks:
        unfinished += not task.state.is_final
        if not task.collected_files:
            continue
        try:
            archive = Archive(connection.call(api.COLLECTED, task_ref(task)))
            copied += _copy(archive, wanted, destination, str(task.index) if by_index else None)
        except (InvalidRequest, NotFound) as error:
            # One task's files must not keep the others' from their owner.
            complain("dcp", f"task {task.id}: {error}")
            failed += 1
    if unfinished:
        complain("dcp", f"files are collected when a task ends; still unfinished: {unfinished}")
    return copied, failed, unfinished


def explain_no_files(connection: Connection, task: api.TaskInfo, unfinished: int) -> str:
    spec = connection.call(api.JOB, api.JobRef(job_id=task.job_id)).spec
    if not spec.collect:
        return "it was submitted without --collect, which says which files are kept"
    globs = ", ".join(map(repr, spec.collect))
    folder = spec.workdir or "the folder that a task starts in (--chdir)"
    if unfinished:
        return f"--collect {globs} is matched under {folder} when a task ends"
    return f"--collect {globs} matched no such file under {folder}"


def is_stream(destination: str) -> bool:
    """Such as /dev/stdout or a pipe, which must be written to and never replaced."""
    if os.path.abspath(destination).startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return True
    path = Path(destination)
    return path.exists() and not (path.is_file() or path.is_dir() or path.is_symlink())


def write_stream(destination: str, data: bytes) -> None:
    with open(destination, "ab") as stream:
        stream.write(data)


def _copy(archive: Archive, wanted: PurePosixPath, destination: str, folder: str | None) -> int:
    """As with `cp -r`, `wanted` goes inside a folder that exists, and else takes DST's name."""
    names = [name for name in archive.names if name.is_relative_to(wanted)]
    root, base = Path(destination), PurePosixPath(folder or "", wanted.name)
    if folder is None and not destination.endswith("/") and not root.is_dir():
        if names == [wanted]:
            if is_stream(destination):
                write_stream(destination, archive.open(wanted).read())
                return 1
            root, base = root.parent, PurePosixPath(root.name)
        else:
            base = PurePosixPath()
    for name in names:
        archive.extract(name, root, base / name.relative_to(wanted))
    return len(names)
