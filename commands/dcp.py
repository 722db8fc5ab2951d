"""`dcp`: fetches the files that `--collect` kept."""

import os
import re
from pathlib import Path, PurePosixPath

import click

from dsec import api
from dsec.commands.archive import Archive
from dsec.commands.entry import command, complain
from dsec.commands.selection import named_tasks, task_ref
from dsec.errors import InvalidRequest, NotFound
from libdsec.transport.blocking import Connection

# The brackets may hold a colon of their own, as in 12_[0-98:2].
_SOURCE = r"(\d+(?:_(?:(\d+)|\[[^\]]*\]|\*))?):(.*)"


@command("dcp")
@click.argument("source", metavar="ID:[PATH]")
@click.argument("destination", metavar="DST")
def main(source: str, destination: str) -> int:
    """Fetch the files that dsub --collect kept: all of them, or the file or folder PATH.

    Where ID is an array or a range of it, each task's files go into DST/INDEX/.

    \b
    Examples:
      dcp 12: results/
      dcp 12_3: results/
      dcp 12_3:report.xml .
    """
    match = re.fullmatch(_SOURCE, source, re.DOTALL)
    if not match:
        raise click.UsageError(f"{source!r} names no task; write it like 12:, 12_3: or 12_3:PATH")
    if not destination:
        raise click.UsageError("DST is empty")
    ids, one_index, path = match.groups()
    wanted = PurePosixPath(path.lstrip("/"))
    copied = unfinished = failed = 0
    with Connection() as connection:
        for task in named_tasks(connection, ids):
            unfinished += not task.state.is_final
            if not task.collected_files:
                continue
            folder = None if one_index or task.index is None else str(task.index)
            try:
                archive = Archive(connection.call(api.COLLECTED, task_ref(task)))
                copied += _copy(archive, wanted, destination, folder)
            except (InvalidRequest, NotFound) as error:
                # One task's files must not keep the others' from their owner.
                complain("dcp", f"task {task.id}: {error}")
                failed += 1
    if unfinished:
        complain("dcp", f"files are collected when a task ends; still unfinished: {unfinished}")
    if not (copied or failed):
        what = f"no collected file {path!r}" if path else "no collected files"
        raise NotFound(f"{ids} has {what}; dsub --collect says which files are kept")
    return 1 if failed else 0


def _copy(archive: Archive, wanted: PurePosixPath, destination: str, folder: str | None) -> int:
    """As with `cp -r`, `wanted` goes inside a folder that exists, and else takes DST's name."""
    names = [name for name in archive.names if name.is_relative_to(wanted)]
    root, base = Path(destination), PurePosixPath(folder or "", wanted.name)
    if folder is None and not destination.endswith("/") and not root.is_dir():
        if names == [wanted]:
            if root.exists() and not root.is_file():
                # Such as /dev/stdout, which must be written to and never replaced.
                root.write_bytes(archive.open(wanted).read())
                return 1
            root = Path(os.path.realpath(root))
            root, base = root.parent, PurePosixPath(root.name)
        else:
            base = PurePosixPath()
    for name in names:
        archive.extract(name, root, base / name.relative_to(wanted))
    return len(names)
