"""`dsnap`: makes a running sandbox into an environment, and inspects the result."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import click
import msgspec

from dsec import api
from dsec.commands import names
from dsec.commands.display import inert, print_json, print_json_list
from dsec.commands.entry import group
from dsec.commands.progress import ByteBar, wait_for_build
from dsec.commands.selection import json_option
from dsec.errors import InvalidRequest
from dsec.ids import parse_selectors
from dsec.spec import DEFAULT_PROJECT
from dsec.stacks import Change, Kind, Packing
from dsec.units import format_size
from libdsec.transport.blocking import Connection


@group("dsnap")
def main() -> None:
    """Pack a running sandbox as a snapshot, whose name works as --image.

    \b
    Examples:
      dsnap pack 12_3 solved
      dsnap diff solved
      drun --image solved --pty bash
    """


@main.command()
@click.argument("task_id", metavar="ID")
@click.argument("name")
@click.option(
    "--as",
    "kind",
    type=click.Choice(["image", "workspace", "toolkit"]),
    default="image",
    help="A workspace or a toolkit is the changes alone, to lay over any image.",
)
@click.option("--exclude", multiple=True, metavar="GLOB", help="Drop the files that match.")
@click.option("--keep-all", is_flag=True, help="Keep histories, credentials and temporary files.")
@json_option
def pack(
    task_id: str, name: str, kind: Kind, exclude: tuple[str, ...], keep_all: bool, as_json: bool
) -> None:
    """Pack the files of a sealed task, which runs on, into its project. A taken name is moved.

    Shell histories, credentials and temporary files are dropped, and listed.

    \b
    Examples:
      dsnap pack 12_3 solved --exclude '*.pyc'
      dsnap pack 14 linters:v2 --as toolkit
    """
    if not name:
        raise InvalidRequest("the name is empty")
    packing = Packing(kind=kind, exclude=exclude, keep_all=keep_all)
    with Connection() as connection:
        job_id, index = _one_task(connection, task_id)
        request = api.SnapshotRequest(job_id=job_id, index=index, name=name, packing=packing)
        snapshot = connection.call(api.SNAPSHOT, request)
    if as_json:
        print_json({k: v for k, v in names.with_all_dropped(snapshot).items() if k != "spec"})
        return
    size = format_size(snapshot.size_bytes)
    flags = f"-A {snapshot.project} " * (snapshot.project != DEFAULT_PROJECT) + f"--{snapshot.kind}"
    click.echo(inert(f"Packed {snapshot.name}: {size} of changes; use it with {flags}"))
    if snapshot.kind == "workspace":
        click.echo("It lacks the task's own workspace. To have both, give it as a --toolkit.")
    if snapshot.dropped.count:
        names.print_dropped(snapshot.dropped)


@main.command("list")
@click.option("-h", "--noheader", is_flag=True, help="Print only the snapshots' lines.")
@names.project_option
@json_option
def list_(project: str | None, noheader: bool, as_json: bool) -> None:
    """List the project's snapshots.

    \b
    Example:
      dsnap list --json
    """
    names.list_names(project, only_snapshots=True, as_json=as_json, show_headers=not noheader)


@main.command()
@click.argument("name")
@names.project_option
@json_option
def show(name: str, project: str | None, as_json: bool) -> None:
    """Show a snapshot: its task, its layers, and what was dropped.

    \b
    Example:
      dsnap show solved
    """
    names.show_name(project, name, as_json)


@main.command()
@click.argument("compared", nargs=-1, required=True, metavar="[BASE] NAME")
@names.project_option
@json_option
def diff(compared: tuple[str, ...], project: str | None, as_json: bool) -> None:
    """List the paths that a snapshot added (A), changed (C) or deleted (D).

    They are its sandbox's own changes, or all that differs from BASE.

    \b
    Examples:
      dsnap diff solved
      dsnap diff step3 step9
    """
    if len(compared) > 2:
        raise click.UsageError("give one name, or two")
    base = compared[0] if len(compared) == 2 else ""
    request = api.Comparison(project=project, name=compared[-1], base=base)
    with Connection() as connection, ByteBar() as bar:
        build = connection.call(api.DIFF, request)
        wait_for_build(connection, build, "Comparing", bar)
        listing = connection.call(api.BUILT_FILE, api.BuildRef(build_id=build.build_id))
    changes = msgspec.json.decode(listing, type=list[Change])
    if as_json:
        print_json_list(changes)
        return
    for change in changes:
        print(change.change[0].upper(), inert(change.path))


@main.command()
@click.argument("name")
@click.argument("file")
@names.project_option
def export(name: str, file: str, project: str | None) -> None:
    """Write a snapshot or an image to FILE, as an OCI archive. With -, to standard output.

    \b
    Examples:
      dsnap export solved solved.tar
      dsnap export solved - | podman load
    """
    if file == "-" and sys.stdout.isatty():
        raise click.UsageError("an archive is not for a terminal; name a file, or pipe it")
    with _written_whole(file) as target, Connection() as connection, ByteBar() as bar:
        build = connection.call(api.EXPORT, api.ImageRef(project=project, name=name))
        wait_for_build(connection, build, "Exporting", bar)

        def write(piece: bytes, done_bytes: int, total_bytes: int) -> None:
            target.write(piece)
            bar.report("Downloading", done_bytes, total_bytes)

        connection.download(api.BUILT_FILE, api.BuildRef(build_id=build.build_id), write)


@main.command()
@click.argument("removed", nargs=-1, required=True, metavar="NAME...")
@names.project_option
def rm(removed: tuple[str, ...], project: str | None) -> None:
    """Remove snapshots. Jobs and later snapshots that lie on them keep working.

    \b
    Example:
      dsnap rm step3 step4
    """
    names.remove_names(project, removed, only_snapshots=True)


def _one_task(connection: Connection, task_id: str) -> tuple[int, int]:
    if task_id == "self":
        raise InvalidRequest("`self` works inside a sealed task that has --allow-snapshot")
    if not re.fullmatch(r"[0-9]+(_[0-9]+)?", task_id):
        raise InvalidRequest(f"{task_id!r} is not one task's id; write it like 12 or 12_3")
    ((job_id, indices),) = parse_selectors(task_id)
    if indices is not None:
        return job_id, indices.first
    if connection.call(api.JOB, api.JobRef(job_id=job_id)).spec.array is not None:
        raise InvalidRequest(f"job {job_id} is an array; name one task, as in {job_id}_3")
    return job_id, 0


@contextmanager
def _written_whole(file: str) -> Iterator[IO[bytes]]:
    """A regular file appears, or is replaced, only once it is whole."""
    if file == "-":
        yield sys.stdout.buffer
        return
    if os.path.exists(file) and not os.path.isfile(file):
        with open(file, "wb") as stream:
            yield stream
        return
    final = os.path.realpath(file)
    draft = os.path.join(os.path.dirname(final), f".dsnap-{os.urandom(8).hex()}")
    try:
        with open(draft, "xb") as stream:
            yield stream
        os.replace(draft, final)
    except OSError as error:
        raise InvalidRequest(f"can't write {file}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            os.unlink(draft)
