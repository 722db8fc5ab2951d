"""`dcp`: copies files into and out of live sandboxes, and fetches collected files."""

import os
import re
from itertools import chain
from typing import NamedTuple

import click

from dsec.commands.asking import live_task, named_tasks
from dsec.commands.collected import explain_no_files, fetch_collected, is_stream, write_stream
from dsec.commands.entry import command
from dsec.errors import NotFound
from dsec.states import State
from dsec.units import parse_size
from libdsec.transport.blocking import Connection

# The brackets may hold a colon of their own, as in 12_[0-98:2].
_IN_TASK = r"(\d+(?:_(?:(\d+)|\[[^\]]*\]|\*))?):(.*)"


class _Place(NamedTuple):
    # Empty on this machine.
    ids: str
    path: str
    has_one_index: bool = False


class _Bounds(NamedTuple):
    """Of what comes out of a live sandbox, which may offer files without end."""

    max_bytes: int
    max_entries: int


@command("dcp", context_settings={"show_default": True})
@click.option("--max-bytes", default="4G", metavar="SIZE", help="The most to take from a sandbox.")
@click.option(
    "--max-entries",
    type=click.IntRange(1),
    default=100_000,
    metavar="N",
    help="The same, in files.",
)
@click.option(
    "-r",
    "-R",
    "--recursive",
    is_flag=True,
    expose_value=False,
    help="Accepted: folders are always copied.",
)
@click.argument("source_texts", nargs=-1, required=True, metavar="[ID:]SRC...")
@click.argument("destination_text", metavar="[ID:]DST")
def main(
    source_texts: tuple[str, ...], destination_text: str, max_bytes: str, max_entries: int
) -> int:
    """Copy a file or a folder into a live sandbox, out of one, or between two, as cp -r does.

    Of a task that has ended, of an array, or with no SRC, it fetches what dsub --collect kept.
    Each task of an array then gets the folder DST/INDEX/.

    \b
    Examples:
      dcp fix.patch 12_3:/tmp/
      dcp 12_3:report.xml .
      dcp 12: results/
    """
    sources, destination = list(map(_place, source_texts)), _place(destination_text)
    if not (all(source_texts) and destination_text):
        raise click.UsageError(f"{'DST' if all(source_texts) else 'SRC'} is empty")
    if not (destination.ids or all(source.ids for source in sources)):
        raise click.UsageError("neither SRC nor DST names a task; write one like 12: or 12_3:PATH")
    is_folder = os.path.basename(destination.path) in ("", ".") or (
        not destination.ids and os.path.isdir(destination.path)
    )
    if len(sources) > 1 and not is_folder:
        raise click.UsageError("with several SRC, DST must be a folder; end it with /")
    bounds = _Bounds(parse_size(max_bytes), max_entries)
    with Connection() as connection:
        return max(_copy(connection, source, destination, bounds) for source in sources)


def _copy(connection: Connection, source: _Place, destination: _Place, bounds: _Bounds) -> int:
    if not destination.ids:
        return _fetch(connection, source, destination.path, bounds)
    target = _Place(live_task(connection, destination.ids).id, destination.path or ".")
    if source.ids:
        return _pass_between(connection, source, target, bounds)
    _upload(source.path, target)
    return 0


def _place(text: str) -> _Place:
    if match := re.fullmatch(_IN_TASK, text, re.DOTALL | re.ASCII):
        return _Place(match[1], match[3], has_one_index=match[2] is not None)
    return _Place("", text)


def _upload(path: str, target: _Place) -> None:
    from dsec.commands import copying  # Slow to load, and collected files need none of it.

    copying.upload(path, target.ids, target.path)


def _download(task_id: str, path: str, destination: str, bounds: _Bounds) -> None:
    from dsec.commands import copying

    if is_stream(destination):
        write_stream(destination, copying.read_file(task_id, path, bounds.max_bytes))
    else:
        copying.download(task_id, path, destination, *bounds)


def _fetch(connection: Connection, source: _Place, destination: str, bounds: _Bounds) -> int:
    tasks = named_tasks(connection, source.ids)
    first = next(tasks)
    by_index = first.index is not None and not source.has_one_index
    is_live = first.state is not State.PENDING and not first.state.is_final
    if source.path and not by_index and is_live:
        _download(first.id, source.path, destination, bounds)
        return 0
    copied, failed, unfinished = fetch_collected(
        connection, chain([first], tasks), source.path, destination, by_index=by_index
    )
    if not (copied or failed):
        what = f"no collected file {source.path!r}" if source.path else "no collected files"
        raise NotFound(
            f"{source.ids} has {what}; {explain_no_files(connection, first, unfinished)}"
        )
    return 1 if failed or unfinished else 0


def _pass_between(connection: Connection, source: _Place, target: _Place, bounds: _Bounds) -> int:
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(prefix="dcp-") as private:
        # A stricter one of the user's would hide the copy from the sandbox's users.
        os.umask(0o022)
        stage = f"{private}/stage/"
        os.mkdir(stage)
        status = _fetch(connection, source, stage, bounds)
        name = os.path.basename(source.path.rstrip("/"))
        # Otherwise the stage is what a folder holds, or a folder for each index.
        is_named = os.listdir(stage) == [name]
        _upload(stage + (name if is_named else "."), target)
        return status
